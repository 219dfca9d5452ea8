"""Divides a number of watts among nodes, by what each would use them for."""

import math
from collections.abc import Mapping
from typing import NamedTuple

# Nodes whose floor is unknown or tiny still count for this many watts when the rest is shared.
MIN_WEIGHT_W = 0.1


class Claim(NamedTuple):
    """A claim is what one node could use, in rising order. Each figure includes those before it."""

    # It draws this much whatever it is told.
    fixed_w: float
    # It draws about this much at rest.
    floor_w: float
    # It needs this much for all but batch work, and this much for that too.
    service_w: float
    batch_w: float
    # Of what nobody has claimed, it is given up to this.
    most_w: float = math.inf
    # It can be held to a share.
    is_limited: bool = True

    @classmethod
    def fixed(cls, watts: float) -> "Claim":
        """Return the claim of a node that takes no orders."""
        return cls(watts, watts, watts, watts, watts, is_limited=False)


def divide(max_w: float, claims: Mapping[str, Claim]) -> dict[str, float]:
    """Return each node's share. They add up to at most `max_w`, unless the fixed claims do not.

    No node gets a watt for batch work until every node has all that its services need. Within one
    such step the shares are max-min fair, in proportion to the nodes' floors.
    """
    shares_w = {node: claim.fixed_w for node, claim in claims.items()}
    weights = {node: max(claim.floor_w, MIN_WEIGHT_W) for node, claim in claims.items()}
    steps = [
        {node: claim.floor_w for node, claim in claims.items()},
        {node: claim.service_w for node, claim in claims.items()},
        {node: claim.batch_w for node, claim in claims.items()},
        {node: claim.most_w for node, claim in claims.items()},
    ]
    left_w = max_w - sum(shares_w.values())
    for wanted_w in steps:
        more_w = {node: w - shares_w[node] for node, w in wanted_w.items() if w > shares_w[node]}
        weight_left = sum(weights[node] for node in more_w)
        for node in sorted(more_w, key=lambda node: more_w[node] / weights[node]):
            granted_w = min(more_w[node], max(left_w, 0.0) * min(weights[node] / weight_left, 1.0))
            shares_w[node] += granted_w
            left_w -= granted_w
            weight_left = max(weight_left - weights[node], 1e-12)
    return shares_w
