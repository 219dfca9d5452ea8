"""Energy totals never fall, and never grow faster than the board can draw power."""

import math
import re
import time

from chaos.invariants import Invariant
from chaos.plan import AGENTS

# Once nothing has disturbed a node for this long, its total lags by no more than this.
FRESH_S = 4.0


class EnergyInvariant(Invariant):
    """Checks the totals in `status`, in the metrics and in the programs' pools."""

    name = "energy"

    def __init__(self, rack):
        super().__init__(rack)
        self.totals_j = dict.fromkeys(AGENTS, 0.0)
        # This is the lowest (total - max_w * time) so far, so growth between readings is bounded.
        self._offsets_j = {
            name: -rack.hosts[name].board.max_w * time.monotonic() for name in AGENTS
        }
        self._disturbed_s = dict.fromkeys(AGENTS, 0.0)
        self._answered_s = 0.0
        self._pool_totals_j = {}
        self._scraped_j = {}

    def on_tick(self, step_s):
        rack = self.rack
        for name in AGENTS:
            if (
                rack.is_hindered(name, "controller")
                or rack.has_fault("controller", "fill-disk")
                or rack.has_fault(name, "mute-plug")
            ):
                self._disturbed_s[name] = time.monotonic()

    def on_status(self, reading):
        nodes = {node.name: node for node in reading.status.nodes}
        is_after_a_gap = reading.asked_s > self._answered_s + 1
        self._answered_s = reading.answered_s
        for name in AGENTS:
            if is_after_a_gap or not (name in nodes and nodes[name].power_w):
                self._disturbed_s[name] = max(self._disturbed_s[name], reading.answered_s)
        for name, before_j in self.totals_j.items():
            # A total that is not shown has not fallen.
            total_j = nodes[name].energy_j if name in nodes else None
            if total_j is None:
                continue
            self.require(total_j >= before_j - 1e-6, f"{name} fell from {before_j} to {total_j} J")
            max_w = self.rack.hosts[name].board.max_w
            max_j = self._offsets_j[name] + max_w * reading.answered_s
            self.require(total_j <= max_j, f"{name} has {total_j} J, and drew {max_j} at most")
            if reading.asked_s > self._disturbed_s[name] + FRESH_S:
                offset_j = total_j - max_w * (reading.asked_s - FRESH_S)
                self._offsets_j[name] = min(self._offsets_j[name], offset_j)
            self.totals_j[name] = total_j
            self.counts["totals of nodes checked"] += 1

    def on_metrics(self, text):
        """Allow no fall at all: Prometheus would take it for a reset, and count the total again."""
        for series, value in re.findall(r"^joulepace_energy_joules_total(\S+) (\S+)", text, re.M):
            before_j = self._scraped_j.get(series, 0.0)
            self._scraped_j[series] = float(value)
            self.require(float(value) >= before_j, f"{series} fell from {before_j} to {value} J")
            self.counts["scraped totals checked"] += 1

    def on_output(self, program, record):
        if "opened" in record:
            self._pool_totals_j[program] = {}
        for name, total_j in record.get("energies_j", {}).items():
            if total_j is None:
                continue
            before_j = self._pool_totals_j[program].get(name, -math.inf)
            self.require(
                total_j >= before_j - 1e-6,
                f"the pool of {program} fell from {before_j} to {total_j} J on {name}",
            )
            max_w = self.rack.hosts["local" if name == "localhost" else name].board.max_w
            max_j = max_w * (record["open_s"] + 1)
            self.require(
                total_j <= max_j,
                f"the pool of {program} has {total_j} J on {name}, which drew {max_j} at most",
            )
            self._pool_totals_j[program][name] = total_j
            self.counts["totals of pools checked"] += 1
