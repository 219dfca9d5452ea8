"""Adaptive factoring. Until every worker has reported, all get probes."""

import math
from collections import defaultdict

from joulepace.pool.scheduling.techniques.base import (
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
        # Each worker's terms of D and of 1 / T.
        self._spreads_s: dict[int, float] = {}
        self._speeds: dict[int, float] = {}

    def size(self, turn: Turn) -> int:
        if len(self._times) < turn.workers:
            return turn.probe_size
        d, tr = sum(self._spreads_s.values()), turn.remaining / sum(self._speeds.values())
        own_mean_s = self._times[turn.worker].mean_s
        return math.floor((d + 2 * tr - math.sqrt(d * d + 4 * d * tr)) / (2 * own_mean_s))

    def record(self, timing: Timing) -> None:
        times = self._times[timing.worker]
        times.add(timing)
        self._spreads_s[timing.worker] = times.variance_s2 / times.mean_s
        self._speeds[timing.worker] = 1 / times.mean_s


class Maf(Af):
    """AF with each chunk's overhead spread over its iterations."""

    def record(self, timing: Timing) -> None:
        each_s = timing.overhead_s / timing.iterations
        pieces = [(size, seconds + size * each_s) for size, seconds in timing.pieces]
        super().record(Timing(timing.worker, pieces, 0.0))
