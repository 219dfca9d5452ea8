"""Forecasts the highest request rate that a service must be ready for until a node could boot."""

import math
import operator
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from joulepace.controller.planning.daily_pattern import DailyPattern

# These are the time constants of the moving averages of the rate, in intervals. The first two
# give a surge its slope, and the level is a blend of the others.
PRESENT_INTERVALS = 0.2
RECENT_INTERVALS = 1.0
LEVEL_INTERVALS = (1.0, 4.0, 20.0)
# An average counts in the blend by this power of its inverse error, over so many intervals.
BLEND_EXPONENT = 4.0
BLEND_INTERVALS = 15.0
# The usual error is the one that this share of so many intervals exceed. A rarer one would be that
# of flash crowds, which no margin covers.
USUAL_ERROR_SHARE = 0.1
ERROR_MEMORY_INTERVALS = 500
# The margin is a multiple of the usual error. It is tuned so that this share of the intervals miss
# the target for want of nodes. Each miss adds `FACTOR_STEP` to its logarithm.
ALLOWED_MISS_SHARE = 0.006
FIRST_FACTOR = 2.2
MIN_FACTOR = 1.3
MAX_FACTOR = 100.0
FACTOR_STEP = 0.12
# At first the rate may rise by this share of itself. That caution halves in so many intervals.
FIRST_RISE_SHARE = 1.0
CAUTION_HALF_LIFE_INTERVALS = 30
# A rate that is this many usual errors too high is a surge. A smaller excess is over before a node
# could boot.
SURGE_FACTOR = 3.5
# A peak this many times the forecast is a surprise. So many surprises are excused, and this share
# of the intervals. If there are more, the rest of them set a floor, with this much to spare.
SURPRISE_FACTOR = 1.3
EXCUSED_SURPRISES = 2
EXCUSED_SURPRISE_SHARE = 0.01
FLOOR_FACTOR = 1.15


class _Made(NamedTuple):
    """This is a forecast as it stood at the end of an interval."""

    expected_rps: float
    peak_rps: float
    averages_rps: Sequence[float]


