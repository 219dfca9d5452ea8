"""These functions pick an action, and set the rate of exploration.

Equation numbers are those of the ISIT-TQL paper.
"""

import math
from collections.abc import Sequence
from random import Random


def greedy(q: Sequence[float], rng: Random) -> int:
    """Return the action with the highest value, breaking ties at random."""
    best = max(q)
    return rng.choice([action for action, value in enumerate(q) if value == best])


def softmax(q: Sequence[float], tau: float, rng: Random) -> int:
    """Draw an action from the Boltzmann distribution with temperature `tau` (Eq. 4)."""
    # Subtracting the largest value changes no ratio, and nothing can overflow.
    best = max(q)
    return rng.choices(range(len(q)), [math.exp((value - best) / tau) for value in q])[0]


def counter_epsilon(visits: int, theta: float) -> float:
    """Return a probability of exploring that falls with a state's visits (Eq. 3)."""
    return 1 - math.exp(-theta / visits) if visits else 1.0


def adaptive_epsilon(epsilon: float, q_change: float, sigma: float, delta: float) -> float:
    """Return a probability of exploring that follows the size of recent updates (Eq. 5)."""
    # The paper's fraction of exponentials is a hyperbolic tangent.
    return delta * math.tanh(abs(q_change) / (2 * sigma)) + (1 - delta) * epsilon
