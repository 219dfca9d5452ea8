"""These functions start a new state from what is known already.

They are ITLT and ISLT, the ISIT-TQL paper's Algorithms 1 and 2.
"""

import bisect
import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean


def blend(
    state: int, donors: Mapping[int, Sequence[float]], theta_low: float, theta_high: float
) -> list[float]:
    """Return the mean of the donor states' rows, with weights that decay with distance (ITLT)."""
    return mean_by_distance(
        [
            (abs(donor - state) / (theta_high if donor > state else theta_low), row)
            for donor, row in donors.items()
        ]
    )


def mean_by_distance(donors: Sequence[tuple[float, Sequence[float]]]) -> list[float]:
    """Return the mean of some rows, each of which comes with a distance d and weighs exp(-d)."""
    distances, rows = zip(*donors, strict=True)
    # The distances are shifted, so that great ones cannot round every weight to zero.
    least = min(distances)
    weights = [math.exp(least - distance) for distance in distances]
    return [fmean(column, weights) for column in zip(*rows, strict=True)]


def probe_points(actions: int, a_min: int, a_skip: int) -> list[int]:
    """Return the actions to probe, in order and with the two extremes first (ISLT)."""
    inner = range(a_skip + 1, actions - 1, a_skip + 1) if actions >= a_min else ()
    return list(dict.fromkeys([0, actions - 1, *inner]))


def interpolate(probes: Iterable[tuple[int, float]], positions: Sequence[float]) -> list[float]:
    """Return a value for every action, interpolated between the nearest two probed ones (ISLT).

    The interpolation is linear in `positions`. Both extremes must be among the probes.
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
        low = points[above - 1]
        high = points[above]
        share = (positions[action] - positions[low]) / (positions[high] - positions[low])
        return means[low] + share * (means[high] - means[low])

    return [value_at(action) for action in range(len(positions))]
