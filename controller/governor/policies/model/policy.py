"""Picks the cheapest frequency that its estimate says is safe, and thinks again at every sample."""

import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from joulepace.controller.governor.policies import latency_budget as guard
from joulepace.controller.governor.policies.base import Decision, Observation, Policy, PolicyConfig
from joulepace.controller.governor.policies.heat_map import Column, HeatMap
from joulepace.controller.governor.policies.model.estimate import Estimate
from joulepace.controller.governor.traffic import Traffic
from joulepace.wire.status import LearnedState

# Deviations kept in hand: to slow down, to stay while the guard can still make up for bad luck,
# and to stay in an interval's last sample. The gap between the first two spares switches.
CAUTION_DOWN = 0.6
CAUTION_STAY = 0.0
CAUTION_LAST = 2.5
# However much an interval has in hand, the latency is not let go beyond this many targets.
MOST_OVER = 1.3
# Another frequency must be cheaper by this share to be worth a switch.
WORTH_A_SWITCH = 0.001
# `learned` looks at this many loads.
LOAD_STEPS = 40
# The heat map has this many, and marks a latency whose deviation is above this share.
SHOWN_LOADS = 16
UNSURE = 0.2


class ModelPolicy(Policy):
    is_fast = True
    can_park = True

    def __init__(self, task: PolicyConfig) -> None:
        super().__init__(task)
        self._estimate = Estimate(task)
        self._action = task.top
        self._last: Observation | None = None

    def observe(self, step: Observation) -> None:
        self._last = step
        self._estimate.observe(step)

    def adjust(self, step: Observation, decision: Decision) -> Decision:
        self._action = decision.action
        return self._take(self._decide(step.so_far, step.left_s))

    def choose(self, load: float) -> Decision:
        return self._take(self.best_known(load))

    def best_known(self, load: float) -> Decision:
        return self._decide(Traffic(), self._last.interval_s if self._last else 0.0)

    def rest(self) -> Decision:
        self._action = 0
        return self.choose(0)

    def learned(self) -> list[LearnedState]:
        """The range of request rates that each frequency is trusted with."""
        estimate, target_ms = self._estimate, self.task.objective.target_ms
        if not self._knows_capacity():
            return []
        most_rps: dict[int, float] = {}
        for rps_per_core in np.linspace(0, estimate.top_rps_per_core(), LOAD_STEPS + 1)[1:]:
            if (safe := estimate.meets(rps_per_core, target_ms, CAUTION_DOWN))[-1]:
                most_rps[_slowest_safe(safe)] = float(rps_per_core) * estimate.cores
        evidence, freqs_khz = estimate.curves.latency.updates, self.task.freqs_khz
        return [
            LearnedState("requests", low, high, freqs_khz[action], evidence, "modelled")
            for (action, high), low in zip(
                most_rps.items(), [0.0, *most_rps.values()], strict=False
            )
        ]

    def heat_map(self, load: float | None) -> HeatMap:
        """The latency that it expects, up to the load that saturates full speed."""
        estimate, target_ms = self._estimate, self.task.objective.target_ms

        def column(low: float, high: float) -> Column:
            latencies_ms, deviations = estimate.forecast(middle := (low + high) / 2)
            safe = estimate.meets(middle, target_ms, CAUTION_DOWN)
            slowest = _slowest_safe(safe)
            low_rps, high_rps = low * estimate.cores, high * estimate.cores
            return Column(
                low_rps,
                high_rps,
                origin="modelled",
                values=[each if math.isfinite(each) else None for each in latencies_ms.tolist()],
                best=slowest + int(estimate.power_w(middle)[slowest:].argmin()),
                is_present=bool(low_rps <= estimate.rate_rps < high_rps),
                marked=np.flatnonzero((deviations > UNSURE) & np.isfinite(latencies_ms)).tolist(),
            )

        edges = []
        if self._knows_capacity():
            edges = np.linspace(0, estimate.top_rps_per_core(), SHOWN_LOADS + 1).tolist()
        columns = [column(*each) for each in itertools.pairwise(edges)]
        # One column in which nothing keeps up says it for all that follow.
        while len(columns) > 1 and columns[-2].values[-1] is None and not columns[-1].is_present:
            columns.pop()
        return HeatMap("latency_ms", "requests", self.task.freqs_khz, columns)

    def memory(self) -> dict[str, Any]:
        return self._estimate.memory()

    def recall(self, memory: dict[str, Any]) -> None:
        try:
            self._estimate.recall(memory)
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"the model lacks a part ({error})") from None

    def cluster_power_w(self, nodes: int, headroom: float) -> float | None:
        estimate, target_ms = self._estimate, self.task.objective.target_ms
        if not self._knows_capacity():
            return None
        share = nodes / len(estimate.nodes)
        cores = estimate.cores * share
        peak_rps = headroom * estimate.planned_rps(target_ms, CAUTION_LAST)
        if not estimate.meets(peak_rps / cores, target_ms, CAUTION_DOWN)[-1]:
            return None
        safe = estimate.meets(estimate.planned_rps(target_ms, 0) / cores, target_ms, CAUTION_DOWN)
        return share * float(
            estimate.power_w(estimate.rate_rps / cores)[_slowest_safe(safe) :].min()
        )

    def idle_power_w(self) -> float:
        return float(self._estimate.power_w(0.0)[0]) / max(len(self._estimate.nodes), 1)

    def _knows_capacity(self) -> bool:
        curves = self._estimate.curves
        return bool(self._estimate.cores and curves.cost.updates and curves.latency.updates)

    def _take(self, decision: Decision) -> Decision:
        self._action = decision.action
        return decision

    def _decide(self, so_far: Traffic, left_s: float) -> Decision:
        estimate, last, top = self._estimate, self._last, self.task.top
        if not (last and estimate.cores and estimate.curves.latency.updates):
            if self._action == 0 and last and not (last.sample.arrivals or last.sample.in_flight):
                return Decision(0, "the slowest, as there is no traffic")
            return Decision(top, "full speed, as nothing slower is known to be safe")
        objective = self.task.objective
        coming = estimate.rate_rps * left_s
        caution = CAUTION_STAY + (CAUTION_LAST - CAUTION_STAY) / max(1.0, left_s / last.span_s)
        limit_ms = guard.allowed_ms(objective, so_far, coming, caution)
        if limit_ms <= 0:
            return Decision(top, "full speed, to make up for a slow start")
        limit_ms = min(limit_ms, MOST_OVER * objective.target_ms)
        slowest = max(
            self._slowest(limit_ms, caution, coming),
            _slowest_safe(estimate.clears_queue(limit_ms, last.span_s)),
        )
        if slowest == top:
            return Decision(top, "full speed, as nothing slower would meet the target")
        if slowest < self._action:
            # A lower frequency must also be one that a whole interval could be run at.
            whole = estimate.rate_rps * last.interval_s
            limit_ms = min(limit_ms, guard.allowed_ms(objective, Traffic(), whole, CAUTION_DOWN))
            slowest = min(self._action, max(slowest, self._slowest(limit_ms, CAUTION_DOWN, whole)))
        power_w = estimate.power_w(estimate.rate_rps / estimate.cores)
        power_w[self._action] *= 1 - WORTH_A_SWITCH
        return Decision(
            slowest + int(power_w[slowest:].argmin()), "the cheapest that should meet the target"
        )

    def _slowest(self, limit_ms: float, caution: float, requests: float = math.inf) -> int:
        estimate = self._estimate
        rps_per_core = estimate.planned_rps(limit_ms, caution) / estimate.cores
        return _slowest_safe(estimate.meets(rps_per_core, limit_ms, caution, requests))


def _slowest_safe(safe: NDArray[np.bool_]) -> int:
    """Scanning down from the top, so that a fit that bends back cannot mislead. At most the top."""
    action = len(safe) - 1
    while action and safe[action] and safe[action - 1]:
        action -= 1
    return action
