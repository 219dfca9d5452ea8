"""Works out how busy a node's cores may be before its queue breaks a latency target."""

import math

from joulepace.controller.governor.policies.base import Unqueued
from joulepace.controller.governor.traffic import LatencyTarget

# No plan loads the cores beyond this, since a busy board also throttles.
MAX_UTILISATION = 0.88
# A node that is too slow for the target even without a queue still counts for this much.
MIN_UTILISATION = 0.02
# A request that waits is seldom also among the slowest, so it may wait this many times as long as
# one of those could.
TAIL_SLACK_FACTOR = 1.5
BISECTIONS = 8


def max_utilisation(
    target: LatencyTarget, unqueued: Unqueued, cost_s: float, cores: int, nodes: int
) -> float:
    """Return the highest utilisation at which one of so many nodes should meet the target.

    A request needs `cost_s` of a core. The node is a G/G/c queue, in the approximation of Allen and
    Cunneen. Its balancer is taken to go round robin, which evens out the arrivals; one that picks
    the least busy node does better.
    """
    slack_s = (target.target_ms - unqueued.mean_ms) / 1000
    if target.statistic != "mean":
        slack_s = min(
            slack_s, TAIL_SLACK_FACTOR * (target.target_ms - unqueued.statistic_ms) / 1000
        )

    def meets(utilisation: float) -> bool:
        waiting_share = _erlang_c(cores, utilisation)
        wait_s = cost_s * (1 / nodes + unqueued.variability) / (2 * cores * (1 - utilisation))
        if target.statistic == "mean":
            return waiting_share * wait_s <= slack_s
        late_share = waiting_share * math.exp(-slack_s / wait_s)
        return late_share <= 1 - target.percent / 100

    if slack_s <= 0:
        return MIN_UTILISATION
    low, high = MIN_UTILISATION, MAX_UTILISATION
    if meets(high):
        return high
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if meets(middle) else (low, middle)
    return low


def _erlang_c(cores: int, utilisation: float) -> float:
    """Return the share of requests that find every core busy."""
    offered = cores * utilisation
    blocked = 1.0
    for count in range(1, cores + 1):
        blocked = offered * blocked / (count + offered * blocked)
    return blocked / (1 - utilisation * (1 - blocked))
