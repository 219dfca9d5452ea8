"""Lists the chunks that a technique would hand out, without running anything."""

import itertools
from collections.abc import Callable, Iterator

from joulepace.pool.scheduling._chunker import Chunk, Chunker
from joulepace.pool.scheduling.chunk_limits import ChunkLimits
from joulepace.pool.scheduling.techniques import AnyTechnique
from joulepace.pool.scheduling.techniques.base import Timing


def round_robin(
    technique: AnyTechnique,
    n: int,
    workers: int,
    limits: ChunkLimits,
    time_s: Callable[[int, int, int], float],
    overhead_s: float = 0.0,
) -> Iterator[Chunk]:
    """Yield the chunks of one call whose workers ask in the order of their ranks.

    `time_s(rank, start, stop)` gives the time of a piece. The technique is told the timing of a
    worker's chunk just before that worker asks again.
    """
    chunker = Chunker(technique, n, workers, limits)
    running: dict[int, Chunk] = {}
    for rank in itertools.cycle(range(workers)):
        if chunk := running.pop(rank, None):
            pieces = [
                (stop - start, time_s(rank, start, stop))
                for start, stop in itertools.pairwise(chunk.bounds)
            ]
            technique.record(Timing(rank, pieces, overhead_s, chunk.start))
        if chunker.remaining:
            running[rank] = chunker.cut(rank)
            yield running[rank]
        elif not running:
            return
