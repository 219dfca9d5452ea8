"""Fits the power of one type of board as a function of frequency and utilisation."""

import statistics
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from joulepace.learning.regression import Vector

# Readings are grouped in cells of this width in speed and in utilisation.
CELL_WIDTH = 0.1
# A cell keeps this many readings, and counts once it has enough to outvote a wrong one.
CELL_READINGS = 7
MIN_CELL_READINGS = 3
# These are shares of a node's power: the error of a fresh cell, and how much that grows with each
# sample. So what was seen at a frequency fades within minutes, and it is then tried again.
FRESH_STDDEV = 0.01
STDDEV_PER_SAMPLE = 0.001
MAX_AGE_SAMPLES = 2000
# A cell that lies further off the curve than this many of its deviations counts less.
OUTLIER_STDDEVS = 3.0
REFIT_SAMPLES = 5
# By this prior slower is cheaper, until readings say otherwise.
PRIOR_MEANS = np.array([0.6, 0.05, 0.15, 0, 0.1, 0.3])
PRIOR_STDDEVS = np.array([0.7, 0.7, 0.7, 0.2, 0.3, 0.5])


class _Reading(NamedTuple):
    power_w: float
    speed: float
    utilisation: float
    sample: int


def _basis(speed: Any, utilisation: Any) -> Vector:
    cube = speed**3
    columns = [speed * 0 + 1, speed, cube, utilisation, utilisation * speed, utilisation * cube]
    return np.array(columns).T


class PowerCurve:
    """Predicts a node's power from its speed, which is its frequency over the top, and its load.

    The curve is fitted afresh to the median readings of recent samples. A recursive fit would keep
    the mark of a wrong reading, and a frequency that once looked costly would never run again.
    """

    def __init__(self) -> None:
        self._cells: dict[tuple[int, int], deque[_Reading]] = {}
        self._samples = 0
        self._unit_w: float | None = None
        self._coefficients = PRIOR_MEANS
        self._covariance = np.diag(PRIOR_STDDEVS**2)

    def learn(self, speed: float, utilisation: float, power_w: float) -> None:
        """Take one sample's reading."""
        self._samples += 1
        key = round(speed / CELL_WIDTH), round(utilisation / CELL_WIDTH)
        cell = self._cells.setdefault(key, deque(maxlen=CELL_READINGS))
        cell.append(_Reading(power_w, speed, utilisation, self._samples))
        if len(cell) == MIN_CELL_READINGS or self._samples % REFIT_SAMPLES == 0:
            self._fit()

    def has_seen(self, speed: float) -> bool:
        """Return whether the fit has readings from near that speed."""
        return any(
            abs(speed_cell - speed / CELL_WIDTH) <= 1 and len(cell) >= MIN_CELL_READINGS
            for (speed_cell, _), cell in self._cells.items()
        )

    def predict_w(self, speed: Vector, utilisation: Vector, z_score: float) -> Vector | None:
        """Predict the power, `z_score` standard deviations high, or None with too few readings."""
        if self._unit_w is None:
            return None
        basis = _basis(speed, np.minimum(utilisation, 1.0))
        stddev = np.sqrt(np.abs(((basis @ self._covariance) * basis).sum(axis=-1)))
        result: Vector = self._unit_w * (basis @ self._coefficients + z_score * stddev)
        return result

    def _fit(self) -> None:
        self._cells = {
            key: cell
            for key, cell in self._cells.items()
            if self._samples - cell[-1].sample < MAX_AGE_SAMPLES
        }
        cells = [cell for cell in self._cells.values() if len(cell) >= MIN_CELL_READINGS]
        if not cells:
            return
        medians = [sorted(cell)[(len(cell) - 1) // 2] for cell in cells]
        power_w, speed, utilisation, sample = np.array(medians).T
        unit_w = self._unit_w = statistics.median_low(power_w.tolist())
        basis, values = _basis(speed, utilisation), power_w / unit_w
        stddevs = FRESH_STDDEV + STDDEV_PER_SAMPLE * (self._samples - sample)
        # No board's power spans a factor of a hundred, so the prior weeds out the wildest cells.
        errors = np.maximum(stddevs, np.abs(np.log(values)) - 2)
        for _ in range(3):
            weighted = basis.T / errors**2
            self._covariance = np.linalg.inv(weighted @ basis + np.diag(PRIOR_STDDEVS**-2))
            self._coefficients = self._covariance @ (
                weighted @ values + PRIOR_MEANS / PRIOR_STDDEVS**2
            )
            residuals = np.abs(values - basis @ self._coefficients)
            errors = np.maximum(stddevs, residuals / OUTLIER_STDDEVS)
