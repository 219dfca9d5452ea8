"""Computes how slow the rest of an interval may be, if it is to meet the target.

The `model` policy plans with this budget, and the Q-learners' guard watches it.
"""

import math

from joulepace.controller.governor.traffic import FAILURE_LATENCY_FACTOR, LatencyTarget, Traffic

# The share of requests above a time is taken to fall as this power of that time.
TAIL_INDEX = 6.0
# Slow requests come in bursts, so the variance of their count is this many times its mean.
DISPERSION_INDEX = 2.0
# A safe plan has this margin. With no slow request to spare, it expects this many, and that grows
# by the factor for each that it has.
SAFE_Z_SCORE = 2.0
NONE_SPARE_COUNT = 0.002
FACTOR_PER_SPARE = 15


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
    spare = _spare_slow_requests(target, so_far, requests)
    if spare < 0:
        return 0.0
    slow_share = _mean_count_within(spare, z_score) / remaining
    return float(target_ms * (slow_share / (1 - target.percent / 100)) ** (1 / TAIL_INDEX))


def safe_slow_share(target: LatencyTarget, so_far: Traffic, least: float, most: float) -> float:
    """Return the share of the remaining requests that can safely exceed a percentile target.

    There will be between `least` and `most` of them. An interval that is lost so far gives 0.
    """
    # It is tightest just before there are enough requests for one more slow one to be allowed.
    per_slow_request = 100 / (100 - target.percent)
    tightest = least + (-1 - so_far.requests - least) % per_slow_request
    return min(_safe_share(target, so_far, count) for count in (min(tightest, most), most))


def _safe_share(target: LatencyTarget, so_far: Traffic, remaining: float) -> float:
    remaining = max(remaining, 1.0)
    requests = so_far.requests + remaining
    spare = _spare_slow_requests(target, so_far, requests)
    if spare < 0 or so_far.failed > target.failure_budget * requests:
        return 0.0
    # With few to spare, the normal approximation is far too hopeful.
    few = NONE_SPARE_COUNT * FACTOR_PER_SPARE ** min(spare, 10)
    return min(_mean_count_within(spare, SAFE_Z_SCORE), few) / remaining


def _spare_slow_requests(target: LatencyTarget, so_far: Traffic, requests: float) -> int:
    """Return how many more may exceed a percentile target, in an interval of so many requests."""
    slow = sum(count for ms, count in so_far.answered_ms.items() if ms > target.target_ms)
    return math.floor((1 - target.percent / 100) * requests) - slow - so_far.failed


def _mean_count_within(spare: int, z_score: float) -> float:
    """Solve m + z_score x sqrt(DISPERSION_INDEX x m) = spare for the mean count m."""
    half = z_score * math.sqrt(DISPERSION_INDEX) / 2
    # The half is a continuity correction: with none to spare, a mean well under one is still safe.
    return (math.sqrt(half * half + spare + 0.5) - half) ** 2
