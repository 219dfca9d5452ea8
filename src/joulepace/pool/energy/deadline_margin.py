"""Estimates how far below a deadline the mean step must stay, from how much steps have varied."""

import math
from collections import deque
from collections.abc import Iterable

import numpy as np

from joulepace.pool.energy.measurement_window import StepRecord

# This share of the steps may be late.
LATE_SHARE = 0.008
MAX_RESIDUALS = 1500
# While the steps are too few to show their tail, it is put this many standard deviations out.
TAIL_STDDEVS = 2.4
# The margin is widened by this over the root of the number of steps, for its own uncertainty.
SAMPLING_MARGIN = 0.2
# A trial with a larger residual is rarely repeated, so the margin does not allow for it.
MAX_TRIAL_RESIDUAL = 0.2


class DeadlineMargin:
    """Tracks the tail of the steps' times, since the models predict only their mean.

    A step's residual is ln(its time / the time that was expected), and the margin is a high
    quantile of the latest residuals.
    """

    def __init__(self) -> None:
        self._residuals: deque[float] = deque(maxlen=MAX_RESIDUALS)

    def add(self, steps: Iterable[StepRecord], expected_s: float) -> None:
        """Count steps that were each expected to take `expected_s`."""
        for step in steps:
            residual = math.log(max(step.seconds, 1e-9) / expected_s)
            if not (step.is_trial and residual > MAX_TRIAL_RESIDUAL):
                self._residuals.append(residual)

    def needed(self) -> float:
        """Return the smallest ln(deadline / mean step) at which few enough steps are late."""
        count = len(self._residuals)
        median, one_stddev_up, tail = np.quantile(self._residuals, [0.5, 0.84, 1 - LATE_SHARE])
        if count * LATE_SHARE < 3:
            tail = max(tail, median + TAIL_STDDEVS * (one_stddev_up - median))
        return max(float(tail), 0.0) + SAMPLING_MARGIN / math.sqrt(count)
