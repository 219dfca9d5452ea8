"""Implements the techniques whose chunk sizes depend on no timings."""

import math

from joulepace.pool.scheduling.techniques._sizers import EqualShares
from joulepace.pool.scheduling.techniques.base import Compiled, Technique, Turn, ceil_div


class Static(Compiled):
    """Static scheduling gives each worker one chunk, as equal in size as can be."""

    def __init__(self) -> None:
        super().__init__(EqualShares())


class Gss(Technique):
    """Guided self-scheduling (Polychronopoulos and Kuck) divides what remains by the workers."""

    def size(self, turn: Turn) -> int:
        return ceil_div(turn.remaining, turn.workers)


class Ss(Technique):
    """Self-scheduling gives every chunk the minimum size."""

    def size(self, turn: Turn) -> int:
        return 1


class Mfsc(Technique):
    """Modified fixed-size chunking uses the one size that makes about as many chunks as FAC2."""

    def size(self, turn: Turn) -> int:
        share = ceil_div(turn.n, turn.workers)
        return math.floor(0.55 + share / math.log2(share)) if share > 1 else 1


def _trapezoid(turn: Turn) -> tuple[int, int, int]:
    """Return the first size of TSS, the number of its sizes, and the decrement between them."""
    first = ceil_div(turn.n, 2 * turn.workers)
    count = max(2, ceil_div(2 * turn.n, first + 1))
    return first, count, (first - 1) // (count - 1)


class Tss(Technique):
    """Trapezoid self-scheduling (Tzen and Ni) shrinks each chunk by the same decrement."""

    def size(self, turn: Turn) -> int:
        first, _, decrement = _trapezoid(turn)
        return first - turn.issued * decrement


class Tfss(Technique):
    """Trapezoid factoring gives each chunk of a batch the mean size that TSS would give them."""

    def size(self, turn: Turn) -> int:
        first, count, decrement = _trapezoid(turn)
        largest = first - turn.issued // turn.workers * turn.workers * decrement
        if largest < 0:
            largest = first - (count - 1) * decrement
        return largest - ceil_div(decrement * (turn.workers - 1), 2)


class Fractiling(Technique):
    """Fractiling gives a worker half of what is left of its tile, and then of the fullest other."""

    tiled = True

    def size(self, turn: Turn) -> int:
        return ceil_div(turn.remaining, 2)
