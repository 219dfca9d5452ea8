"""What a technique is asked, and what it is told."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

from joulepace.common.public import public
from joulepace.pool.scheduling.techniques._sizers import Sizer

# A timer can read zero, and the formulas divide by times.
MIN_TIME_S = 1e-12
# A body takes a range, so single iterations cannot be timed. A few pieces of a chunk can.
TIMED_PIECES = 4


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


@public
class Turn(NamedTuple):
    """One request for a chunk."""

    n: int
    workers: int
    worker: int
    remaining: int
    # Chunks handed out so far.
    issued: int

    @property
    def opens_batch(self) -> bool:
        return self.issued % self.workers == 0

    @property
    def probe_size(self) -> int:
        """For a technique that has no timings yet."""
        return ceil_div(self.n, 10 * self.workers)


@public
class Timing(NamedTuple):
    """One finished chunk."""

    worker: int
    # (iterations, seconds) for each piece.
    pieces: Sequence[tuple[int, float]]
    # From handing it out to having its result, less the computing.
    overhead_s: float
    # Its first index.
    start: int = 0

    @property
    def iterations(self) -> int:
        return sum(size for size, _ in self.pieces)

    @property
    def computing_s(self) -> float:
        return sum(seconds for _, seconds in self.pieces)


@public
class Technique(abc.ABC):
    """Sizes chunks. One object serves one loop, through all of its executions."""

    # Into how many separately timed pieces each chunk is cut.
    pieces = 1
    # Whether each worker has a stretch of its own. `remaining` is then what is left of the tile.
    tiled = False

    def start(self) -> None:  # noqa: B027
        """An execution of the loop begins."""

    @abc.abstractmethod
    def size(self, turn: Turn) -> int:
        """The dispatcher clamps this to the loop's limits and to what remains."""

    def record(self, timing: Timing) -> None:  # noqa: B027
        """A chunk has finished."""


class Compiled(Technique):
    """It has no tiles or pieces and records nothing, so the dispatcher asks its sizer alone."""

    def __init__(self, sizer: Sizer) -> None:
        self.sizer = sizer

    def size(self, turn: Turn) -> int:
        return self.sizer.size(turn)


class IterationTimes:
    """The mean and variance of one iteration's time, from the times of pieces.

    The mean of n independent iterations has 1/n of their variance, so each piece is weighted by
    its size. With pieces of one iteration, this is the sample variance.
    """

    def __init__(self) -> None:
        self.pieces = 0
        self._iterations = 0
        self._total_s = 0.0
        self._squares_s2 = 0.0

    def add(self, timing: Timing) -> None:
        for iterations, seconds in timing.pieces:
            self.pieces += 1
            self._iterations += iterations
            self._total_s += seconds
            self._squares_s2 += seconds**2 / iterations

    @property
    def mean_s(self) -> float:
        return max(self._total_s / self._iterations, MIN_TIME_S)

    @property
    def variance_s2(self) -> float:
        if self.pieces < 2:
            return 0.0
        spread_s2 = self._squares_s2 - self._total_s**2 / self._iterations
        return max(0.0, spread_s2 / (self.pieces - 1))
