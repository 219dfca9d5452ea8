"""Defines the energy fields that the statistics of loops and pools share."""

from dataclasses import dataclass

from joulepace.wire.node_info import Basis


@dataclass(frozen=True)
class NodeEnergy:
    """A `NodeEnergy` is one node's part of the energy of a loop or a pool.

    Attributes:
        name: The name of the node. A local pool's one node is "localhost".
        energy_j: The node's energy in joules, or None if it is unknown. Time without readings is
            left out. The figure never falls from one look at the statistics to the next.
        basis: "measured" if the figure comes from a sensor or a meter, "modelled" if it comes from
            the board's power model, or None if the node has neither.
    """

    name: str
    energy_j: float | None
    basis: Basis | None


@dataclass(frozen=True, kw_only=True)
class EnergyUsage:
    """An `EnergyUsage` is the energy that a pool's nodes used during some time.

    It covers all that the sensors or models of those nodes show, whatever else runs there. Sensors
    are slower than calls, so a loop is charged for its share in time of each reading.

    Attributes:
        energy_j: The sum over `nodes` in joules, or None unless it is known for every one of them.
        basis: "measured" if that holds for every node, "modelled" if any node's energy is modelled,
            or None if `energy_j` is None.
        nodes: The energy of each node that has had workers, in the order of their names.
        problems: Messages that say why energy is unknown, incomplete or rough, why a node's
            frequencies are not steered, or that the deadline is out of reach.
    """

    energy_j: float | None = None
    basis: Basis | None = None
    nodes: tuple[NodeEnergy, ...] = ()
    problems: tuple[str, ...] = ()
