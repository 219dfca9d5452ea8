from collections.abc import Collection
from typing import Any

from joulepace.wire.codec import Message
from joulepace.worker.messages import LoopMessage
from joulepace.worker.payloads.frames import Frames

ALIGNMENT: int
NO_PAYLOAD: Payload

class Payload:
    """A payload that may go to many workers. It is written to shared memory at most once."""

    frames: list[Any]
    # Those of the frames that a packet leaves out.
    large: list[Any]
    size: int

    def __init__(self, frames: Frames = ()) -> None: ...
    def descriptor(self) -> int:
        """Of a file in memory that holds the large frames."""

class PacketCodec:
    """For one thread at a time."""

    def __init__(self, accepted: Collection[type[Message]]) -> None: ...
    def pack(self, message: LoopMessage, parcel: Payload) -> bytes: ...
    def unpack(self, packet: Any) -> tuple[LoopMessage, list[Any], list[int]]:
        """The message, its frames with gaps for `fill`, and the sizes of those gaps."""

def fill(listed: Frames, large: Frames) -> list[Any]: ...
