"""Decides whether a host keeps its key, makes a new one, or is refused. It does no I/O."""

from collections.abc import Sequence

from joulepace.firmware_tools.deploy.facts import HostKey
from joulepace.firmware_tools.deploy.ssh import HostError
from joulepace.wire.keys import Peer


def needs_key(
    name: str,
    key: HostKey | None,
    controller: Peer,
    authorised: Sequence[Peer],
    is_revoked: bool,
    is_requested: bool,
) -> bool:
    """Return whether the host must make a new key, or raise `HostError` if the user must decide.

    A key that is not authorised is replaced and never accepted, since it may have been copied.
    `is_requested` says that the user has passed --new-key.
    """
    entry = next((peer for peer in authorised if peer.name == name), None)
    if entry and entry.role != "agent":
        raise HostError(f"{name} is the name of a {entry.role}'s key; give the host another name")
    if is_requested:
        return True
    if is_revoked:
        problem = "its key was revoked"
    elif key and key.controller != controller.public:
        problem = "its key is for another controller"
    elif key and key.name != name:
        problem = f"it has the key of {key.name}, so it is that machine or a copy of its card"
    elif entry and not (key and key.public == entry.public):
        problem = f"it does not have the key that is authorised for {name}"
    else:
        return entry is None
    raise HostError(f"{problem}; to give it a new one, pass --new-key --only {name}")
