from typing import ClassVar

class ChunkTask:
    """A worker's first `ChunkTask` of a call carries the body and its arguments."""

    kind: ClassVar[str]
    # The chunk runs from the first to the last. Each piece in between is timed on its own.
    bounds: tuple[int, ...]
    # Send a `ChunkRequest` before the last piece.
    asks_early: bool
    # The constant that is the body. None: it comes first in the payload.
    body: int | None
    # Whether the payload has the form of `wire.plain`.
    is_plain: bool

    def __init__(
        self, bounds: tuple[int, ...], asks_early: bool, body: int | None, is_plain: bool
    ) -> None: ...

class ChunkResult:
    """The payload holds the rows of each piece."""

    kind: ClassVar[str]
    times_s: list[float]
    is_plain: bool

    def __init__(self, times_s: list[float], is_plain: bool) -> None: ...

class ChunkRequest:
    """The worker has nearly finished its chunk."""

    kind: ClassVar[str]
