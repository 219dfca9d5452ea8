"""Splits a node's CPU time and power among its users, so that the parts add up. It does no I/O."""

from collections.abc import Mapping
from typing import NamedTuple

# This stands for the workers of all loops. No service can have such a name.
LOOPS = "(loops)"
# Each service counts for at least this many cores, so that idle ones share a node evenly.
MIN_CORES = 0.01
# The power at rest is an estimate, which a light load does not exceed. Still no work is free.
MIN_ABOVE_REST = 0.02


class ServiceUse(NamedTuple):
    """This is what is known of one service's work on a node."""

    # Its cgroup has kept this many cores busy, if it has one.
    cgroup_cores: float | None
    # About this many of its requests were open there.
    open_requests: float


class Split(NamedTuple):
    """A split has each user's shares of a node. Those in one table add up to 1."""

    # These are shares of the busy time, without that of loops.
    cpu: Mapping[str, float]
    power: Mapping[str, float]


def split_node(
    services: Mapping[str, ServiceUse], busy_cores: float, batch_cores: float, above_rest: float
) -> Split:
    """Split a node that has at least one service.

    `busy_cores` leaves out the `batch_cores` of loops, and `above_rest` is the share of the node's
    power that it would not draw at rest. Loops are charged only their part of that, since the node
    is on for its services. Those share the rest by their CPU time. Where there is no cgroup, the
    time that the others leave is shared by the numbers of open requests.
    """
    measured = {
        name: use.cgroup_cores for name, use in services.items() if use.cgroup_cores is not None
    }
    left_cores = max(busy_cores - sum(measured.values()), 0.0)
    requests = {
        name: use.open_requests + 1e-9 for name, use in services.items() if name not in measured
    }
    estimated = {
        name: left_cores * count / sum(requests.values()) for name, count in requests.items()
    }
    cores = {name: max(count, MIN_CORES) for name, count in (measured | estimated).items()}
    cpu = {name: count / sum(cores.values()) for name, count in cores.items()}
    if not batch_cores:
        return Split(cpu, cpu)
    loops = min(max(above_rest, MIN_ABOVE_REST), 1.0) * batch_cores / (batch_cores + busy_cores)
    return Split(cpu, {name: (1 - loops) * share for name, share in cpu.items()} | {LOOPS: loops})
