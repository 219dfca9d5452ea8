"""The chunks that a technique hands out to workers who ask in turn, without running anything."""

import itertools
from collections.abc import Callable, Iterator

from joulepace.controller.loops.dispatcher import Chunk, Dispatcher, Limits
from joulepace.controller.loops.techniques.base import Technique


def round_robin(
    technique: Technique,
    n: int,
    workers: int,
    limits: Limits,
    time_s: Callable[[int, int, int], float],
    overhead_s: float = 0.0,
) -> Iterator[Chunk]:
    """`time_s(worker, start, stop)` times a piece. A result comes just before the next request."""
    dispatcher = Dispatcher(technique, n, workers, limits, 0.0)
    held: dict[int, Chunk] = {}
    for worker in itertools.cycle(range(workers)):
        if worker in held:
            times_s = [
                time_s(worker, *piece) for piece in itertools.pairwise(held.pop(worker).bounds)
            ]
            dispatcher.on_result(worker, times_s, sum(times_s) + overhead_s)
        if dispatcher.done:
            return
        if chunk := dispatcher.on_request(worker, 0.0):
            held[worker] = chunk
            yield chunk
