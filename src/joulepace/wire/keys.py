"""Makes, stores, authorises and revokes CURVE keys.

A key folder holds `key.json`: one key pair, and the public key of its controller. The
controller's folder also holds `authorised/NAME.json` for each peer that may connect, and
`revoked/NAME.json` for each whose key was revoked and not replaced.
"""

import contextlib
import logging
import os
import shlex
import stat
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, TypeVar

import zmq

from joulepace.common.errors import InputError
from joulepace.common.files import load_record, save_record
from joulepace.common.schema import Name, check, suggest
from joulepace.wire.key_format import Z85

log = logging.getLogger(__name__)

T = TypeVar("T")

FORMAT = 1
KEY_FILE = "key.json"
AUTHORISED_FOLDER = "authorised"
REVOKED_FOLDER = "revoked"
PEER_ROLES = ("agent", "client", "viewer")
MAX_CHECKED_FILES = 1000

Role = Literal["controller", "agent", "client", "viewer"]


@dataclass(frozen=True)
class Peer:
    """The public half of an identity, which is what a controller stores about a peer."""

    name: Name
    role: Role
    public: Z85


@dataclass(frozen=True)
class Identity(Peer):
    """A key pair with its name and role, and the public key of the controller that it trusts."""

    secret: Z85 = field(repr=False)
    controller: Z85

    @property
    def peer(self) -> Peer:
        return Peer(self.name, self.role, self.public)


def new_identity(name: str, role: Role, controller: Identity | None = None) -> Identity:
    """Make a key pair that trusts `controller`, or else itself."""
    public, secret = (key.decode() for key in zmq.curve_keypair())
    return Identity(name, role, public, secret, controller.public if controller else public)


def load_secret(path: Path, cls: type[T]) -> T:
    """Load a record that holds a secret, and refuse it if other users could read or replace it."""
    if path.stat().st_mode & 0o077:
        raise InputError(f"{path} can be read by other users; run: chmod 600 {_quoted(path)}")
    _refuse_if_world_writable(path.parent)
    return load_record(path, cls, FORMAT)


def load_identity(folder: Path, role: Role | None = None) -> Identity:
    """Load the identity in a key folder, and check that it has `role`, if one is given."""
    path = folder / KEY_FILE
    if not path.exists():
        raise InputError(
            f"{folder} holds no {KEY_FILE}; make a controller's key with `joulepace keys init`, "
            "and the others with `joulepace keys add`"
        )
    identity = load_secret(path, Identity)
    # Without this check, a damaged key would only show as a controller that never answers.
    if zmq.curve_public(identity.secret.encode()).decode() != identity.public:
        raise InputError(f"{path}: damaged, as its two halves do not match; make a new key")
    if role and identity.role != role:
        raise InputError(f"{path} has the role {identity.role}, and this needs the role {role}")
    return identity


def create_controller_key(folder: Path) -> Identity:
    """Make a controller's key in `folder`."""
    identity = new_identity("controller", "controller")
    _save_identity(folder, identity)
    return identity


def issue(folder: Path, name: str, role: Role, out: Path) -> Identity:
    """Make a key folder `out` for a peer, and authorise it in the controller's `folder`."""
    controller = load_identity(folder, "controller")
    entry = _entry_path(folder, name)
    if entry.exists():
        raise InputError(f"{name} has a key already; run `joulepace keys revoke` first")
    identity = new_identity(name, role, controller)
    _save_identity(out, identity)
    _save_entry(folder, identity.peer)
    return identity


def create_agent_key(folder: Path, name: str, controller_public: str) -> Identity:
    """Make a key on the agent's own machine. It is of no use until it is authorised."""
    identity = replace(new_identity(name, "agent"), controller=controller_public)
    _save_identity(folder, identity)
    return identity


def authorise(folder: Path, name: str, public: str) -> None:
    """Accept an agent's public key, in place of any that the name had."""
    peer = Peer(name, "agent", check("its key", Z85, public))
    # A keyring goes by the public key, so a copy of another's would replace that one.
    for other in (load_identity(folder, "controller"), *authorised_peers(folder)):
        if other.public == public and other.name != name:
            raise InputError(f"the key offered for {name} is that of {other.name}")
    _save_entry(folder, peer)


def withdraw(folder: Path, name: str) -> None:
    """Forget a key that no longer exists. Unlike `revoke`, this holds nothing against its name."""
    _entry_path(folder, name).unlink(missing_ok=True)


def is_revoked(folder: Path, name: str) -> bool:
    """Return whether the key of `name` was revoked and has not been replaced."""
    return _entry_path(folder, name, REVOKED_FOLDER).exists()


def revoke(folder: Path, name: str) -> None:
    """Stop accepting the key of `name`, and remember that it was revoked."""
    load_identity(folder, "controller")
    entry = _entry_path(folder, name)
    if not entry.exists():
        names = [peer.name for peer in authorised_peers(folder)]
        raise InputError(
            f"no key in {folder} is named {name}{suggest(name, names)}; "
            "`joulepace keys list` shows them"
        )
    # The entry is kept, so that the next deploy does not quietly let the same machine back in.
    _make_folder(folder, REVOKED_FOLDER)
    entry.replace(_entry_path(folder, name, REVOKED_FOLDER))


