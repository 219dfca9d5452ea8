"""Defines the reward, by which the Q-learners learn and every policy is scored."""

from joulepace.controller.governor.policies.parameters import LearningSettings


def reward(latency_ms: float, target_ms: float, learning: LearningSettings) -> float:
    """Return the reward of the ISIT-TQL paper's Eq. 7: negative for a miss, else 1 / slack."""
    slack_ms = target_ms - latency_ms
    if slack_ms < 0:
        return learning.beta0 * slack_ms / target_ms
    # Without a floor the reward has a pole, and pays most for the action nearest to failing.
    slack_ms = max(slack_ms, learning.slack_floor * target_ms)
    unit_ms = {"ms": 1.0, "s": 1000.0, "fraction": target_ms}[learning.slack_unit]
    return learning.beta1 * unit_ms / slack_ms
