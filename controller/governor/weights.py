"""Sets a service's weights in its balancer, and gives the operator's own back. It does no I/O."""

from collections.abc import Mapping
from typing import NamedTuple

from joulepace.controller.governor.parking import ServerState

# The largest share gets this weight. HAProxy takes up to 256.
TOP_WEIGHT = 100
# No weight is changed until one of them is off by this share.
TOLERANCE = 0.15


class Override(NamedTuple):
    """This is a server whose weight we have changed."""

    original: int
    # A crash can fall between storing a weight and setting it, so either of these may be ours.
    ours: int
    previous: int


class WeightSetter:
    """The weight setter turns shares of traffic into weights, and remembers what it has replaced.

    If the operator sets a weight by hand, the others go back to what they were, and none is touched
    again until the operator's weights are those of the balancer's configuration.
    """

    def __init__(self, overrides: Mapping[str, Override] | None = None) -> None:
        """Start with the `overrides` that an earlier run left."""
        # These must be stored before any weight is set.
        self.overrides = dict(overrides or {})
        # The operator has set the weights of these nodes while ours were in force.
        self.set_by_hand: set[str] = set()

    def on_sample(
        self, shares: Mapping[str, float] | None, servers: Mapping[str, ServerState]
    ) -> dict[str, int]:
        """Return the weights to set, by node. Without shares, those are the operator's own."""
        self._notice_changes(servers)
        # A server that kept the operator's weight beside ours would get next to no requests.
        is_complete = shares is not None and all(
            node in shares
            or node in self.overrides
            or server.admin != "ready"
            or not server.healthy
            for node, server in servers.items()
        )
        if shares is None or self.set_by_hand or not is_complete:
            return self.undo(servers)
        largest = max(shares.values())
        wanted = {
            node: max(round(TOP_WEIGHT * share / largest), 1)
            for node, share in shares.items()
            if node in servers and servers[node].weight
        }
        errors = (abs(servers[node].weight - weight) / weight for node, weight in wanted.items())
        if max(errors, default=0.0) <= TOLERANCE:
            return {}
        changes = {
            node: weight for node, weight in wanted.items() if weight != servers[node].weight
        }
        # A weight that suits us already is noted too, so that a change by hand is seen.
        for node, weight in wanted.items():
            seen = servers[node].weight
            original = self.overrides[node].original if node in self.overrides else seen
            self.overrides[node] = Override(original, weight, seen)
        return changes

    def undo(self, servers: Mapping[str, ServerState]) -> dict[str, int]:
        """Return the operator's weights for the servers that still have ours."""
        self._notice_changes(servers)
        self.overrides = {
            node: kept
            for node, kept in self.overrides.items()
            if {kept.ours, kept.previous} != {kept.original}
        }
        return {node: kept.original for node, kept in self.overrides.items() if node in servers}

    def _notice_changes(self, servers: Mapping[str, ServerState]) -> None:
        """Drop the overrides that are no longer in force."""
        for node, override in list(self.overrides.items()):
            server = servers.get(node)
            if server is None:
                continue
            if server.weight == override.ours:
                self.overrides[node] = override._replace(previous=override.ours)
            elif server.weight == override.original:
                del self.overrides[node]
            elif server.weight != override.previous:
                del self.overrides[node]
                # A reload brings the configured weight, and 0 only takes the server out.
                if server.weight not in (0, server.configured_weight):
                    self.set_by_hand.add(node)
        self.set_by_hand = {
            node
            for node in self.set_by_hand
            if node in servers and servers[node].weight != servers[node].configured_weight
        }
