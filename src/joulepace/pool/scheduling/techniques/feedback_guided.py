"""Implements the techniques that only `auto` uses, which cut by time rather than by count.

A time-stepping loop costs about what it did a step ago, index by index. Sizing chunks from that is
Bull's feedback-guided scheduling (1998), here with unlike workers and a reserve for surprises.
"""

from joulepace.pool.scheduling.techniques._sizers import CostMap, EqualTimes
from joulepace.pool.scheduling.techniques.base import Compiled, Technique, Turn, ceil_div


class Survey(Technique):
    """Cuts the first call of a loop into small chunks, whose timings fill in the cost map.

    The chunks are smallest at both ends of the call, and never larger than the probe size.
    """

    def size(self, turn: Turn) -> int:
        growing_size = ceil_div(turn.probe_size, 16) << min(turn.issued // turn.workers, 4)
        return min(growing_size, turn.probe_size, ceil_div(turn.remaining, 2 * turn.workers))


class Paced(Compiled):
    """Gives each batch `share` of the work that remains, in chunks that take equal times."""

    def __init__(self, costs: CostMap, share: float) -> None:
        super().__init__(EqualTimes(costs, share))
