"""Defines the interface of a technique, and the records that it is given."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

from joulepace.common.public import public

# A timer can read zero, and the formulas divide by times.
MIN_TIME_S = 1e-12


@public
class Turn(NamedTuple):
    """A `Turn` is one worker's request for a chunk, which `Technique.size` answers.

    Attributes:
        n: The number of iterations in the whole call.
        workers: The number of workers that the call began with, including a caller that computes.
        worker: The rank of the worker that asks, from 0 to `workers - 1`. A worker that joins
            during the call takes the rank of one that has left, or else shares a rank.
        remaining: The number of iterations that are not yet in a chunk, which is at least 1. For a
            tiled technique, it counts only the tile from which this chunk will be cut.
        issued: The number of chunks that have been handed out in this call so far.
    """

    n: int
    workers: int
    worker: int
    remaining: int
    issued: int

    @property
    def opens_batch(self) -> bool:
        """Tell whether this is the first request of a batch, which is `workers` requests long."""
        return self.issued % self.workers == 0

    @property
    def probe_size(self) -> int:
        """Return a tenth of a worker's share, rounded up, which suits a chunk without timings."""
        return -(-self.n // (10 * self.workers))


@public
class Timing(NamedTuple):
    """A `Timing` tells `Technique.record` how long one finished chunk took.

    Attributes:
        worker: The rank of the worker that computed the chunk.
        pieces: The iterations and the seconds of each call of the body that the chunk was cut into,
            in the order of their indices. Their number may differ from `Technique.pieces`.
        overhead_s: The time that the chunk took beyond that in the body, as for its messages.
        start: The index of the chunk's first iteration.
    """

    worker: int
    pieces: Sequence[tuple[int, float]]
    overhead_s: float
    start: int = 0

    @property
    def iterations(self) -> int:
        """Return the number of iterations in the chunk."""
        return sum(size for size, _ in self.pieces)

    @property
    def computing_s(self) -> float:
        """Return the time that the chunk spent inside the body."""
        return sum(seconds for _, seconds in self.pieces)


@public
class Technique(abc.ABC):
    """A technique is a rule for the sizes of the chunks into which a loop's calls are cut.

    To write one, subclass this and pass an instance as `schedule` to `Pool.loop`. Give each loop an
    instance of its own, which may carry what it learns from one call to the next. In each call the
    pool calls `start` once, then `size` for each chunk, and `record` as each chunk finishes. These
    may run in a thread of the pool's, but never two at once.

        class Thirds(joulepace.Technique):
            def size(self, turn):
                return turn.remaining // (3 * turn.workers)

    Attributes:
        pieces: The number of separately timed pieces into which each chunk is cut, as far as
            `min_chunk` allows. Raise it to estimate the variance of the iterations' times.
        tiled: Whether the iterations are first split into one equal range, or tile, for each
            worker. A worker's chunks come from its own tile, and then from the fullest other.
    """

    pieces = 1
    tiled = False

    def start(self) -> None:  # noqa: B027
        """Prepare for a new call of the loop."""

    @abc.abstractmethod
    def size(self, turn: Turn) -> int:
        """Return the number of iterations in the next chunk, as a whole number.

        The pool raises it to the loop's `min_chunk`, which is at least 1, and lowers it to the
        loop's `max_chunk` and to `turn.remaining`. A call with only one worker does not ask.
        """

    def record(self, timing: Timing) -> None:  # noqa: B027
        """Learn from a finished chunk. If two workers ran it, only the first result is reported."""


class TimeStatistics(NamedTuple):
    """Holds a loop's times under the symbols of the literature, all in any one unit."""

    # These are the mean and the standard deviation of one iteration's time.
    mu: float = 1.0
    sigma: float = 0.0
    # This is the overhead of one chunk.
    h: float = 0.0
