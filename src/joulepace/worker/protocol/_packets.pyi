from collections.abc import Collection
from typing import Any, ClassVar, Protocol, TypeAlias

from joulepace.wire.codec import Message
from joulepace.worker.protocol.frames import Frames

# Each large frame starts at a multiple of this many bytes in its file.
ALIGNMENT: int
NO_PAYLOAD: Payload

class ChunkTask:
    """A pool gives a worker a chunk. The first of a call has the arguments as its payload."""

    kind: ClassVar[str]
    # The chunk runs from the first bound to the last. Each piece in between is timed on its own.
    bounds: tuple[int, ...]
    # Whether the worker is to send a `ChunkRequest` before it starts the last piece.
    asks_early: bool
    # The key under which the worker stores the body, with the variables that it can reach.
    program_key: int
    # Whether the payload is in the encoding of `payloads._fast`.
    is_fast: bool

    def __init__(
        self, bounds: tuple[int, ...], asks_early: bool, program_key: int, is_fast: bool
    ) -> None: ...

class ChunkResult:
    """A worker has finished a chunk. The payload holds the rows of each piece.

    A relay may send a chunk's rows in several of these, of which only the last has a time.
    """

    kind: ClassVar[str]
    times_s: list[float]
    is_fast: bool

    def __init__(self, times_s: list[float], is_fast: bool) -> None: ...

class ChunkRequest:
    """A worker has nearly finished its chunk, and asks for the next."""

    kind: ClassVar[str]

class Batch:
    """Several messages travel together, between a pool and a relay. The payload has all frames."""

    kind: ClassVar[str]
    # Each has a lane, a message, the key of its payload or 0, and the number of its frames.
    entries: list[tuple[int, LoopMessage, int, int]]
    # After the entries, the relay is to drop the payloads with these keys.
    dropped_keys: list[int]

    def __init__(
        self, entries: list[tuple[int, LoopMessage, int, int]], dropped_keys: list[int]
    ) -> None: ...

LoopMessage: TypeAlias = Message | ChunkTask | ChunkResult | ChunkRequest | Batch

class Received:
    """A message has arrived from the worker with this id."""

    worker: int
    message: LoopMessage
    frames: Frames

    def __init__(self, worker: int, message: LoopMessage, frames: Frames) -> None: ...

class MemoryFile:
    """A file in memory that has no name. It is closed when the object is dropped."""

    descriptor: int

    def __init__(self, descriptor: int = -1) -> None:
        """Make a new one, or take over an open descriptor."""

class _FileSource(Protocol):
    def take(self, size: int) -> MemoryFile: ...

class Payload:
    """The frames that go with a message. Many workers can be sent the same payload."""

    frames: list[Any]
    # Those of the frames that a packet leaves out.
    large_frames: list[Any]
    size: int

    def __init__(self, frames: Frames = (), files: _FileSource | None = None) -> None: ...
    def descriptor(self) -> int:
        """Return a file in memory that holds the large frames. It is written only once."""

class PacketCodec:
    """Turns messages into packets and back. Only one thread may use it at a time."""

    def __init__(self, accepted: Collection[type[Message]]) -> None: ...
    def pack(self, message: LoopMessage, payload: Payload) -> bytes: ...
    def unpack(self, packet: Any) -> tuple[LoopMessage, list[Any], list[int]]:
        """Return the message, its frames with None for each large one, and the sizes of those."""

def fill_gaps(frames: Frames, large_frames: Frames) -> list[Any]:
    """Put the large frames where `PacketCodec.unpack` has left None."""
