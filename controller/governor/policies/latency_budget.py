"""The guard: how slow the rest of an interval may be, if the whole is to meet the target."""

import math

from joulepace.controller.governor.traffic import FAILED_TARGETS, LatencyTarget, Traffic

# The share of requests above a time is taken to fall as this power of that time.
TAIL_INDEX = 6.0
# Slow requests come in clumps, so their count varies this many times more than a Poisson count.
CLUMPING = 2.0


def allowed_ms(objective: LatencyTarget, so_far: Traffic, coming: float, caution: float) -> float:
    """The statistic that the `coming` requests may have. At 0, nothing can save the interval.

    For a percentile, `caution` deviations of the count of slow requests are kept in hand.
    """
    target_ms, coming = objective.target_ms, max(coming, 1.0)
    requests = so_far.requests + coming
    if so_far.failed > objective.failure_budget * requests:
        return 0.0
    if objective.statistic == "mean":
        failed_ms = so_far.failed * FAILED_TARGETS * target_ms
        return max(0.0, (target_ms * requests - so_far.answered_total_ms - failed_ms) / coming)
    share = 1 - objective.percent / 100
    slow = so_far.failed + sum(n for ms, n in so_far.answered_ms.items() if ms > target_ms)
    # The half stands for rounding: with none to spare, a mean well under one is still safe.
    spare = math.floor(share * requests) - slow + 0.5
    if spare < 0:
        return 0.0
    # The mean count m for which m + caution x sqrt(CLUMPING x m) = spare.
    half = caution * math.sqrt(CLUMPING) / 2
    expected = (math.sqrt(half * half + spare) - half) ** 2
    return float(target_ms * (expected / coming / share) ** (1 / TAIL_INDEX))
