"""Adaptive factoring. Until every worker has reported, all get probes."""

import math
from collections import defaultdict

from joulepace.controller.loops.techniques.base import (
    TIMED_PIECES,
    IterationTimes,
    Technique,
    Timing,
    Turn,
)


class Af(Technique):
    """From each worker's mean and variance."""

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


class Maf(Af):
    """AF with each chunk's overhead spread over its iterations."""

    def record(self, timing: Timing) -> None:
        each_s = timing.overhead_s / timing.iterations
        pieces = [(size, seconds + size * each_s) for size, seconds in timing.pieces]
        super().record(Timing(timing.worker, pieces, 0.0))
