"""No process ends except by a fault, and none logs a traceback or reports a bug."""

import re

from chaos.invariants import Invariant

_CRASH = re.compile(r"Traceback \(most|This is a bug|report this bug|Fatal Python")


class SurvivalInvariant(Invariant):
    """Checks each host's log and each exit. Only a start on a full disk may be refused."""

    name = "survival"

    def __init__(self, rack):
        super().__init__(rack)
        self._logs = {name: host.log.open(errors="replace") for name, host in rack.hosts.items()}
        # These number the controller's last start that met a full disk, and its last that answered.
        self._full_start = self._answering_start = 0

    def on_tick(self, step_s):
        for name, log in self._logs.items():
            text = log.read()
            self.require(not _CRASH.search(text), f"{name} says:\n{text}")
        if self.rack.has_fault("controller", "fill-disk"):
            self._full_start = self.rack.controller.starts

    def on_status(self, reading):
        self._answering_start = reading.start

    def on_exit(self, host):
        status = host.process.returncode
        is_refusal = status == 1 and self._answering_start < self._full_start == host.starts
        if host is self.rack.controller and is_refusal:
            self.counts["starts refused on a full disk"] += 1
        else:
            log_tail = host.log.read_text(errors="replace")[-500:]
            self.require(
                host.is_meant_to_end, f"{host.name} ended with status {status}:\n{log_tail}"
            )
