"""Techniques that learn each worker's speed while the loop runs (Banicescu and co-workers).

Until every worker has reported once, all get chunks of the probe size.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

from joulepace.controller.loops.techniques.base import (
    MIN_TIME_S,
    TIMED_PIECES,
    IterationTimes,
    Technique,
    Timing,
    Turn,
    ceil_div,
)


@dataclass
class _Pace:
    """A worker's sums, in which its q-th chunk has the weight q."""

    chunks: int = 0
    iterations: int = 0
    seconds: float = 0.0


class AwfC(Technique):
    """Adaptive weighted factoring, renewed at every request."""

    def start(self) -> None:
        self._paces: defaultdict[int, _Pace] = defaultdict(_Pace)

    def size(self, turn: Turn) -> int:
        return self._sizes(turn)[turn.worker]

    def record(self, timing: Timing) -> None:
        pace = self._paces[timing.worker]
        pace.chunks += 1
        for iterations, seconds in timing.pieces:
            pace.iterations += pace.chunks * iterations
            pace.seconds += pace.chunks * seconds

    def _sizes(self, turn: Turn) -> list[int]:
        if len(self._paces) < turn.workers:
            return [turn.probe_size] * turn.workers
        paces = [self._paces[worker] for worker in range(turn.workers)]
        speeds = [pace.iterations / max(pace.seconds, MIN_TIME_S) for pace in paces]
        mean_speed = sum(speeds) / turn.workers
        half_share = ceil_div(turn.remaining, 2 * turn.workers)
        return [math.ceil(speed / mean_speed * half_share) for speed in speeds]


class AwfB(AwfC):
    """Adaptive weighted factoring, renewed when a batch opens."""

    def size(self, turn: Turn) -> int:
        if turn.opens_batch:
            self._batch_sizes = self._sizes(turn)
        return self._batch_sizes[turn.worker]


class Af(Technique):
    """Adaptive factoring, from each worker's mean and variance."""

    pieces = TIMED_PIECES

    def start(self) -> None:
        self._times: defaultdict[int, IterationTimes] = defaultdict(IterationTimes)

    def size(self, turn: Turn) -> int:
        if len(self._times) < turn.workers:
            return turn.probe_size
        d = sum(each.variance_s2 / each.mean_s for each in self._times.values())
        tr = turn.remaining / sum(1 / each.mean_s for each in self._times.values())
        own_mean_s = self._times[turn.worker].mean_s
        return math.floor((d + 2 * tr - math.sqrt(d * d + 4 * d * tr)) / (2 * own_mean_s))

    def record(self, timing: Timing) -> None:
        self._times[timing.worker].add(timing)
