import numpy as np
from numpy.typing import NDArray

from joulepace.pool.scheduling._dispatcher import Dispatcher
from joulepace.sim.loops.cluster import TransportCosts

class SimulatedCall:
    """Stands in for the back end and the workers during one call, as a discrete-event model."""

    def __init__(
        self,
        costs: TransportCosts,
        speeds: list[float],
        cumulative_s: NDArray[np.float64],
        delays_s: list[float],
    ) -> None:
        """Prepare a call in which the iterations before index i take `cumulative_s[i]` at speed 1.

        A caller that computes has the last of the speeds. Messages take `delays_s` in rotation.
        """

    def run(self, dispatcher: Dispatcher) -> tuple[float, float]:
        """Return the call's seconds, and those of them in which the caller waited or computed."""
