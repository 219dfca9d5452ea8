"""Techniques that measure nothing."""

from joulepace.controller.loops.techniques.base import Technique, Turn, ceil_div


class Static(Technique):
    """One chunk for each worker, as equal as can be."""

    def size(self, turn: Turn) -> int:
        share, extra = divmod(turn.n, turn.workers)
        return share + (turn.issued < extra)


class Gss(Technique):
    """Guided self-scheduling (Polychronopoulos and Kuck)."""

    def size(self, turn: Turn) -> int:
        return ceil_div(turn.remaining, turn.workers)
