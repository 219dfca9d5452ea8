"""Implements the techniques whose formulas need the statistics of a loop's times beforehand."""

import abc
import math
import statistics
from dataclasses import dataclass

from joulepace.pool.scheduling.techniques.base import (
    TIMED_PIECES,
    IterationTimes,
    Technique,
    Timing,
    Turn,
    ceil_div,
)


@dataclass(frozen=True)
class TimeStatistics:
    """Holds a loop's times under the symbols of the literature, all in any one unit."""

    # These are the mean and the standard deviation of one iteration's time.
    mu: float = 1.0
    sigma: float = 0.0
    # This is the overhead of one chunk.
    h: float = 0.0


class StatisticalTechnique(Technique):
    """Sizes chunks from `TimeStatistics`, which are given or else measured in its last call.

    While it has none, as in its first call, all chunks have the probe size.
    """

    def __init__(self, given: TimeStatistics | None = None) -> None:
        self.time_statistics = given
        self.pieces = 1 if given else TIMED_PIECES
        self._measures = given is None
        self._iteration_times = IterationTimes()
        self._overheads_s: list[float] = []

    def start(self) -> None:
        if self._overheads_s:
            self.time_statistics = TimeStatistics(
                mu=self._iteration_times.mean_s,
                sigma=math.sqrt(self._iteration_times.variance_s2),
                # A mean would be too high, as each worker's first chunk also carries the arguments.
                h=statistics.median(self._overheads_s),
            )
        self._iteration_times = IterationTimes()
        self._overheads_s = []

    def size(self, turn: Turn) -> int:
        return self._size(turn, self.time_statistics) if self.time_statistics else turn.probe_size

    def record(self, timing: Timing) -> None:
        if self._measures:
            self._iteration_times.add(timing)
            self._overheads_s.append(timing.overhead_s)

    @abc.abstractmethod
    def _size(self, turn: Turn, times: TimeStatistics) -> int:
        """Return the size of the next chunk by the technique's formula."""


class Fsc(StatisticalTechnique):
    """Fixed-size chunking (Kruskal and Weiss) weighs overhead against imbalance in one size."""

    def _size(self, turn: Turn, times: TimeStatistics) -> int:
        share = ceil_div(turn.n, turn.workers)
        spread = times.sigma * turn.workers * math.sqrt(math.log(turn.workers))
        if not spread:
            return share
        size = math.ceil((math.sqrt(2) * turn.n * times.h / spread) ** (2 / 3))
        # On an even loop, the measured deviation is so small that one worker would get everything.
        return min(size, share) if self._measures else size


class Fac(StatisticalTechnique):
    """Factoring (Hummel, Schonberg and Flynn) hands out shrinking batches of equal chunks."""

    def __init__(self, given: TimeStatistics | None = None) -> None:
        super().__init__(given)
        self._chunk_size = 0

    def _size(self, turn: Turn, times: TimeStatistics) -> int:
        if turn.opens_batch:
            # The letters are those of the formula in docs/schedules.md.
            b = turn.workers * times.sigma / (2 * times.mu * math.sqrt(turn.remaining))
            base = 2 if turn.issued else 1
            x = base + b * b + b * math.sqrt(b * b + 2 * base)
            self._chunk_size = math.ceil(turn.remaining / (x * turn.workers))
        return self._chunk_size


class Tap(StatisticalTechnique):
    """Tapering (Lucco) shortens each chunk of GSS by `alpha` standard deviations of its time."""

    def __init__(self, given: TimeStatistics | None = None, alpha: float = 1.0) -> None:
        super().__init__(given)
        self._alpha = alpha

    def _size(self, turn: Turn, times: TimeStatistics) -> int:
        v = self._alpha * times.sigma / times.mu
        share = turn.remaining / turn.workers
        return math.ceil(share + v * v / 2 - v * math.sqrt(2 * share + v * v / 4))
