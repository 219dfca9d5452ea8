"""The user's private key, which protects workers where the controller has no keys.

Running code always takes a key, even on loopback. A program and an agent of the same user both
derive theirs from this one.
"""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

import zmq
from zmq.utils import z85

from joulepace.common.files import save_record, state_home
from joulepace.wire.key_format import Z85, sign
from joulepace.wire.keys import FORMAT, Identity, load_secret


@dataclass(frozen=True)
class _Record:
    secret: Z85


def key_path() -> Path:
    """Return the path of the user's private key."""
    return state_home() / "user-key.json"


class UserKey:
    """The user's private key, which is made when it is first needed.

    The key itself is never sent anywhere. Only what is derived from it is.
    """

    def __init__(self) -> None:
        path = key_path()
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft = path.with_name(f".{path.name}.{os.getpid()}")
            save_record(draft, _Record(zmq.curve_keypair()[1].decode()), FORMAT)
            # A link replaces no file, so processes that start together all use the first key.
            with contextlib.suppress(FileExistsError):
                os.link(draft, path)
            draft.unlink()
        self._secret = load_secret(path, _Record).secret.encode()

    def sign(self, text: str) -> bytes:
        return sign(self._secret, text)

    def identities(self, offer_id: str) -> tuple[Identity, Identity]:
        """Derive the identities of the dispatcher and of the workers for one offer."""
        secrets = [z85.encode(self.sign(f"{role} {offer_id}")) for role in ("dispatcher", "worker")]
        dispatcher, worker = ((zmq.curve_public(key).decode(), key.decode()) for key in secrets)
        return (
            Identity("dispatcher", "controller", *dispatcher, dispatcher[0]),
            Identity("worker", "client", *worker, dispatcher[0]),
        )
