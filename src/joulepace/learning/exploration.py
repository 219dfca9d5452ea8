"""Picking an action, and how often to explore. Equation numbers are the ISIT-TQL paper's."""

import math
from collections.abc import Sequence
from random import Random


def greedy(q: Sequence[float], rng: Random) -> int:
    best = max(q)
    return rng.choice([action for action, value in enumerate(q) if value == best])


def softmax(q: Sequence[float], tau: float, rng: Random) -> int:
    """Eq. 4. Subtracting the largest value changes no ratio, and nothing can overflow."""
    best = max(q)
    return rng.choices(range(len(q)), [math.exp((value - best) / tau) for value in q])[0]


def counter_epsilon(visits: int, theta: float) -> float:
    """Eq. 3."""
    return 1 - math.exp(-theta / visits) if visits else 1.0


def adaptive_epsilon(epsilon: float, q_change: float, sigma: float, delta: float) -> float:
    """Eq. 5, whose fraction of exponentials is a hyperbolic tangent."""
    return delta * math.tanh(abs(q_change) / (2 * sigma)) + (1 - delta) * epsilon
