"""This module computes how slow the rest of an interval may be, if it is to meet the target.

The `model` policy plans with this budget, and the Q-learners' guard watches it.
"""

import math

from joulepace.controller.governor.traffic import FAILURE_LATENCY_FACTOR, LatencyTarget, Traffic

# The share of requests above a time is taken to fall as this power of that time.
TAIL_INDEX = 6.0
# Slow requests come in bursts, so the variance of their count is this many times its mean.
DISPERSION_INDEX = 2.0


def allowed_ms(target: LatencyTarget, so_far: Traffic, remaining: float, z_score: float) -> float:
    """Return the statistic that the `remaining` requests may have, or 0 if the interval is lost.

    For a percentile, the count of slow requests gets a margin of `z_score` standard deviations.
    """
    target_ms = target.target_ms
    remaining = max(remaining, 1.0)
    requests = so_far.requests + remaining
    if so_far.failed > target.failure_budget * requests:
        return 0.0
    if target.statistic == "mean":
        failed_ms = so_far.failed * FAILURE_LATENCY_FACTOR * target_ms
        return max(0.0, (target_ms * requests - so_far.answered_total_ms - failed_ms) / remaining)
    tail_share = 1 - target.percent / 100
    slow = so_far.failed + sum(count for ms, count in so_far.answered_ms.items() if ms > target_ms)
    # The half is a continuity correction: with none to spare, a mean well under one is still safe.
    spare = math.floor(tail_share * requests) - slow + 0.5
    if spare < 0:
        return 0.0
    # This solves m + z_score x sqrt(DISPERSION_INDEX x m) = spare for the mean count m.
    half = z_score * math.sqrt(DISPERSION_INDEX) / 2
    mean_count = (math.sqrt(half * half + spare) - half) ** 2
    return float(target_ms * (mean_count / remaining / tail_share) ** (1 / TAIL_INDEX))
