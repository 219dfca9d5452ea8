"""No agent loses its power limit, whatever happens to it or to the controller."""

from joulepace.agent.stored_limit import FILE

from chaos.invariants import Invariant
from chaos.plan import GOVERNED, LENT


class LimitInvariant(Invariant):
    """Checks that a limit which has reached a node's disk stays there, and in its reports."""

    name = "limits"

    def __init__(self, rack):
        super().__init__(rack)
        # A reading may be older than a file, so a node is held to both only once both have shown.
        self._stored = set()
        self._reporting = set()

    def on_tick(self, step_s):
        for name in GOVERNED:
            if (self.rack.hosts[name].disk / FILE).exists():
                self._stored.add(name)
            else:
                self.require(name not in self._stored, f"{name} has lost its stored limit")

    def on_status(self, reading):
        for node in reading.status.nodes:
            if node.limit_w is not None:
                self.require(node.name not in LENT, f"{node.name} has a limit, and no budget")
                self._reporting |= self._stored & {node.name}
                self.counts["reports checked"] += 1
            # A node has frequencies in `status` from its first report on.
            elif node.freqs_khz:
                self.require(node.name not in self._reporting, f"{node.name} reports no limit")

    def on_exit(self, host):
        if host.name in self._stored:
            self.counts["ends of agents outlasted"] += 1
