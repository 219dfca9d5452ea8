from collections.abc import Sequence

from joulepace.pool.scheduling.techniques._sizers import Sizer
from joulepace.pool.scheduling.techniques.base import Timing

class Survey(Sizer):
    """Cuts the first call of a loop into small chunks, whose timings fill in the cost map.

    The chunks are smallest at both ends of the call, and never larger than the probe size.
    """

class CostMap:
    """Learns where in its range of indices a loop spends its time, and how fast each worker is."""

    # The number of calls that it has learned from.
    @property
    def updates(self) -> int: ...
    # The mean time of one iteration, on a worker of speed 1.
    @property
    def iteration_s(self) -> float: ...
    # The dispatcher's own time for one chunk.
    @property
    def handling_s(self) -> float: ...
    def __init__(self, n: int, workers: int) -> None: ...
    def speed(self, rank: int) -> float:
        """Return a worker's speed, divided by the mean of all."""

    def rescale(self, ratios: Sequence[float]) -> None:
        """Multiply the speed of the worker at each rank by its ratio."""

    def work_before(self, position: float) -> float:
        """Return the share of the work that lies before a position, which runs from 0 to 1."""

    def learn(self, n: int, timings: Sequence[Timing]) -> None:
        """Learn from the timings of one call, which must cover each iteration once."""

    def learn_handling(self, handling_s: float) -> None:
        """Learn from the time that the dispatcher took for each chunk of one call."""

class Paced(Sizer):
    """Cuts chunks that take equal times by a cost map. A batch gets `share` of what remains."""

    def __init__(self, costs: CostMap, share: float) -> None: ...
