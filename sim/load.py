"""Load over time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

from joulepace.sim.server import TOP_KHZ, service_s

# A closed-loop user's mean pause between an answer and the next request.
THINK_S = 0.25


@dataclass(frozen=True)
class Load:
    """Request rates, one for each of some equally long steps."""

    rates_rps: Sequence[float]
    step_s: float

    @classmethod
    def scaled(cls, shape: Sequence[float], peak_rps: float, duration_s: float) -> "Load":
        highest = max(shape)
        return cls([peak_rps * level / highest for level in shape], duration_s / len(shape))

    @property
    def duration_s(self) -> float:
        return len(self.rates_rps) * self.step_s

    def rate_rps(self, time_s: float) -> float:
        return self.rates_rps[min(int(time_s / self.step_s), len(self.rates_rps) - 1)]

    def users(self, time_s: float) -> int:
        """As many closed-loop users as would make that rate on idle servers at full speed."""
        return round(self.rate_rps(time_s) * (THINK_S + service_s(TOP_KHZ)))


def gradual(rng: Random) -> list[float]:
    """Three smooth days."""
    return [0.6 - 0.4 * math.cos(2 * math.pi * step / 60) for step in range(180)]


def sudden(rng: Random) -> list[float]:
    """Jumps between four levels. Each third of the run has them all."""
    return [level for _ in range(3) for level in rng.sample([0.25, 0.5, 0.75, 1.0], 4)]


SHAPES: dict[str, Callable[[Random], list[float]]] = {"gradual": gradual, "sudden": sudden}
