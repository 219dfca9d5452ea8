import numpy as np
from numpy.typing import NDArray

from joulepace.pool.scheduling._dispatcher import Dispatcher
from joulepace.sim.loops.cluster import Costs

class Call:
    def __init__(
        self,
        costs: Costs,
        speeds: list[float],
        before_s: NDArray[np.float64],
        delays_s: list[float],
    ) -> None:
        """A caller that computes has the last speed. Messages take `delays_s` in turn."""

    def run(self, dispatcher: Dispatcher) -> tuple[float, float]:
        """The call's seconds, and those of them in which nothing was being dispatched."""
