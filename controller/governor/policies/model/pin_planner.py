"""Chooses one frequency for the nodes that cannot follow a rule, such as older agents."""

import numpy as np
from numpy.typing import NDArray

from joulepace.controller.governor.policies import latency_budget
from joulepace.controller.governor.policies.base import Decision, Observation, PolicyConfig
from joulepace.controller.governor.policies.model.estimate import Estimate
from joulepace.controller.governor.traffic import Traffic

UNKNOWN_REASON = "full speed, as nothing slower is known to be safe"
# These margins are in standard deviations. They apply to slowing down, to staying while later
# samples can still make up for bad luck, and to staying in an interval's last sample. The gap
# between the first two avoids needless switches.
Z_SCORE_SLOW_DOWN = 0.6
Z_SCORE_STAY = 0.0
Z_SCORE_LAST_SAMPLE = 2.5
# However much of its budget an interval has left, no plan exceeds the target by this factor.
MAX_TARGET_FACTOR = 1.3


class PinPlanner:
    """Picks the cheapest frequency that the estimate predicts to stay within the latency budget.

    The frequency holds for a whole sample, so this plans for the load and its likely surges.
    """

    def __init__(self, config: PolicyConfig, estimate: Estimate) -> None:
        self._config = config
        self._estimate = estimate

    def plan(self, last: Observation, so_far: Traffic, left_s: float, action: int) -> Decision:
        """Choose for the `left_s` that remain of an interval, with `action` in force."""
        estimate = self._estimate
        top = self._config.top
        if not (estimate.cores and estimate.latency_updates):
            return Decision(top, UNKNOWN_REASON)
        target = self._config.target
        remaining = estimate.rate_rps * left_s
        samples_left = max(1.0, left_s / last.span_s)
        z_score = Z_SCORE_STAY + (Z_SCORE_LAST_SAMPLE - Z_SCORE_STAY) / samples_left
        limit_ms = latency_budget.allowed_ms(target, so_far, remaining, z_score)
        if limit_ms <= 0:
            return Decision(top, "full speed, to make up for a slow start")
        limit_ms = min(limit_ms, MAX_TARGET_FACTOR * target.target_ms)
        slowest = max(
            self._slowest_within(limit_ms, z_score, remaining),
            slowest_safe(estimate.clears_queue(limit_ms, last.span_s)),
        )
        if slowest == top:
            return Decision(top, "full speed, as nothing slower would meet the target")
        if slowest < action:
            # A lower frequency must also be one that a whole interval could be run at.
            requests = estimate.rate_rps * last.interval_s
            whole_ms = latency_budget.allowed_ms(target, Traffic(), requests, Z_SCORE_SLOW_DOWN)
            sustainable = self._slowest_within(min(limit_ms, whole_ms), Z_SCORE_SLOW_DOWN, requests)
            slowest = min(action, max(slowest, sustainable))
        cheapest = estimate.cheapest_from(slowest, estimate.rate_rps / estimate.cores)
        return Decision(cheapest, "the cheapest that should meet the target")

    def _slowest_within(self, limit_ms: float, z_score: float, requests: float) -> int:
        """Return the slowest action at which so many requests should stay within the limit."""
        estimate = self._estimate
        rps_per_core = estimate.planned_rps(limit_ms, z_score) / estimate.cores
        return slowest_safe(estimate.meets(rps_per_core, limit_ms, z_score, requests))


def slowest_safe(safe: NDArray[np.bool_]) -> int:
    """Return the slowest action from which on all are safe, or the top one if that is not safe.

    It scans down from the top, so that a fit that bends back cannot mislead it.
    """
    action = len(safe) - 1
    while action and safe[action] and safe[action - 1]:
        action -= 1
    return action
