"""Techniques that measure nothing."""

import math

from joulepace.pool.scheduling.techniques._sizers import EqualShares
from joulepace.pool.scheduling.techniques.base import Compiled, Technique, Turn, ceil_div


class Static(Compiled):
    """One chunk for each worker, as equal as can be."""

    def __init__(self) -> None:
        super().__init__(EqualShares())


class Gss(Technique):
    """Guided self-scheduling (Polychronopoulos and Kuck)."""

    def size(self, turn: Turn) -> int:
        return ceil_div(turn.remaining, turn.workers)


class Ss(Technique):
    """Self-scheduling: every chunk has the minimum size."""

    def size(self, turn: Turn) -> int:
        return 1


class Mfsc(Technique):
    """One fixed size, which makes about as many chunks as FAC2 does."""

    def size(self, turn: Turn) -> int:
        share = ceil_div(turn.n, turn.workers)
        return math.floor(0.55 + share / math.log2(share)) if share > 1 else 1


def _trapezoid(turn: Turn) -> tuple[int, int, int]:
    """The first size, the number of sizes, and the step from each to the next."""
    first = ceil_div(turn.n, 2 * turn.workers)
    count = max(2, ceil_div(2 * turn.n, first + 1))
    return first, count, (first - 1) // (count - 1)


class Tss(Technique):
    """Trapezoid self-scheduling (Tzen and Ni)."""

    def size(self, turn: Turn) -> int:
        first, _, step = _trapezoid(turn)
        return first - turn.issued * step


class Tfss(Technique):
    """Trapezoid factoring: a batch gets the mean of as many TSS sizes."""

    def size(self, turn: Turn) -> int:
        first, count, step = _trapezoid(turn)
        largest = first - turn.issued // turn.workers * turn.workers * step
        if largest < 0:
            largest = first - (count - 1) * step
        return largest - ceil_div(step * (turn.workers - 1), 2)


class Fractiling(Technique):
    """Each worker halves a tile of its own, and then borrows from the fullest other."""

    tiled = True

    def size(self, turn: Turn) -> int:
        return ceil_div(turn.remaining, 2)
