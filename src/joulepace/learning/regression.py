"""Linear regression that knows how unsure it is, and notices when the world has changed."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]

# The two-sided CUSUM: what each standardised residual is forgiven, and the sum that is an alarm.
ALLOWANCE = 1.0
ALARM = 5.0
# A residual counts as at most this many deviations, so that one wild reading cannot wreck the fit.
OUTLIER = 3.5
# The weight of one residual in the estimate of the noise.
NOISE_RATE = 0.02


class Regression:
    """A Kalman filter on the coefficients. The first one is the intercept, and drifts most."""

    def __init__(
        self, prior: Sequence[float], deviations: Sequence[float], drift: float, jump: float
    ) -> None:
        """`drift` is the intercept's deviation for each update, and `jump` that at a change."""
        self.coefficients = np.array(prior, dtype=float)
        self.updates = 0
        # Times the variance that the caller states for each reading.
        self.noise_scale = 1.0
        self._prior_variances = np.square(deviations, dtype=float)
        self._covariance = np.diag(self._prior_variances)
        self._drift, self._jump = drift, jump
        self._rising = self._falling = 0.0

    def predict(self, features: Vector) -> tuple[Vector, Vector]:
        """The mean and the variance for each row."""
        return features @ self.coefficients, ((features @ self._covariance) * features).sum(axis=-1)

    def update(self, features: Vector, value: float, variance: float) -> bool:
        """Returns whether this reading has shown a change."""
        variance *= self.noise_scale
        residual = value - float(features @ self.coefficients)
        spread = self._covariance @ features
        surprise = residual / math.sqrt(float(features @ spread) + variance)
        surprise = min(max(surprise, -2 * OUTLIER), 2 * OUTLIER)
        self._rising = max(0.0, self._rising + surprise - ALLOWANCE)
        self._falling = max(0.0, self._falling - surprise - ALLOWANCE)
        changed = max(self._rising, self._falling) > ALARM
        if changed:
            self.doubt()
            spread = self._covariance @ features
        total = max(float(features @ spread) + variance, (residual / OUTLIER) ** 2)
        self.coefficients += spread * (residual / total)
        self._covariance -= spread[:, None] * (spread / total)
        self._loosen()
        self.noise_scale *= 1 + NOISE_RATE * (min(surprise**2, OUTLIER**2) - 1)
        self.noise_scale = min(max(self.noise_scale, 0.05), 100.0)
        self.updates += 1
        return changed

    def doubt(self) -> None:
        """The level may have jumped. The shape is kept."""
        self._covariance[0, 0] += self._jump**2
        self._rising = self._falling = 0.0

    def memory(self) -> dict[str, Any]:
        return {
            "coefficients": self.coefficients.tolist(),
            "covariance": self._covariance.tolist(),
            "noise_scale": self.noise_scale,
            "updates": self.updates,
        }

    def recall(self, memory: dict[str, Any]) -> None:
        coefficients = np.array(memory["coefficients"], dtype=float)
        covariance = np.array(memory["covariance"], dtype=float)
        fits = (coefficients.shape, covariance.shape) == (
            self.coefficients.shape,
            self._covariance.shape,
        )
        if not (fits and np.isfinite(coefficients).all() and np.isfinite(covariance).all()):
            raise ValueError("a regression has the wrong shape")
        self.coefficients, self._covariance = coefficients, covariance
        self.noise_scale, self.updates = float(memory["noise_scale"]), int(memory["updates"])

    def _loosen(self) -> None:
        """Let every coefficient drift, but never beyond its prior's doubt."""
        diagonal = self._covariance.reshape(-1)[:: len(self.coefficients) + 1]
        diagonal += (diagonal < self._prior_variances) * (self._drift**2 / 20)
        diagonal[0] += self._drift**2
