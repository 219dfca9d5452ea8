"""Messages to and from msgpack. Each is a map with the protocol version `v` and a `kind`."""

import dataclasses
import reprlib
from collections.abc import Collection
from typing import Any, ClassVar

import msgpack

from joulepace.common.errors import JoulepaceError
from joulepace.common.schema import FieldError, parse

PROTOCOL_VERSION = 1
# In one list or map. The longest true one is a status with every node.
MAX_ITEMS = 1 << 14


class Message:
    """The base of the dataclasses that travel."""

    kind: ClassVar[str]


class MessageError(JoulepaceError):
    """Bytes that are not a message that the receiver takes."""


class VersionError(MessageError):
    """A message of another protocol version."""


def encode(message: Message) -> bytes:
    fields = {"v": PROTOCOL_VERSION, "kind": message.kind, **vars(message)}
    data: bytes = msgpack.packb(fields, default=_plain)
    return data


def _plain(value: Any) -> object:
    if dataclasses.is_dataclass(value):
        return vars(value)
    # NumPy's scalars and arrays, recognised without importing NumPy.
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a message cannot hold {type(value).__name__}")


def decode(data: bytes, accepted: Collection[type[Message]]) -> Message:
    """Unknown keys are skipped, so that a later release can add some within one version."""
    # msgpack makes room for as many items as a list claims, before it has read one.
    most = min(len(data), MAX_ITEMS)
    try:
        fields = msgpack.unpackb(data, max_array_len=most, max_map_len=most)
    except msgpack.StackError:
        raise MessageError("nested too deeply") from None
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise MessageError(f"not msgpack, or over its limits ({error!s:.80})") from None
    if not isinstance(fields, dict) or type(fields.get("v")) is not int:
        raise MessageError("not a map with a protocol version")
    if fields["v"] != PROTOCOL_VERSION:
        raise VersionError(
            f"protocol version {fields['v']} met version {PROTOCOL_VERSION}; "
            "install the same joulepace on both sides"
        )
    for cls in accepted:
        if cls.kind == fields.get("kind"):
            try:
                return parse(cls, fields, ignore_unknown=True)
            except FieldError as error:
                raise MessageError(f"{cls.kind}: {error}") from None
    raise MessageError(f"unexpected kind {reprlib.repr(fields.get('kind'))}")
