"""The techniques that only `auto` uses. They cut by time, where the others cut by count.

A time-stepping loop costs about what it did a step ago, index by index. Sizing chunks from that is
Bull's feedback-guided scheduling (1998), here with unlike workers and a reserve for surprises.
"""

from joulepace.pool.scheduling.techniques._sizers import CostMap, EqualTimes
from joulepace.pool.scheduling.techniques.base import Compiled, Technique, Turn, ceil_div


class Survey(Technique):
    """For a loop of which nothing is known: small chunks at both ends, and none large."""

    def size(self, turn: Turn) -> int:
        growing = ceil_div(turn.probe_size, 16) << min(turn.issued // turn.workers, 4)
        return min(growing, turn.probe_size, ceil_div(turn.remaining, 2 * turn.workers))


class Paced(Compiled):
    """Each batch shares out `share` of the work that remains, in equal times."""

    def __init__(self, costs: CostMap, share: float) -> None:
        super().__init__(EqualTimes(costs, share))
