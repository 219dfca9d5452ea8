from joulepace.pool.scheduling.chunk_limits import ChunkLimits
from joulepace.pool.scheduling.techniques.base import Technique

class Chunk:
    # From the first to the last, cut into the pieces that are timed separately.
    bounds: tuple[int, ...]
    # Whether the worker asks for its next chunk before it starts the last piece.
    asks_early: bool
    start: int
    stop: int
    size: int

    def __init__(self, bounds: tuple[int, ...], asks_early: bool = False) -> None: ...

class Chunker:
    technique: Technique
    remaining: int
    issued: int

    def __init__(self, technique: Technique, n: int, workers: int, limits: ChunkLimits) -> None: ...
    def cut(self, seat: int) -> Chunk:
        """The next chunk, for the worker that the technique knows by this number."""
