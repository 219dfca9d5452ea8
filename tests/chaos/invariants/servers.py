"""No server stays drained, in maintenance or powered off by us."""

import sqlite3
from collections import Counter

from chaos.budget_file import USUAL_W
from chaos.invariants import Invariant
from chaos.invariants.state import query
from chaos.invariants.stops import StopJudge
from chaos.plan import GOVERNED, SERVICES, SHARED
from chaos.web import SPARE, read_servers

# This counts from a controller's first answer. It may have to wait for a board to shut down, and
# for the budget to make room for its boot.
RETURN_S = 15.0
# HAProxy and the state file are read at different moments, so one mismatch shows nothing.
MAX_UNRECORDED_READINGS = 10
# Among the servers that are out, this stands for the service of a node that is powered off.
POWER = "(power)"


class ServerInvariant(Invariant):
    """Checks that parked servers are recorded, and come back after a stop or a crash."""

    name = "servers"

    def __init__(self, rack):
        super().__init__(rack)
        self._stops = StopJudge(rack)
        self._out = set()
        # For each server that a controller left out, this is how long the next has had for it.
        self._left_out_s = {}
        self._unrecorded = Counter()
        # These hold from when such a thing begins until a running controller is past it.
        self._is_cut = self._is_deaf = self._is_mute = False
        self._members = set()
        self._log = rack.controller.log.open(errors="replace")

    def on_status(self, reading):
        self._stops.on_status(reading)
        self._is_cut = any(budget.max_w < USUAL_W for budget in reading.status.budgets)
        self._members = {
            (service, node.name) for node in reading.status.nodes for service in node.services
        }

    def on_tick(self, step_s):
        rack = self.rack
        self._stops.on_tick()
        self._is_cut |= rack.has_fault("controller", "cut-budget")
        self._is_deaf = rack.has_fault("controller", "fail-wake") or (
            self._is_deaf and rack.controller.is_meant_to_end
        )
        # A full disk also keeps the controller from writing its log.
        self._is_mute = rack.has_fault("controller", "fill-disk") or (
            self._is_mute and rack.controller.is_meant_to_end
        )
        if not self._stops.has_answered or rack.is_hindered("controller", "haproxy"):
            return
        for server in self._left_out_s:
            service, node = server
            if node in SHARED and self._may_stay_off():
                self._left_out_s[server] = 0.0
            elif service == POWER or server in self._members:
                self._left_out_s[server] += step_s
            self.require(
                self._left_out_s[server] <= RETURN_S,
                f"{server} is still out {RETURN_S:g} s after the controller's next start",
            )

    def on_servers(self, servers):
        for service, nodes in SERVICES.items():
            spare = servers[service, f"{SPARE}-{service}"]
            self.require(spare.is_out, "the operator's server was put in service")
            self.require(
                not all(servers[service, node].is_out for node in nodes),
                f"every server of {service} is out",
            )
        out = self._find_out(servers)
        self.counts["servers parked"] += len(out - self._out)
        self._out = out
        for server in self._left_out_s.keys() - out:
            seconds = self._left_out_s.pop(server)
            if seconds:
                self.record_time("to put back after a start", seconds)
        if self.rack.controller.is_running:
            self._unrecorded = Counter(
                {server: self._unrecorded[server] + 1 for server in self._off_record(out)}
            )
            for server, readings in self._unrecorded.items():
                self.require(
                    readings < MAX_UNRECORDED_READINGS,
                    f"{server} is out, and a crash would forget it",
                )

    def on_exit(self, host):
        if host is not self.rack.controller:
            return
        said = self._log.read()
        left = self._out
        if self._stops.was_clean:
            left = self._find_out(read_servers() or {})
            self._check_clean_stop(left, said)
        else:
            self.counts["servers left by a crash"] += len(left - self._left_out_s.keys())
        self._left_out_s = dict.fromkeys(left, 0.0)

    def _check_clean_stop(self, left, said):
        """Allow only what a budget, a lost wake-up or a dropped service explains."""
        unrecorded = self._off_record(left)
        self.require(not unrecorded, f"the controller has stopped, and forgot {unrecorded}")
        for service, node in left:
            self.require(
                (self._is_cut and (self._is_mute or f"{node} stays off" in said))
                or (self._is_deaf and service == POWER)
                or not self._has_all_services(node),
                f"the controller has stopped, and left {service, node} out",
            )
        self.counts[f"clean stops that left {'some on record' if left else 'none out'}"] += 1

    def _has_all_services(self, node):
        """Return whether none of a node's services has been dropped from the configuration."""
        servers = [(service, node) for service, nodes in SERVICES.items() if node in nodes]
        has = self.rack.configuration.has
        return all(server in self._members and has(*server) for server in servers)

    def _may_stay_off(self):
        """Return whether a wake-up is lost, or the budget has no room for it yet."""
        rack = self.rack
        # A node that is slow to give up its watts holds up a boot.
        running = set(GOVERNED) - rack.switches.off()
        return self._is_cut or self._is_deaf or rack.is_hindered(*running)

    def _find_out(self, servers):
        out = {key for key, server in servers.items() if server.is_out and key[1] in GOVERNED}
        return out | {(POWER, node) for node in self.rack.switches.off()}

    def _off_record(self, out):
        """Return those of the servers that the state file does not list, if it can be read."""
        try:
            rows = query(self.rack.state_file, "SELECT service, node FROM parked") if out else []
        except sqlite3.OperationalError:
            return set()
        return out - {*rows, *((POWER, node) for _, node in rows)}
