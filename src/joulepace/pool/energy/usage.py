"""Energy, as `stats` gives it."""

from dataclasses import dataclass

from joulepace.wire.node_info import Basis


@dataclass(frozen=True)
class NodeEnergy:
    name: str
    # None: unknown.
    energy_j: float | None
    basis: Basis | None


@dataclass(frozen=True, kw_only=True)
class EnergyUsage:
    # Of the whole nodes that have workers. None unless it is known for all of them.
    energy_j: float | None = None
    # "modelled" if that is so for any node.
    basis: Basis | None = None
    nodes: tuple[NodeEnergy, ...] = ()
    # Why energy is unknown or incomplete, and why a node is not steered.
    problems: tuple[str, ...] = ()
