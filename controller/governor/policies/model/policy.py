"""This module chooses the `model` policy's frequency from the predictions of its estimate."""

import itertools
import math
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from joulepace.controller.governor.policies import latency_budget
from joulepace.controller.governor.policies.base import Decision, Observation, Policy, PolicyConfig
from joulepace.controller.governor.policies.heat_map import HeatMap, HeatMapColumn
from joulepace.controller.governor.policies.model.estimate import Estimate
from joulepace.controller.governor.traffic import Traffic
from joulepace.wire.status import LearnedState

# These margins are in standard deviations. They apply to slowing down, to staying while later
# samples can still make up for bad luck, and to staying in an interval's last sample. The gap
# between the first two avoids needless switches.
Z_SCORE_SLOW_DOWN = 0.6
Z_SCORE_STAY = 0.0
Z_SCORE_LAST_SAMPLE = 2.5
# However much of its budget an interval has left, no plan exceeds the target by this factor.
MAX_TARGET_FACTOR = 1.3
# Another frequency must be cheaper by this share to be worth a switch.
MIN_SWITCH_SAVING = 0.001
# `learned` evaluates this many loads.
LEARNED_LOADS = 40
# The heat map has this many, and marks a latency whose relative standard deviation is above this.
HEAT_MAP_LOADS = 16
UNCERTAIN_STDDEV = 0.2


