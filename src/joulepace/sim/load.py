"""Describes load over time, and generates its built-in shapes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

# Generated loads change on this grid, which a control interval's samples do not share.
STEPS_PER_INTERVAL = 7


@dataclass(frozen=True)
class Load:
    """A load is a series of request rates, each of which holds for `step_s`."""

    rates_rps: Sequence[float]
    step_s: float
    # This is the time between two requests of a closed-loop user, on idle servers at full speed.
    cycle_s: float

    @classmethod
    def scaled(
        cls, shape: Sequence[float], peak_rps: float, step_s: float, cycle_s: float
    ) -> "Load":
        """Return a load of that shape whose highest rate is `peak_rps`."""
        highest = max(shape)
        return cls([peak_rps * level / highest for level in shape], step_s, cycle_s)

    @property
    def duration_s(self) -> float:
        return len(self.rates_rps) * self.step_s

    def users_for(self, rate_rps: float) -> int:
        """Return the number of closed-loop users that would make this rate on idle servers."""
        return round(rate_rps * self.cycle_s)

    def users(self, time_s: float) -> int:
        """Return the number of closed-loop users at a time. The last rate holds for ever."""
        step = min(int(time_s / self.step_s), len(self.rates_rps) - 1)
        return self.users_for(self.rates_rps[step])


def _waves(steps: int, period: float) -> list[float]:
    return [0.6 - 0.4 * math.cos(2 * math.pi * step / period) for step in range(steps)]


def gradual(steps: int, rng: Random) -> list[float]:
    """Return three smooth waves between a fifth of the peak and the peak."""
    return _waves(steps, steps / 3)


def daily(steps: int, rng: Random) -> list[float]:
    """Return one smooth wave between a fifth of the peak and the peak."""
    return _waves(steps, steps)


def sudden(steps: int, rng: Random) -> list[float]:
    """Return jumps among twelve levels from a fifth of the peak up, every 5 to 15 intervals."""
    levels = [0.2 + 0.8 * level / 11 for level in range(12)]
    shape: list[float] = []
    while len(shape) < steps:
        for level in rng.sample(levels, len(levels)):
            shape += [level] * rng.randint(5 * STEPS_PER_INTERVAL, 15 * STEPS_PER_INTERVAL)
    return shape[:steps]


def bursty(steps: int, rng: Random) -> list[float]:
    """Return a fifth of the peak, with bursts to the peak of 3 to 9 s, 10 to 50 s apart."""
    shape: list[float] = []
    while len(shape) < steps:
        shape += [0.2] * rng.randint(4, 17) + [1.0] * rng.randint(1, 3)
    return shape[:steps]


def crowds(steps: int, rng: Random) -> list[float]:
    """Return a light daily wave, with a flash crowd every one to three hours.

    A crowd multiplies the load by three to six within one to three minutes, stays for five to
    fifteen, and halves every five minutes after that.
    """
    minute = 3 * STEPS_PER_INTERVAL
    wave = _waves(steps, 24 * 60 * minute)
    factors = [1.0] * steps
    start = round(rng.uniform(20, 50) * minute)
    while start < steps:
        excess, rise, stay = rng.uniform(2, 5), rng.uniform(1, 3), rng.uniform(5, 15)
        for step in range(start, min(start + 60 * minute, steps)):
            age = (step - start) / minute
            factors[step] += excess * min(age / rise, 1.0, 0.5 ** ((age - rise - stay) / 5))
        start += round(rng.uniform(60, 180) * minute)
    return [level * factor for level, factor in zip(wave, factors, strict=True)]


SHAPES: dict[str, Callable[[int, Random], list[float]]] = {
    "gradual": gradual,
    "sudden": sudden,
    "daily": daily,
    "bursty": bursty,
    "crowds": crowds,
}
