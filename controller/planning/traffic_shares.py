"""Shares a service's traffic among nodes of several makes."""

from collections import Counter
from collections.abc import Mapping

from joulepace.controller.planning.demand import ServiceDemand
from joulepace.controller.planning.makes import Makes

# A make's share stays within these multiples of its share of the capacity. More would drive it to
# frequencies at which it is no longer cheap, and with less, its cost could not be followed.
MIN_TILT = 0.5
MAX_TILT = 1.5


def traffic_shares(
    demand: ServiceDemand, make_by_node: Mapping[str, str], makes: Makes, pressure: float
) -> dict[str, float] | None:
    """Return each node's share of the requests, or None if the nodes are all of one make.

    The shares follow what each node can carry. As far as the `pressure` at the peak leaves room,
    they are then tilted towards the makes on which a request takes the least energy.
    """
    counts = Counter(make_by_node.values())
    if len(counts) < 2:
        return None
    capacities_rps = {
        make: count * demand.capacity_rps(make, len(make_by_node)) for make, count in counts.items()
    }
    if pressure >= 1:
        # If the target is out of reach anyway, no node must fall behind while another has room.
        capacities_rps = {make: count / demand.work_share(make) for make, count in counts.items()}
    total_rps = sum(capacities_rps.values())
    shares = {make: MIN_TILT * rps / total_rps for make, rps in capacities_rps.items()}
    most_tilt = max(1 / max(pressure, 1 / MAX_TILT), 1.0)
    left = 1 - MIN_TILT
    for make in sorted(counts, key=lambda make: makes[make].rise_w * demand.work_share(make)):
        more = min((most_tilt - MIN_TILT) * capacities_rps[make] / total_rps, left)
        shares[make] += more
        left -= more
    return {node: shares[make] / counts[make] for node, make in make_by_node.items()}
