"""How much room a deadline needs, from how much the steps have varied."""

import math
from collections import deque
from collections.abc import Iterable

import numpy as np

from joulepace.pool.energy.measurement_window import StepRecord

# The share of steps that may be late.
LATE_SHARE = 0.008
STEPS_KEPT = 1500
# While the steps are too few to show their tail: so many deviations, and this over the root of
# their number.
DEVIATIONS = 2.4
IGNORANCE = 0.2
# A trial that loses by more than this is rarely repeated, so no room is kept for it.
RARE_TRIAL = 0.2


class DeadlineMargin:
    def __init__(self) -> None:
        self._surprises: deque[float] = deque(maxlen=STEPS_KEPT)

    def add(self, steps: Iterable[StepRecord], expected_s: float) -> None:
        for step in steps:
            surprise = math.log(max(step.seconds, 1e-9) / expected_s)
            if not (step.is_trial and surprise > RARE_TRIAL):
                self._surprises.append(surprise)

    def needed(self) -> float:
        """In ln(time)."""
        count = len(self._surprises)
        middle, upper, tail = np.quantile(self._surprises, [0.5, 0.84, 1 - LATE_SHARE])
        if count * LATE_SHARE < 3:
            tail = max(tail, middle + DEVIATIONS * (upper - middle))
        return max(float(tail), 0.0) + IGNORANCE / math.sqrt(count)