class LoadForecast:
    """The forecast is the level of the rate, plus a margin that is read from its own past errors.

    It assumes nothing about how the rate varies: steady traffic gets a thin margin, and traffic in
    bursts one that covers them. The margin then follows the misses that really happen, as in
    adaptive conformal inference (Gibbs and Candès, 2021). A rate that leaves the margin is a surge,
    and is carried on along its trend. Surges that come too often to be excused are waited for.
    """

    def __init__(self, interval_s: float) -> None:
        self.pattern = DailyPattern()
        self.present_rps = 0.0
        self._interval_s = interval_s
        self._seen_s = 0.0
        self._recent_rps = 0.0
        self._averages_rps = [0.0] * len(LEVEL_INTERVALS)
        self._square_errors = [0.0] * len(LEVEL_INTERVALS)
        self._blend = [1 / len(LEVEL_INTERVALS)] * len(LEVEL_INTERVALS)
        self._interval_peak_rps = 0.0
        self._history: deque[_Made] = deque(maxlen=100)
        # For each interval, this has its peak if that was a surprise, and otherwise 0.
        self._surprises_rps: deque[float] = deque(maxlen=ERROR_MEMORY_INTERVALS)
        self._floor_rps = 0.0
        self._errors: deque[float] = deque(maxlen=ERROR_MEMORY_INTERVALS)
        self._factor = FIRST_FACTOR
        self._usual_error = 0.0
        self._daily_rise_rps = 0.0

    @property
    def level_rps(self) -> float:
        """Return the rate without its noise."""
        return math.fsum(map(operator.mul, self._blend, self._averages_rps))

    @property
    def is_young(self) -> bool:
        """Return whether it has seen too little to know how the rate varies."""
        return self._seen_s < CAUTION_HALF_LIFE_INTERVALS * self._interval_s

    def observe(self, requests: float, span_s: float, unix_s: float) -> None:
        """Take the number of requests that came in the `span_s` up to `unix_s`."""
        self.pattern.observe(requests, span_s, unix_s)
        self._seen_s += span_s

        def moved(average_rps: float, intervals: float) -> float:
            # While an average is young, it is a plain mean.
            weight = -math.expm1(-span_s / (intervals * self._interval_s))
            weight = max(weight, span_s / self._seen_s)
            return average_rps + weight * (requests / span_s - average_rps)

        self.present_rps = moved(self.present_rps, PRESENT_INTERVALS)
        self._recent_rps = moved(self._recent_rps, RECENT_INTERVALS)
        self._averages_rps = list(map(moved, self._averages_rps, LEVEL_INTERVALS))
        self._interval_peak_rps = max(self._interval_peak_rps, self.present_rps)

    def end_interval(self, ahead_s: float, unix_s: float, lacked_nodes: bool) -> None:
        """Judge the forecast that was made `ahead_s` ago, and set the margin anew."""
        age = min(math.ceil(ahead_s / self._interval_s), self._history.maxlen or 1)
        if len(self._history) >= age:
            self._judge(self._history[-age], self._interval_peak_rps)
        change = FACTOR_STEP * (float(lacked_nodes) - ALLOWED_MISS_SHARE)
        self._factor = min(max(self._factor * math.exp(change), MIN_FACTOR), MAX_FACTOR)
        self._daily_rise_rps = self.pattern.rise_rps(unix_s, ahead_s + 2 * self._interval_s)
        self._interval_peak_rps = 0.0
        expected_rps = self.level_rps + self._daily_rise_rps
        self._history.append(_Made(expected_rps, self._foreseen_rps(ahead_s), self._averages_rps))

    def peak_rps(self, ahead_s: float) -> float:
        """Return the rate to be ready for during the next `ahead_s`."""
        return max(self._foreseen_rps(ahead_s), FLOOR_FACTOR * self._floor_rps)

    def _judge(self, made: _Made, peak_rps: float) -> None:
        self._errors.append((peak_rps - made.expected_rps) / self._scale(made.expected_rps))
        errors = sorted(self._errors, reverse=True)
        self._usual_error = max(errors[int(USUAL_ERROR_SHARE * len(errors))], 0.0)
        self._blend_by_errors(made.averages_rps)
        self._surprises_rps.append(peak_rps if peak_rps > SURPRISE_FACTOR * made.peak_rps else 0.0)
        surprises_rps = sorted(filter(None, self._surprises_rps), reverse=True)
        excused = EXCUSED_SURPRISES + int(EXCUSED_SURPRISE_SHARE * len(self._surprises_rps))
        self._floor_rps = surprises_rps[excused] if len(surprises_rps) > excused else 0.0

    def _foreseen_rps(self, ahead_s: float) -> float:
        expected_rps = self.level_rps + self._daily_rise_rps
        half_lives = self._seen_s / self._interval_s / CAUTION_HALF_LIFE_INTERVALS
        caution_rps = FIRST_RISE_SHARE * math.pow(0.5, half_lives) * expected_rps
        error_rps = self._usual_error * self._scale(expected_rps)
        peak_rps = expected_rps + max(self._factor * error_rps, caution_rps)
        if self.present_rps <= expected_rps + SURGE_FACTOR * error_rps:
            return peak_rps
        lag_s = (RECENT_INTERVALS - PRESENT_INTERVALS) * self._interval_s
        rise_rps = max(self.present_rps - self._recent_rps, 0.0) * ahead_s / lag_s
        return max(self.present_rps + rise_rps, peak_rps)

    def _blend_by_errors(self, old_averages_rps: Sequence[float]) -> None:
        """Favour the averages that have lately foretold the rate best."""
        for index, old_rps in enumerate(old_averages_rps):
            square = ((self._recent_rps - old_rps) / self._scale(self._recent_rps)) ** 2
            self._square_errors[index] += (square - self._square_errors[index]) / BLEND_INTERVALS
        least = min(self._square_errors) + 1e-9
        weights = [(least / (square + 1e-9)) ** BLEND_EXPONENT for square in self._square_errors]
        self._blend = [weight / sum(weights) for weight in weights]

    def _scale(self, rate_rps: float) -> float:
        """Return how an error grows with the rate, if visitors come independently of each other."""
        return math.sqrt(rate_rps + 1 / self._interval_s)
