"""Energy totals never fall, and never grow faster than the board can draw power."""

import math
import re
import time

from chaos.invariants import Invariant
from chaos.plan import AGENTS

# A total is up to date, within this time, once nothing has been in its way for as long.
FRESH_S = 4.0


class Energy(Invariant):
    name = "energy"

    def __init__(self, rack):
        super().__init__(rack)
        self.totals_j = dict.fromkeys(AGENTS, 0.0)
        # The least of (total - most watts * time) so far, so each span between two looks is bound.
        self._offsets_j = {
            name: -rack.hosts[name].board.most_w * time.monotonic() for name in AGENTS
        }
        self._troubled_s = dict.fromkeys(AGENTS, 0.0)
        self._answered_s = 0.0
        self._pools = {}
        self._scraped_j = {}

    def on_tick(self, step_s):
        rack = self.rack
        for name in AGENTS:
            if rack.cuts(name, "controller") or rack.suffers("controller", "fill-disk"):
                self._troubled_s[name] = time.monotonic()

    def on_status(self, seen):
        nodes = {node.name: node for node in seen.status.nodes}
        is_after_a_gap, self._answered_s = seen.asked_s > self._answered_s + 1, seen.answered_s
        for name in AGENTS:
            if is_after_a_gap or not (name in nodes and nodes[name].power_w):
                self._troubled_s[name] = max(self._troubled_s[name], seen.answered_s)
        for name, before_j in self.totals_j.items():
            # A total that is not shown has not fallen.
            if name not in nodes or (total_j := nodes[name].energy_j) is None:
                continue
            self.require(total_j >= before_j - 1e-6, f"{name} fell from {before_j} to {total_j} J")
            most_w = self.rack.hosts[name].board.most_w
            most_j = self._offsets_j[name] + most_w * seen.answered_s
            self.require(total_j <= most_j, f"{name} has {total_j} J, and drew {most_j} at most")
            if seen.asked_s > self._troubled_s[name] + FRESH_S:
                offset_j = total_j - most_w * (seen.asked_s - FRESH_S)
                self._offsets_j[name] = min(self._offsets_j[name], offset_j)
            self.totals_j[name] = total_j
            self.counts["totals of nodes checked"] += 1

    def on_metrics(self, text):
        """Prometheus takes the least fall for a reset, and would count the whole total again."""
        for series, value in re.findall(r"^joulepace_energy_joules_total(\S+) (\S+)", text, re.M):
            before_j, self._scraped_j[series] = self._scraped_j.get(series, 0.0), float(value)
            self.require(float(value) >= before_j, f"{series} fell from {before_j} to {value} J")
            self.counts["scraped totals checked"] += 1

    def on_news(self, program, news):
        if "opened" in news:
            self._pools[program] = {}
        for name, total_j in news.get("energies_j", {}).items():
            if total_j is None:
                continue
            before_j = self._pools[program].get(name, -math.inf)
            self.require(
                total_j >= before_j - 1e-6,
                f"the pool of {program} fell from {before_j} to {total_j} J on {name}",
            )
            most_w = self.rack.hosts["local" if name == "localhost" else name].board.most_w
            most_j = most_w * (news["open_s"] + 1)
            self.require(
                total_j <= most_j,
                f"the pool of {program} has {total_j} J on {name}, which drew {most_j} at most",
            )
            self._pools[program][name] = total_j
            self.counts["totals of pools checked"] += 1
