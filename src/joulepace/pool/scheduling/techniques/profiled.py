"""Techniques that need the loop's profile beforehand.

What is not given is measured in their own last execution. In the first, they hand out small chunks.
"""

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
class Profile:
    """One iteration's mean time and deviation, and the cost of one chunk, in any one unit."""

    mu: float = 1.0
    sigma: float = 0.0
    h: float = 0.0


class Profiled(Technique):
    def __init__(self, given: Profile | None = None) -> None:
        self.profile = given
        self.pieces = 1 if given else TIMED_PIECES
        self._measures = given is None
        self._times = IterationTimes()
        self._overheads_s: list[float] = []

    def start(self) -> None:
        if self._overheads_s:
            # The median, since each worker's first chunk also pays for the arguments.
            overhead_s = statistics.median(self._overheads_s)
            self.profile = Profile(
                self._times.mean_s, math.sqrt(self._times.variance_s2), overhead_s
            )
        self._times, self._overheads_s = IterationTimes(), []

    def size(self, turn: Turn) -> int:
        return self._size(turn, self.profile) if self.profile else turn.probe_size

    def record(self, timing: Timing) -> None:
        if self._measures:
            self._times.add(timing)
            self._overheads_s.append(timing.overhead_s)

    @abc.abstractmethod
    def _size(self, turn: Turn, profile: Profile) -> int: ...


class Fsc(Profiled):
    """Fixed-size chunking (Kruskal and Weiss)."""

    def _size(self, turn: Turn, profile: Profile) -> int:
        share = ceil_div(turn.n, turn.workers)
        spread = profile.sigma * turn.workers * math.sqrt(math.log(turn.workers))
        if not spread:
            return share
        size = math.ceil((math.sqrt(2) * turn.n * profile.h / spread) ** (2 / 3))
        # On an even loop, the measured deviation is so small that one worker would get everything.
        return min(size, share) if self._measures else size


class Fac(Profiled):
    """Factoring (Hummel, Schonberg and Flynn): batches of equal chunks, one for each worker."""

    _batch_size = 0

    def _size(self, turn: Turn, profile: Profile) -> int:
        if turn.opens_batch:
            b = turn.workers * profile.sigma / (2 * profile.mu * math.sqrt(turn.remaining))
            base = 2 if turn.issued else 1
            x = base + b * b + b * math.sqrt(b * b + 2 * base)
            self._batch_size = math.ceil(turn.remaining / (x * turn.workers))
        return self._batch_size


class Tap(Profiled):
    """Tapering (Lucco): GSS, less `alpha` deviations of a chunk's time."""

    def __init__(self, given: Profile | None = None, alpha: float = 1.0) -> None:
        super().__init__(given)
        self._alpha = alpha

    def _size(self, turn: Turn, profile: Profile) -> int:
        v, share = self._alpha * profile.sigma / profile.mu, turn.remaining / turn.workers
        return math.ceil(share + v * v / 2 - v * math.sqrt(2 * share + v * v / 4))
