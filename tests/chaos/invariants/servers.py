"""No server stays drained, in maintenance or powered off by us."""

import sqlite3
from collections import Counter

from chaos.invariants import Invariant
from chaos.invariants.state import query
from chaos.plan import GOVERNED, SERVICES
from chaos.web import SPARE, servers_out

# This counts from a controller's first answer. It may have to wait for a board to shut down.
RETURN_S = 10.0
# HAProxy and the state file are read at different moments, so one mismatch shows nothing.
MAX_UNRECORDED_READINGS = 10


class ServerInvariant(Invariant):
    """Checks that parked servers are recorded, and come back after a stop or a crash."""

    name = "servers"

    def __init__(self, rack):
        super().__init__(rack)
        self.out = set()
        # For each node that a controller left out, this is how long the next has had to return it.
        self._left_out_s = {}
        self._unrecorded = Counter()
        self._answering_start = 0
        # This is set if the controller may have been kept from HAProxy since it was told to stop.
        self._was_hindered = False

    def on_status(self, reading):
        self._answering_start = reading.start

    def on_tick(self, step_s):
        rack = self.rack
        controller = rack.controller
        is_hindered = (
            bool(rack.outages("haproxy"))
            or rack.has_fault("controller", "partition", "freeze", "kill")
            or rack.has_fault("haproxy", "reload")
        )
        self._was_hindered = is_hindered or (self._was_hindered and controller.is_meant_to_end)
        if self._answering_start == controller.starts and not rack.outages("controller", "haproxy"):
            for node in self._left_out_s:
                self._left_out_s[node] += step_s
                self.require(
                    self._left_out_s[node] <= RETURN_S,
                    f"{node} is still out {RETURN_S:g} s after the controller's next start",
                )

    def on_servers(self, reported_out):
        for service, nodes in SERVICES.items():
            self.require(
                f"{SPARE}-{service}" in reported_out, "the operator's server was put in service"
            )
            self.require(set(nodes) - reported_out, f"every server of {service} is out")
        out = (reported_out & set(GOVERNED)) | self.rack.powered_off()
        self.counts["servers parked"] += len(out - self.out)
        self.out = out
        for node in self._left_out_s.keys() - out:
            seconds = self._left_out_s.pop(node)
            if seconds:
                self.record_time("to put back after a start", seconds)
        if self.rack.controller.is_running and out:
            self._check_record(out)

    def on_exit(self, host):
        if host is not self.rack.controller:
            return
        has_run = self._answering_start == host.starts
        if host.process.returncode >= 0 and has_run and not self._was_hindered:
            left = ((servers_out() or set()) & set(GOVERNED)) | self.rack.powered_off()
            self.require(not left, f"the controller has stopped, and left {sorted(left)} out")
            self.counts["clean stops that left none out"] += 1
        else:
            self.counts["servers left by a crash"] += len(self.out - self._left_out_s.keys())
            self._left_out_s = dict.fromkeys(self.out, 0.0)

    def _check_record(self, out):
        """Check that the state file lists every server that is out."""
        try:
            recorded = {node for (node,) in query(self.rack.state_file, "SELECT node FROM parked")}
        except sqlite3.OperationalError:
            return
        self._unrecorded = Counter({node: self._unrecorded[node] + 1 for node in out - recorded})
        for node, readings in self._unrecorded.items():
            self.require(
                readings < MAX_UNRECORDED_READINGS, f"{node} is out, and a crash would forget it"
            )
