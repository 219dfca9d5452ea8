"""Encodes and decodes messages. Each is a msgpack map with the version `v` and a `kind`."""

import reprlib
from collections.abc import Collection
from typing import Any, ClassVar

import msgpack

from joulepace.common.errors import JoulepaceError
from joulepace.common.schema import FieldError, parse

PROTOCOL_VERSION = 1
# The limit on one list or map. The longest valid one is that of a status with every node.
MAX_ITEMS = 1 << 14


class Message:
    """The base of the dataclasses that are sent. `kind` names each on the wire."""

    kind: ClassVar[str]


class MessageError(JoulepaceError):
    """The bytes are not a message that the receiver takes."""


class VersionError(MessageError):
    """The message is of another protocol version."""


def encode(message: Message) -> bytes:
    """Return the bytes of a message."""
    fields = {"v": PROTOCOL_VERSION, "kind": message.kind, **vars(message)}
    data: bytes = msgpack.packb(fields, default=_to_packable)
    return data


def _to_packable(value: Any) -> object:
    if hasattr(value, "__dataclass_fields__"):
        return vars(value)
    # This recognises NumPy's scalars and arrays without importing NumPy.
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a message cannot hold {type(value).__name__}")


def decode(data: bytes, accepted: Collection[type[Message]]) -> Message:
    """Decode a message of one of the `accepted` types, or raise `MessageError`.

    Unknown keys are skipped, so that a later release can add some within one version.
    """
    # msgpack makes room for as many items as a list claims, before it has read one.
    max_items = min(len(data), MAX_ITEMS)
    try:
        fields = msgpack.unpackb(data, max_array_len=max_items, max_map_len=max_items)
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
