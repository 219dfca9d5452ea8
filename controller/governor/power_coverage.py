"""Tracks how much of a service's power an interval's readings account for."""

from collections.abc import Sequence
from statistics import fmean

from joulepace.controller.governor.interval import NodeView


class PowerCoverage:
    """This counts the nodes and the time that the open interval's mean power leaves out."""

    def __init__(self) -> None:
        # This is the time in which some online node gave no reading, or none was online.
        self.gap_s = 0.0
        self._shares: list[float] = []

    @property
    def share(self) -> float:
        """Return the share of the nodes that were read or known to be off, outside the gaps."""
        return round(fmean(self._shares), 6) if self._shares else 0.0

    def add(self, nodes: Sequence[NodeView], known_share: float, span_s: float) -> None:
        """Add a sample, in which `known_share` of the nodes were online or known to be off."""
        if nodes and all(node.power_w is not None for node in nodes):
            self._shares.append(known_share)
        else:
            self.gap_s += span_s
