"""The operator's weights are never forgotten, and are back after a stop."""

import sqlite3
from collections import Counter

from chaos.invariants import Invariant
from chaos.invariants.servers import MAX_UNRECORDED_READINGS
from chaos.invariants.state import query
from chaos.invariants.stops import StopJudge
from chaos.web import WEIGHTS, read_servers


class WeightInvariant(Invariant):
    """Checks HAProxy's weights against its configuration and the state file."""

    name = "weights"

    def __init__(self, rack):
        super().__init__(rack)
        self._stops = StopJudge(rack)
        self._changed = set()
        self._unrecorded = Counter()
        self._services = set()

    def on_status(self, reading):
        self._stops.on_status(reading)
        self._services = {service.name for service in reading.status.services}

    def on_tick(self, step_s):
        self._stops.on_tick()

    def on_servers(self, servers):
        changed = _changed(servers)
        self.counts["weights replaced"] += len(changed - self._changed)
        self._changed = changed
        if not self.rack.controller.is_running:
            return
        try:
            rows = query(self.rack.state_file, "SELECT service, node, original FROM weights")
        except sqlite3.OperationalError:
            return
        recorded = {(service, node) for service, node, weight in rows if weight == WEIGHTS[node]}
        self._unrecorded = Counter({key: self._unrecorded[key] + 1 for key in changed - recorded})
        for server, readings in self._unrecorded.items():
            self.require(
                readings < MAX_UNRECORDED_READINGS,
                f"{server} has the weight {servers[server].weight}, and its own is not on record",
            )

    def on_exit(self, host):
        if host is self.rack.controller and self._stops.was_clean:
            # A controller that starts without a service cannot reach that service's balancer.
            left = [key for key in _changed(read_servers() or {}) if key[0] in self._services]
            self.require(not left, f"the controller has stopped, and left its weights on {left}")
            self.counts["clean stops that gave all back"] += 1


def _changed(servers):
    """Return the servers that lack the operator's weight."""
    return {
        (service, node)
        for (service, node), server in servers.items()
        if server.weight != WEIGHTS.get(node, server.weight)
    }
