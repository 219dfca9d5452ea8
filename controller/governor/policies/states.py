"""Loads to states. Bins are one user wide at first, and each is `growth` wider than the last.

So neighbouring states always have neighbouring numbers, which borrowing relies on. With a growth
of 0, each number of users is its own state, as in the paper.
"""

import math

# Higher loads share the last one. With the default growth, no load comes near it.
MAX_STATES = 10_000


def state_of(load: float, growth: float) -> int:
    position = math.log1p(load * growth) / math.log1p(growth) if growth else load
    return math.floor(min(position + 0.5, MAX_STATES - 1))


def load_range(state: int, growth: float) -> tuple[float, float]:
    def load_at(position: float) -> float:
        return math.expm1(position * math.log1p(growth)) / growth if growth else position

    return max(0.0, load_at(state - 0.5)), load_at(state + 0.5)
