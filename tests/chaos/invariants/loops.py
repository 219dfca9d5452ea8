"""No loop hangs, or returns a wrong row."""

import re

from chaos.invariants import Invariant
from chaos.plan import LENT, PROGRAMS
from chaos.program import arguments, digest, rows

# Of time in which the program has all that it needs. Starting it and its workers counts too.
HANG_S = 45.0
# The errors that docs/loops.md and docs/clusters.md foresee.
FORESEEN = re.compile("no answer from|the pool has no workers")


class Loops(Invariant):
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

    def on_news(self, program, news):
        if "error" in news:
            self.require(FORESEEN.match(news["error"]), f"{program} got: {news['error']}")
            self.counts["errors for want of a controller or workers"] += 1
        elif "step" in news:
            count, *others = arguments(news["step"])
            is_right = news["digest"] == digest(rows(0, count, *others))
            self.require(is_right, f"{program} got a wrong row in step {news['step']}")
            self.took("between two steps", self._stalled_s[program])
            self._stalled_s[program] = 0.0
            self.steps[program] += 1
            self.counts["calls checked"] += 1

    def _can_work(self, name):
        rack = self.rack
        if name == "local":
            return not rack.cuts(name)
        # With two workers left, each program is due one.
        workers = [each for each in LENT if not rack.cuts(each)]
        return len(workers) >= 2 and not rack.cuts(name, "controller")
