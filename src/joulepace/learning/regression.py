"""Holds an online linear regression that reports its variance and detects changes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]

# A two-sided CUSUM detects changes. It subtracts the slack from each standardised residual, and
# signals when a sum passes the threshold.
CUSUM_SLACK = 1.0
CUSUM_THRESHOLD = 5.0
# A residual counts as at most this many standard deviations, so that an outlier cannot wreck a fit.
OUTLIER_STDDEVS = 3.5
# This is the weight of one residual in the moving estimate of the noise.
NOISE_SMOOTHING = 0.02


class Regression:
    """A regression is a Kalman filter on the coefficients of a linear model.

    The system that it describes may change slowly or at a stroke, so the coefficients drift, and a
    detected change lets the first one jump. That one is the intercept, and also drifts most.
    """

    def __init__(
        self,
        prior_means: Sequence[float],
        prior_stddevs: Sequence[float],
        drift: float,
        jump: float,
    ) -> None:
        """Start from a prior.

        The intercept moves with a standard deviation of `drift` at each update, and of `jump` at
        a change.
        """
        self.coefficients = np.array(prior_means, dtype=float)
        self.updates = 0
        # This learned factor multiplies the variance that the caller states for each reading.
        self.noise_scale = 1.0
        self._prior_variances = np.square(prior_stddevs, dtype=float)
        self._covariance = np.diag(self._prior_variances)
        self._drift_stddev = drift
        self._jump_stddev = jump
        self._upper_cusum = 0.0
        self._lower_cusum = 0.0

    def predict(self, features: Vector) -> tuple[Vector, Vector]:
        """Return the predicted mean and its variance for each row of basis functions."""
        mean = features @ self.coefficients
        variance = ((features @ self._covariance) * features).sum(axis=-1)
        return mean, variance

    def update(self, features: Vector, value: float, variance: float) -> bool:
        """Learn from one reading of that `variance`, and return whether it has shown a change."""
        variance *= self.noise_scale
        residual = value - float(features @ self.coefficients)
        cross_covariance = self._covariance @ features
        z_score = residual / math.sqrt(float(features @ cross_covariance) + variance)
        z_score = min(max(z_score, -2 * OUTLIER_STDDEVS), 2 * OUTLIER_STDDEVS)
        self._upper_cusum = max(0.0, self._upper_cusum + z_score - CUSUM_SLACK)
        self._lower_cusum = max(0.0, self._lower_cusum - z_score - CUSUM_SLACK)
        changed = max(self._upper_cusum, self._lower_cusum) > CUSUM_THRESHOLD
        if changed:
            self.allow_jump()
            cross_covariance = self._covariance @ features
        residual_variance = max(
            float(features @ cross_covariance) + variance, (residual / OUTLIER_STDDEVS) ** 2
        )
        self.coefficients += cross_covariance * (residual / residual_variance)
        self._covariance -= cross_covariance[:, None] * (cross_covariance / residual_variance)
        self._add_process_noise()
        self.noise_scale *= 1 + NOISE_SMOOTHING * (min(z_score**2, OUTLIER_STDDEVS**2) - 1)
        self.noise_scale = min(max(self.noise_scale, 0.05), 100.0)
        self.updates += 1
        return changed

    def allow_jump(self) -> None:
        """Widen the intercept's variance, because the level may have jumped. The shape is kept."""
        self._covariance[0, 0] += self._jump_stddev**2
        self._upper_cusum = 0.0
        self._lower_cusum = 0.0

    def shift_intercept(self, amount: float) -> None:
        """Add to every prediction, on evidence from outside this regression."""
        self.coefficients[0] += amount

    def raise_coefficient_to(self, index: int, minimum: float) -> None:
        """Raise one coefficient to `minimum`, if it is below that."""
        self.coefficients[index] = max(self.coefficients[index], minimum)

    def export(self) -> dict[str, Any]:
        """Return the fit in a form that JSON can hold."""
        return {
            "coefficients": self.coefficients.tolist(),
            "covariance": self._covariance.tolist(),
            "noise_scale": self.noise_scale,
            "updates": self.updates,
        }

    def load(self, saved: dict[str, Any]) -> None:
        """Restore what `export` returned. Raise `ValueError` if it does not fit."""
        coefficients = np.array(saved["coefficients"], dtype=float)
        covariance = np.array(saved["covariance"], dtype=float)
        if not (
            coefficients.shape == self.coefficients.shape
            and covariance.shape == self._covariance.shape
            and np.isfinite(coefficients).all()
            and np.isfinite(covariance).all()
        ):
            raise ValueError("a regression has the wrong shape")
        self.coefficients = coefficients
        self._covariance = covariance
        self.noise_scale = float(saved["noise_scale"])
        self.updates = int(saved["updates"])

    def _add_process_noise(self) -> None:
        """Let every coefficient drift, but only the intercept beyond its prior's variance."""
        diagonal = self._covariance.reshape(-1)[:: len(self.coefficients) + 1]
        diagonal[diagonal < self._prior_variances] += self._drift_stddev**2 / 20
        diagonal[0] += self._drift_stddev**2
