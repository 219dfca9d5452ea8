"""No loop hangs, or returns a wrong row."""

import re

from chaos.invariants import Invariant
from chaos.plan import LENT, PROGRAMS
from chaos.program import arguments, digest, rows

# This counts only time in which a program has all it needs, including its and its workers' start.
HANG_S = 45.0
# docs/loops.md and docs/clusters.md describe these errors.
EXPECTED_ERRORS = re.compile("no answer from|the pool has no workers")


class LoopInvariant(Invariant):
    """Checks that each program keeps making steps, and that every step's rows are right."""

    name = "loops"

    def __init__(self, rack):
        super().__init__(rack)
        self.steps = dict.fromkeys(PROGRAMS, 0)
        self._stalled_s = dict.fromkeys(PROGRAMS, 0.0)

    def on_tick(self, step_s):
        for name in PROGRAMS:
            if self._can_work(name):
                self._stalled_s[name] += step_s
            self.require(self._stalled_s[name] < HANG_S, f"{name} made no step in {HANG_S:g} s")

    def on_exit(self, host):
        if host.name in PROGRAMS:
            self._stalled_s[host.name] = 0.0

    def on_output(self, program, record):
        if "error" in record:
            self.require(
                EXPECTED_ERRORS.match(record["error"]), f"{program} got: {record['error']}"
            )
            self.counts["errors for want of a controller or workers"] += 1
        elif "step" in record:
            count, *others = arguments(record["step"])
            is_right = record["digest"] == digest(rows(0, count, *others))
            self.require(is_right, f"{program} got a wrong row in step {record['step']}")
            self.record_time("between two steps", self._stalled_s[program])
            self._stalled_s[program] = 0.0
            self.steps[program] += 1
            self.counts["calls checked"] += 1

    def _can_work(self, name):
        rack = self.rack
        if name == "local":
            return not rack.outages(name)
        # With two workers left, each program is due one.
        workers = [node for node in LENT if not rack.is_hindered(node)]
        # A program's only workers may be those that a budget holds back.
        is_held_back = rack.has_fault("controller", "cut-budget")
        return len(workers) >= 2 and not (is_held_back or rack.is_hindered(name, "controller"))
