"""The chunks that a technique hands out to workers who ask in turn, without running anything."""

import itertools
from collections.abc import Callable, Iterator

from joulepace.pool.scheduling._dispatcher import Chunk, Chunker
from joulepace.pool.scheduling.chunk_limits import ChunkLimits
from joulepace.pool.scheduling.techniques.base import Technique, Timing


def round_robin(
    technique: Technique,
    n: int,
    workers: int,
    limits: ChunkLimits,
    time_s: Callable[[int, int, int], float],
    overhead_s: float = 0.0,
) -> Iterator[Chunk]:
    """`time_s(worker, start, stop)` times a piece. A result comes just before the next request."""
    chunker = Chunker(technique, n, workers, limits)
    held: dict[int, Chunk] = {}
    for worker in itertools.cycle(range(workers)):
        if chunk := held.pop(worker, None):
            pieces = [(b - a, time_s(worker, a, b)) for a, b in itertools.pairwise(chunk.bounds)]
            technique.record(Timing(worker, pieces, overhead_s, chunk.start))
        if chunker.remaining:
            held[worker] = chunker.cut(worker)
            yield held[worker]
        elif not held:
            return