class ModelPolicy(Policy):
    """This policy picks the cheapest frequency that its model of the service predicts to be safe.

    It decides again at every sample, against what is left of the interval's latency budget. Since
    it can predict the power of any number of nodes, it can also park.
    """

    is_fast = True
    can_park = True

    def __init__(self, config: PolicyConfig, rng: Random | None = None) -> None:
        super().__init__(config, rng)
        self._estimate = Estimate(config)
        self._action = config.top
        self._last: Observation | None = None

    def observe(self, observation: Observation) -> None:
        self._last = observation
        self._estimate.observe(observation)

    def adjust(self, observation: Observation, decision: Decision) -> Decision:
        self._action = decision.action
        return self._adopt(self._decide(observation.so_far, observation.left_s))

    def choose(self, load: float) -> Decision:
        return self._adopt(self.best_known(load))

    def best_known(self, load: float) -> Decision:
        return self._decide(Traffic(), self._last.interval_s if self._last else 0.0)

    def choose_idle(self) -> Decision:
        self._action = 0
        return self.choose(0)

    def learned(self) -> list[LearnedState]:
        """Return the range of request rates for which each frequency is the slowest safe one."""
        estimate = self._estimate
        if not estimate.knows_capacity:
            return []
        highest_rps: dict[int, float] = {}
        for rps_per_core in np.linspace(0, estimate.top_rps_per_core(), LEARNED_LOADS + 1)[1:]:
            safe = self._safe_actions(rps_per_core)
            if safe[-1]:
                highest_rps[_slowest_safe(safe)] = float(rps_per_core) * estimate.cores
        states = []
        visits = estimate.latency_updates
        low_rps = 0.0
        for action, high_rps in highest_rps.items():
            freq_khz = self.config.freqs_khz[action]
            states.append(LearnedState("requests", low_rps, high_rps, freq_khz, visits, "modelled"))
            low_rps = high_rps
        return states

    def heat_map(self, load: float | None) -> HeatMap:
        """Return the predicted latencies, up to the load that saturates full speed."""
        edges = []
        if self._estimate.knows_capacity:
            edges = np.linspace(0, self._estimate.top_rps_per_core(), HEAT_MAP_LOADS + 1).tolist()
        columns = [self._column(low, high) for low, high in itertools.pairwise(edges)]
        # One column in which no frequency keeps up is enough to show for all that follow.
        while len(columns) > 1 and columns[-2].values[-1] is None and not columns[-1].is_present:
            columns.pop()
        return HeatMap("latency_ms", "requests", self.config.freqs_khz, columns)

    def export_model(self) -> dict[str, Any]:
        return self._estimate.export()

    def load_model(self, model: dict[str, Any]) -> None:
        try:
            self._estimate.load(model)
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"the model lacks a part ({error})") from None

    def cluster_power_w(self, nodes: int, headroom: float) -> float | None:
        estimate = self._estimate
        if not estimate.knows_capacity:
            return None
        target_ms = self.config.target.target_ms
        share = nodes / estimate.node_count
        cores = estimate.cores * share
        peak_rps = headroom * estimate.planned_rps(target_ms, Z_SCORE_LAST_SAMPLE)
        if not self._safe_actions(peak_rps / cores)[-1]:
            return None
        slowest = _slowest_safe(self._safe_actions(estimate.planned_rps(target_ms, 0) / cores))
        return share * float(estimate.power_w(estimate.rate_rps / cores)[slowest:].min())

    def idle_power_w(self) -> float:
        return float(self._estimate.power_w(0.0)[0]) / max(self._estimate.node_count, 1)

    def _adopt(self, decision: Decision) -> Decision:
        self._action = decision.action
        return decision

    def _decide(self, so_far: Traffic, left_s: float) -> Decision:
        """Choose for the `left_s` that remain of an interval, given its traffic so far."""
        estimate = self._estimate
        last = self._last
        top = self.config.top
        if not (last and estimate.cores and estimate.latency_updates):
            if self._action == 0 and last and not (last.sample.arrivals or last.sample.in_flight):
                return Decision(0, "the slowest, as there is no traffic")
            return Decision(top, "full speed, as nothing slower is known to be safe")
        target = self.config.target
        remaining = estimate.rate_rps * left_s
        samples_left = max(1.0, left_s / last.span_s)
        z_score = Z_SCORE_STAY + (Z_SCORE_LAST_SAMPLE - Z_SCORE_STAY) / samples_left
        limit_ms = latency_budget.allowed_ms(target, so_far, remaining, z_score)
        if limit_ms <= 0:
            return Decision(top, "full speed, to make up for a slow start")
        limit_ms = min(limit_ms, MAX_TARGET_FACTOR * target.target_ms)
        slowest = max(
            self._slowest_within(limit_ms, z_score, remaining),
            _slowest_safe(estimate.clears_queue(limit_ms, last.span_s)),
        )
        if slowest == top:
            return Decision(top, "full speed, as nothing slower would meet the target")
        if slowest < self._action:
            # A lower frequency must also be one that a whole interval could be run at.
            requests = estimate.rate_rps * last.interval_s
            whole_ms = latency_budget.allowed_ms(target, Traffic(), requests, Z_SCORE_SLOW_DOWN)
            sustainable = self._slowest_within(min(limit_ms, whole_ms), Z_SCORE_SLOW_DOWN, requests)
            slowest = min(self._action, max(slowest, sustainable))
        power_w = estimate.power_w(estimate.rate_rps / estimate.cores)
        power_w[self._action] *= 1 - MIN_SWITCH_SAVING
        cheapest = slowest + int(power_w[slowest:].argmin())
        return Decision(cheapest, "the cheapest that should meet the target")

    def _slowest_within(self, limit_ms: float, z_score: float, requests: float) -> int:
        """Return the slowest action at which so many requests should stay within the limit."""
        estimate = self._estimate
        rps_per_core = estimate.planned_rps(limit_ms, z_score) / estimate.cores
        return _slowest_safe(estimate.meets(rps_per_core, limit_ms, z_score, requests))

    def _safe_actions(self, rps_per_core: float) -> NDArray[np.bool_]:
        """Return for each action whether it would meet the target at a steady load."""
        return self._estimate.meets(rps_per_core, self.config.target.target_ms, Z_SCORE_SLOW_DOWN)

    def _column(self, low_rps_per_core: float, high_rps_per_core: float) -> HeatMapColumn:
        estimate = self._estimate
        middle = (low_rps_per_core + high_rps_per_core) / 2
        latencies_ms, stddevs = estimate.forecast(middle)
        slowest = _slowest_safe(self._safe_actions(middle))
        low_rps = low_rps_per_core * estimate.cores
        high_rps = high_rps_per_core * estimate.cores
        is_uncertain = (stddevs > UNCERTAIN_STDDEV) & np.isfinite(latencies_ms)
        return HeatMapColumn(
            low_rps,
            high_rps,
            origin="modelled",
            values=[ms if math.isfinite(ms) else None for ms in latencies_ms.tolist()],
            best=slowest + int(estimate.power_w(middle)[slowest:].argmin()),
            is_present=bool(low_rps <= estimate.rate_rps < high_rps),
            marked=np.flatnonzero(is_uncertain).tolist(),
        )


def _slowest_safe(safe: NDArray[np.bool_]) -> int:
    """Return the slowest action from which on all are safe, or the top one if that is not safe.

    It scans down from the top, so that a fit that bends back cannot mislead it.
    """
    action = len(safe) - 1
    while action and safe[action] and safe[action - 1]:
        action -= 1
    return action
