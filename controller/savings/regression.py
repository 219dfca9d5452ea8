"""Compares the power of two arms at the same load.

Each arm's power is fitted as a parabola in the request rate, and both parabolas are averaged over
the same rates. The error comes from leaving out one block at a time: the cluster jackknife of
MacKinnon, Nielsen and Webb (2023). It holds however the intervals of a block depend on each other,
and where the parabola is the wrong shape.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# The slope and the curvature shrink to nothing where the rate varies by far less than this share
# of its mean, so that a steady load does not make them up from noise.
STEADY_RATE_SHARE = 1e-3


class Readings(NamedTuple):
    """These are one arm's intervals. Each array has one entry for each."""

    rates_rps: Floats
    powers_w: Floats
    weights_s: Floats
    blocks: NDArray[np.int64]

    def where(self, mask: NDArray[np.bool_]) -> "Readings":
        """Return the intervals that `mask` selects."""
        return Readings(
            self.rates_rps[mask], self.powers_w[mask], self.weights_s[mask], self.blocks[mask]
        )

    @property
    def block_count(self) -> int:
        return len(np.unique(self.blocks))

    @property
    def mean_rps(self) -> float:
        return float(np.average(self.rates_rps, weights=self.weights_s))


class Comparison(NamedTuple):
    """These are both arms' mean powers at one load, and half the 95% interval of the difference."""

    power_w: float
    baseline_power_w: float
    ci95_w: float
    rate_rps: float

    @property
    def saved_w(self) -> float:
        return self.baseline_power_w - self.power_w


def joined(first: Readings, second: Readings) -> Readings:
    """Return the intervals of both."""
    return Readings._make(np.concatenate(pair) for pair in zip(first, second, strict=True))


def compare(policy: Readings, baseline: Readings, load: Readings) -> Comparison:
    """Compare two arms, of at least two blocks each, at the request rates of `load`."""
    # SciPy is slow to load, and only this needs it.
    from scipy.special import stdtrit

    power_w, variance = _mean_power(policy, load)
    baseline_w, baseline_variance = _mean_power(baseline, load)
    total = variance + baseline_variance
    if not total:
        return Comparison(power_w, baseline_w, 0.0, load.mean_rps)
    # These are Welch's degrees of freedom.
    freedom = 1 / (
        (variance / total) ** 2 / (policy.block_count - 1)
        + (baseline_variance / total) ** 2 / (baseline.block_count - 1)
    )
    ci95_w = float(stdtrit(freedom, 0.975)) * math.sqrt(total)
    return Comparison(power_w, baseline_w, ci95_w, load.mean_rps)


def _mean_power(arm: Readings, load: Readings) -> tuple[float, float]:
    """Return the mean power that an arm would draw under `load`, and that figure's variance."""
    scale_rps = load.mean_rps or 1.0
    centre = np.average(_terms(load.rates_rps / scale_rps), axis=0, weights=load.weights_s)
    # With the other terms centred on the load, the constant term is the answer.
    terms = _terms(arm.rates_rps / scale_rps) - centre
    terms[:, 0] = 1.0
    weighted = terms * (arm.weights_s / arm.weights_s.sum())[:, None]
    _, block_of = np.unique(arm.blocks, return_inverse=True)
    count = arm.block_count
    squares = np.zeros((count, 3, 3))
    products = np.zeros((count, 3, 1))
    np.add.at(squares, block_of, weighted[:, :, None] * terms[:, None, :])
    np.add.at(products, block_of, (weighted * arm.powers_w[:, None])[:, :, None])
    all_squares = squares.sum(axis=0) + np.diag([0.0, 1.0, 1.0]) * STEADY_RATE_SHARE**2
    all_products = products.sum(axis=0)
    mean_w = float(np.linalg.solve(all_squares, all_products)[0, 0])
    without_each_w = np.linalg.solve(all_squares - squares, all_products - products)[:, 0, 0]
    return mean_w, (count - 1) / count * float(np.sum((without_each_w - mean_w) ** 2))


def _terms(relative_rates: Floats) -> Floats:
    return np.vander(relative_rates - 1, 3, increasing=True)
