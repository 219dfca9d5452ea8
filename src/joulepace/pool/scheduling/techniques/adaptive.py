"""Implements adaptive factoring, which estimates each worker's times while a call runs."""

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
    """Adaptive factoring sizes chunks by the mean and variance of each worker's iteration times.

    Until every worker has finished a chunk of the present call, all chunks have the probe size.
    """

    pieces = TIMED_PIECES

    def __init__(self) -> None:
        self._times: defaultdict[int, IterationTimes] = defaultdict(IterationTimes)
        # By rank, these hold variance / mean and 1 / mean. Their sums are D and 1 / T.
        self._dispersions_s: dict[int, float] = {}
        self._speeds: dict[int, float] = {}

    def start(self) -> None:
        self._times.clear()
        self._dispersions_s.clear()
        self._speeds.clear()

    def size(self, turn: Turn) -> int:
        if len(self._times) < turn.workers:
            return turn.probe_size
        # These are D and T x R in the formula of docs/schedules.md.
        d = sum(self._dispersions_s.values())
        tr = turn.remaining / sum(self._speeds.values())
        own_mean_s = self._times[turn.worker].mean_s
        return math.floor((d + 2 * tr - math.sqrt(d * d + 4 * d * tr)) / (2 * own_mean_s))

    def record(self, timing: Timing) -> None:
        times = self._times[timing.worker]
        times.add(timing)
        self._dispersions_s[timing.worker] = times.variance_s2 / times.mean_s
        self._speeds[timing.worker] = 1 / times.mean_s


class Maf(Af):
    """Modified adaptive factoring also counts each chunk's overhead in its iterations' times."""

    def record(self, timing: Timing) -> None:
        iteration_overhead_s = timing.overhead_s / timing.iterations
        pieces = [(size, seconds + size * iteration_overhead_s) for size, seconds in timing.pieces]
        super().record(Timing(timing.worker, pieces, 0.0))
