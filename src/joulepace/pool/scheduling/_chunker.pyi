from joulepace.pool.scheduling.chunk_limits import ChunkLimits
from joulepace.pool.scheduling.techniques import AnyTechnique

class Chunk:
    """A range of iterations that goes to one worker."""

    # The chunk runs from the first bound to the last. Each piece in between is timed on its own.
    bounds: tuple[int, ...]
    # Whether the worker asks for its next chunk before it starts the last piece.
    asks_early: bool
    start: int
    stop: int
    size: int

    def __init__(self, bounds: tuple[int, ...], asks_early: bool = False) -> None: ...

class Chunker:
    """Cuts the iterations of one call into chunks, as a technique says and the limits allow."""

    n: int
    # The iterations that are not yet in a chunk, and the chunks that have been cut.
    remaining: int
    issued: int

    def __init__(
        self, technique: AnyTechnique, n: int, workers: int, limits: ChunkLimits
    ) -> None: ...
    def cut(self, rank: int) -> Chunk:
        """Cut the next chunk, for the worker with this rank."""
