"""No process ends but by a fault, and none shows a traceback or owns up to a bug."""

import re

from chaos.invariants import Invariant

_CRASH = re.compile(r"Traceback \(most|This is a bug|report this bug|Fatal Python")


class Survival(Invariant):
    name = "survival"

    def __init__(self, rack):
        super().__init__(rack)
        self._logs = {name: host.log.open(errors="replace") for name, host in rack.hosts.items()}
        # The controller's last start that met a full disk, and its last that has answered.
        self._full_start = self._answering_start = 0

    def on_tick(self, step_s):
        for name, log in self._logs.items():
            text = log.read()
            self.require(not _CRASH.search(text), f"{name} says:\n{text}")
        if self.rack.suffers("controller", "fill-disk"):
            self._full_start = self.rack.controller.starts

    def on_status(self, seen):
        self._answering_start = seen.start

    def on_exit(self, host):
        status = host.process.returncode
        is_refusal = status == 1 and self._answering_start < self._full_start == host.starts
        if host is self.rack.controller and is_refusal:
            self.counts["starts refused on a full disk"] += 1
        else:
            last_words = host.log.read_text(errors="replace")[-500:]
            self.require(host.is_doomed, f"{host.name} ended with status {status}:\n{last_words}")
