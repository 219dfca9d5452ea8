"""Defines the simulated services.

Their targets are the ISIT-TQL paper's, and their costs are our assumptions.
"""

from dataclasses import dataclass
from random import Random


@dataclass(frozen=True)
class Workload:
    """A workload says what a service's requests cost, and how its users behave."""

    target_ms: float
    # A mean request at the top frequency has a part that scales with the clock, and a fixed part.
    scaling_s: float
    fixed_s: float
    # The time outside the node adds to the latency, and loads no core.
    network_s: float
    # This is a closed-loop user's mean pause between an answer and the next request.
    think_s: float
    # Sizes follow a gamma distribution with this coefficient of variation.
    size_spread: float
    # This share of the sizes is doubled.
    heavy_share: float = 0.01
    # Each other busy core lengthens the fixed part by this share.
    contention: float = 0.1

    def sizes(self, rng: Random, count: int = 8192) -> list[float]:
        """Draw relative sizes of requests, scaled to a mean of exactly 1."""
        drawn = [
            rng.gammavariate(self.size_spread**-2, 1)
            * (2 if rng.random() < self.heavy_share else 1)
            for _ in range(count)
        ]
        mean = sum(drawn) / count
        return [size / mean for size in drawn]


WORKLOADS = {
    "wordpress": Workload(80.0, 0.018, 0.006, network_s=0.008, think_s=0.25, size_spread=0.3),
    "mobilenet": Workload(300.0, 0.070, 0.015, network_s=0.010, think_s=1.0, size_spread=0.15),
}
