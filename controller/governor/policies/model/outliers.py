"""Sets aside the few requests that miss a percentile target at any frequency."""

import dataclasses
import math
from collections import Counter

from joulepace.controller.governor.traffic import LatencyTarget, Traffic

# An outlier would take this many times the target even at full speed.
OUTLIER_TARGETS = 1.25
# Slow requests that are more than this share of a sample are no outliers, but show an overload.
MAX_SAMPLE_SHARE = 0.25
# Their share is taken over about this many requests.
MEMORY_REQUESTS = 5000
# Once this many are known, others like them are expected, within so many standard deviations.
MIN_KNOWN = 5
EXPECTED_STDDEVS = 3.0


class Outliers:
    """Counts requests such as uploads, or calls that wait for another server.

    Running faster would not bring them within the target, so a plan that tried to would hold the
    nodes at full speed for nothing. A mean has no outliers, since it gains from every request.
    """

    def __init__(self, target: LatencyTarget) -> None:
        self._limit_ms = OUTLIER_TARGETS * target.target_ms
        self._allowed_share = 0.0 if target.statistic == "mean" else 1 - target.percent / 100
        self._outliers = 0.0
        self._requests = 1.0

    @property
    def share(self) -> float:
        """The share of recent requests that were outliers, up to what the target allows."""
        return min(self._outliers / self._requests, self._allowed_share)

    def set_aside(self, traffic: Traffic, slowdown: float) -> Traffic:
        """Count the outliers of a sample that was slowed by this factor, and return the rest."""
        if not self._allowed_share:
            return traffic
        usual_ms = _up_to(traffic, self._limit_ms)
        if not self._is_expected(traffic.answered_ms.total() - usual_ms.total(), traffic.answered):
            # These may be slow because of the frequency, and the planner must then hear of them.
            usual_ms = _up_to(traffic, self._limit_ms * max(slowdown, 1.0))
        outliers = traffic.answered_ms.total() - usual_ms.total()
        if outliers > MAX_SAMPLE_SHARE * traffic.answered:
            return traffic
        kept = math.exp(-traffic.answered / MEMORY_REQUESTS)
        self._outliers = kept * self._outliers + outliers
        self._requests = kept * self._requests + traffic.answered
        return dataclasses.replace(traffic, answered_ms=usual_ms)

    def _is_expected(self, slow_requests: int, requests: int) -> bool:
        """Return whether the known outliers explain so many slow requests, and the target holds."""
        if self._outliers < MIN_KNOWN or self.share >= self._allowed_share:
            return False
        expected = self.share * requests
        return slow_requests <= expected + EXPECTED_STDDEVS * math.sqrt(expected) + 1


def _up_to(traffic: Traffic, limit_ms: float) -> Counter[int]:
    return Counter({ms: count for ms, count in traffic.answered_ms.items() if ms <= limit_ms})
