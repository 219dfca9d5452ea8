"""Says how seldom a large fleet's nodes report and are renewed, so that one core serves them."""

import math

from joulepace.wire.timeouts import Timeouts

# A fleet is paced once its heartbeats would come faster than this.
MAX_REPORTS_PER_S = 2500
# A paced node's orders are repeated after so many paces, or this share of the silence if that is
# sooner. By default both exceed the time between two samples, so that a rule which changes at each
# is all the renewal that the node gets.
RENEWAL_PACES = 1.25
RENEWAL_SILENCE_SHARE = 0.42


def pace_s(nodes: int, timeouts: Timeouts) -> float | None:
    """Return the time between two reports in a fleet of so many nodes, or None for a heartbeat."""
    # It grows in whole heartbeats, so that not every node that joins changes everyone's orders.
    heartbeats = math.ceil(nodes / timeouts.heartbeat_s / MAX_REPORTS_PER_S)
    period_s = min(heartbeats * timeouts.heartbeat_s, timeouts.longest_pace_s)
    return period_s if period_s > timeouts.heartbeat_s else None


def renewal_s(pace_s: float, timeouts: Timeouts) -> float:
    """Return how old a paced node's orders may get before they are repeated."""
    return min(RENEWAL_PACES * pace_s, RENEWAL_SILENCE_SHARE * timeouts.silence_s)
