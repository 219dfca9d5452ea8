from collections.abc import Sequence

from joulepace.pool.scheduling.techniques._sizers import Sizer
from joulepace.pool.scheduling.techniques.base import Timing

class CostMap:
    updates: int
    # One iteration on a worker of speed 1, and the dispatcher's own time for one chunk.
    iteration_s: float
    handling_s: float

    def __init__(self, n: int, workers: int) -> None: ...
    def speed(self, seat: int) -> float:
        """Over the mean."""

    def rescale(self, ratios: Sequence[float]) -> None:
        """Each seat's speed has been multiplied by its ratio."""

    def work_before(self, place: float) -> float:
        """Both as shares of the whole."""

    def learn(self, n: int, timings: Sequence[Timing]) -> None:
        """`timings` cover the loop once."""

class Pacer(Sizer):
    def __init__(self, costs: CostMap, share: float) -> None: ...
