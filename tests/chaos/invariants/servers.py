"""No server stays drained, in maintenance or powered off by us."""

import sqlite3
from collections import Counter

from chaos.invariants import Invariant
from chaos.invariants.state import query
from chaos.plan import GOVERNED, SERVICES
from chaos.web import SPARE, servers_out

# From a controller's first answer. It may have to wait for a board to shut down.
RETURN_S = 10.0
# HAProxy and the state file are read at different moments, so one mismatch shows nothing.
UNRECORDED_LOOKS = 10


class Servers(Invariant):
    name = "servers"

    def __init__(self, rack):
        super().__init__(rack)
        self.out = set()
        # What a controller has left behind, and for how long the next could have put it back.
        self._left = {}
        self._unrecorded = Counter()
        self._answering_start = 0
        # Whether something may have kept the controller from HAProxy since it was told to stop.
        self._was_hindered = False

    def on_status(self, seen):
        self._answering_start = seen.start

    def on_tick(self, step_s):
        rack, controller = self.rack, self.rack.controller
        is_hindered = bool(rack.cuts("haproxy")) or rack.suffers(
            "controller", "partition", "freeze", "kill"
        )
        is_hindered |= rack.suffers("haproxy", "reload")
        self._was_hindered = is_hindered or (self._was_hindered and controller.is_doomed)
        if self._answering_start == controller.starts and not rack.cuts("controller", "haproxy"):
            for node in self._left:
                self._left[node] += step_s
                self.require(
                    self._left[node] <= RETURN_S,
                    f"{node} is still out {RETURN_S:g} s after the controller's next start",
                )

    def on_servers(self, seen):
        for service, nodes in SERVICES.items():
            self.require(f"{SPARE}-{service}" in seen, "the operator's server was put in service")
            self.require(set(nodes) - seen, f"every server of {service} is out")
        out = (seen & set(GOVERNED)) | self.rack.powered_off()
        self.counts["servers parked"] += len(out - self.out)
        self.out = out
        for node in self._left.keys() - out:
            if seconds := self._left.pop(node):
                self.took("to put back after a start", seconds)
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
            self.counts["servers left by a crash"] += len(self.out - self._left.keys())
            self._left = dict.fromkeys(self.out, 0.0)

    def _check_record(self, out):
        try:
            recorded = {node for (node,) in query(self.rack.state_file, "SELECT node FROM parked")}
        except sqlite3.OperationalError:
            return
        self._unrecorded = Counter({node: self._unrecorded[node] + 1 for node in out - recorded})
        for node, looks in self._unrecorded.items():
            self.require(looks < UNRECORDED_LOOKS, f"{node} is out, and a crash would forget it")