def authorised_peers(folder: Path) -> list[Peer]:
    """Return the peers that the controller's `folder` authorises. A bad entry is skipped."""
    paths = sorted((folder / AUTHORISED_FOLDER).glob("*.json"))
    return list(filter(None, map(_accepted_entry, paths)))


class Keyring:
    """The keys that a controller accepts, its own included."""

    def __init__(self, folder: Path) -> None:
        self.identity = load_identity(folder, "controller")
        self._folder = folder / AUTHORISED_FOLDER
        self._change_times: dict[str, int] = {}
        self._by_file: dict[str, Peer | None] = {}
        self._folder_mode = 0
        # These have not been checked yet in the present round.
        self._unchecked: list[str] = []
        self._peers: dict[str, Peer] = {}
        self.refresh()

    def refresh(self) -> None:
        """Take in the keys that were added or revoked since the last call.

        A file that is edited in place leaves the folder as it was. In a large fleet that is noticed
        only after several calls, since each checks at most `MAX_CHECKED_FILES`.
        """
        self._unchecked = self._unchecked or list(self._change_times)
        names, self._unchecked = (
            self._unchecked[:MAX_CHECKED_FILES],
            self._unchecked[MAX_CHECKED_FILES:],
        )
        if not self._peers or any(map(self._has_changed, [".", *names])):
            self._read_changes()

    def find(self, public: str) -> Peer | None:
        """Return the peer that has this public key, or None if the key is not accepted."""
        return self._peers.get(public)

    def _has_changed(self, name: str) -> bool:
        return _change_time(f"{self._folder}/{name}") != self._change_times.get(name, 0)

    def _read_changes(self) -> None:
        before, self._change_times = self._change_times, _change_times(self._folder)
        mode_before = self._folder_mode
        with contextlib.suppress(OSError):
            self._folder_mode = self._folder.stat().st_mode
        # Who may write to the folder decides whether any of its keys is accepted.
        kept = self._by_file if self._folder_mode == mode_before else {}
        self._by_file = {
            name: kept[name]
            if name in kept and change_time == before[name]
            else _accepted_entry(self._folder / name)
            for name, change_time in sorted(self._change_times.items())
            if name.endswith(".json")
        }
        peers = [*filter(None, self._by_file.values()), self.identity.peer]
        self._peers = {peer.public: peer for peer in peers}


def _change_times(folder: Path) -> dict[str, int]:
    """Return when `folder`, under ".", and each of its entries last changed."""
    change_times = {".": _change_time(str(folder))}
    try:
        with os.scandir(folder) as entries:
            return change_times | {entry.name: _change_time(entry.path) for entry in entries}
    except OSError:
        # This differs from the folder's time, so the next refresh tries again.
        return {}


def _change_time(path: str) -> int:
    """Return when a file or its mode last changed, or 0 if it is gone or is a dead link."""
    try:
        return os.stat(path).st_ctime_ns  # noqa: PTH116 (a `Path` costs more than the call)
    except OSError:
        return 0


def _accepted_entry(path: Path) -> Peer | None:
    try:
        return _load_entry(path)
    except InputError as error:
        # One bad file must not lock out the whole fleet.
        log.warning("%s; that key is not accepted", error)
        return None


def _load_entry(path: Path) -> Peer:
    if not path.is_file():
        raise InputError(f"{path} is not a file")
    _refuse_if_world_writable(path.parent, path)
    peer = load_record(path, Peer, FORMAT)
    # A copy under another name would outlive `revoke`.
    if peer.name != path.stem:
        raise InputError(f"{path} holds the key of {peer.name}, whose file is {peer.name}.json")
    return peer


def _refuse_if_world_writable(*paths: Path) -> None:
    """Refuse paths that anyone can write to, since anyone could then swap or authorise a key."""
    for path in paths:
        with contextlib.suppress(OSError):
            if path.stat().st_mode & stat.S_IWOTH:
                raise InputError(f"{path} can be changed by anyone; run: chmod o-w {_quoted(path)}")


def _quoted(path: Path) -> str:
    return shlex.quote(str(path))


def _entry_path(folder: Path, name: str, kind: str = AUTHORISED_FOLDER) -> Path:
    return folder / kind / f"{check('name', Name, name)}.json"


def _save_entry(folder: Path, peer: Peer) -> None:
    entry = _entry_path(folder, peer.name)
    _make_folder(folder, AUTHORISED_FOLDER)
    save_record(entry, peer, FORMAT)
    _inherit_owner(folder, entry)
    _entry_path(folder, peer.name, REVOKED_FOLDER).unlink(missing_ok=True)


def _make_folder(folder: Path, kind: str) -> None:
    (folder / kind).mkdir(mode=0o700, exist_ok=True)
    _inherit_owner(folder, folder / kind)


def _inherit_owner(folder: Path, path: Path) -> None:
    """Give `path` to the owner of `folder`, so that a controller can read what sudo has added."""
    if os.geteuid() == 0:
        owner = folder.stat()
        os.chown(path, owner.st_uid, owner.st_gid, follow_symlinks=False)


def _save_identity(folder: Path, identity: Identity) -> None:
    path = folder / KEY_FILE
    if path.exists():
        raise InputError(f"{path} exists and a key is never overwritten; choose another folder")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    _refuse_if_world_writable(folder)
    save_record(path, identity, FORMAT)
