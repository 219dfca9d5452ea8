"""Starting a state from what is known already: the ISIT-TQL paper's Algorithms 1 and 2."""

import bisect
import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean


def blend(
    state: int, donors: Mapping[int, Sequence[float]], theta_low: float, theta_high: float
) -> list[float]:
    """ITLT: the mean of the donors' rows, with weights that decay with distance."""
    return mean_by_distance(
        [
            (abs(donor - state) / (theta_high if donor > state else theta_low), row)
            for donor, row in donors.items()
        ]
    )


def mean_by_distance(donors: Sequence[tuple[float, Sequence[float]]]) -> list[float]:
    """Each donor is a distance d and a row, which gets the weight exp(-d)."""
    distances, rows = zip(*donors, strict=True)
    # Shifted, so that great distances cannot round every weight to zero.
    least = min(distances)
    weights = [math.exp(least - distance) for distance in distances]
    return [fmean(column, weights) for column in zip(*rows, strict=True)]


def probe_points(actions: int, a_min: int, a_skip: int) -> list[int]:
    """ISLT: the actions to try, in order. The extremes come first."""
    inner = range(a_skip + 1, actions - 1, a_skip + 1) if actions >= a_min else ()
    return list(dict.fromkeys([0, actions - 1, *inner]))


def interpolate(probes: Iterable[tuple[int, float]], positions: Sequence[float]) -> list[float]:
    """ISLT: a value for every action, linear in `positions` between the nearest two probed ones.

    Both extremes must be among the probes.
    """
    measured: dict[int, list[float]] = {}
    for action, value in probes:
        measured.setdefault(action, []).append(value)
    means = {action: fmean(values) for action, values in measured.items()}
    points = sorted(means)

    def value_at(action: int) -> float:
        if action in means:
            return means[action]
        above = bisect.bisect(points, action)
        low, high = points[above - 1], points[above]
        share = (positions[action] - positions[low]) / (positions[high] - positions[low])
        return means[low] + share * (means[high] - means[low])

    return [value_at(action) for action in range(len(positions))]
