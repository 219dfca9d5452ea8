"""The form of keys and signatures in messages. Importing it loads neither ZeroMQ nor OpenSSL."""

import struct
from typing import Annotated

from joulepace.common.schema import Rule


def _is_key(text: str) -> bool:
    from zmq.utils import z85

    try:
        return len(text) == 40 and bool(z85.decode(text.encode()))
    except (KeyError, ValueError, struct.error):
        return False


Z85 = Annotated[str, Rule("a key in Z85", _is_key)]


def sign(secret: bytes, text: str) -> bytes:
    """Return the HMAC of `text` under `secret`."""
    import hmac

    return hmac.digest(secret, text.encode(), "sha256")
