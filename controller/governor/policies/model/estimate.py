"""All that the policy believes about a service, kept up to date from its samples."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from joulepace.controller.governor.interval import NodeView
from joulepace.controller.governor.policies.base import Observation, PolicyConfig
from joulepace.controller.governor.policies.model.curves import SATURATED, Curves
from joulepace.controller.governor.policies.model.demand import Demand
from joulepace.controller.governor.traffic import MIN_ESTIMATED_REQUESTS, Traffic
from joulepace.learning.regression import Vector

# No plan loads the cores beyond this.
MOST_BUSY = 0.995
# Below this utilisation, requests in flight are taken to wait for something other than a core.
BUSY = 0.85
# The present queue is expected to grow by this many times its square root.
QUEUE_GROWTH = 1.25
# A queue that clears within this share of a sample says little about the next one.
PASSING_SHARE = 0.25
# Where power readings cannot tell frequencies apart, this tips the choice to the slower.
SLOWER_BIAS = 0.01
# One passing queue can spend all the slow requests that a percentile allows. So it plans for this
# much more load, for each factor of ten by which those are rare.
TAIL_HEADROOM = 0.015
# A percentile is taken from enough requests for this many to lie above it.
TAIL_REQUESTS = 2
# Samples are pooled only while their utilisation stays this close.
POOLED_BUSY = 0.15
# The deviation that rounding gives the summed time of requests known by HAProxy's averages.
ROUNDING_MS = 300


class Estimate:
    def __init__(self, task: PolicyConfig) -> None:
        self._objective = objective = task.objective
        self.curves = Curves()
        self.demand = Demand(task.signal == "connections", objective.target_ms / 1000)
        self.nodes: Sequence[NodeView] = ()
        self._top_khz = task.freqs_khz[-1]
        self._speed = np.array(task.freqs_khz) / self._top_khz
        self._slowness = -np.log(self._speed)
        self._is_mean = objective.statistic == "mean"
        self._tail_share = 1.0 if self._is_mean else 1 - objective.percent / 100
        self._mean_s = 0.0
        # The mean latency over the target's statistic.
        self._mean_share = 1.0 if self._is_mean else 0.5
        # Below 1 when the balancer loads the nodes unevenly.
        self._evenness = 1.0
        # Requests beyond two for each core, and the rate that would clear them in one sample.
        self._backlog_rps = 0.0
        self._is_busy = False
        self._in_flight = 0
        # Samples of one frequency and load, gathered until they hold enough requests.
        self._pool = Traffic()
        self._pool_busy = self._pool_slowness = 0.0

    @property
    def cores(self) -> float:
        """As many evenly loaded ones as would serve as well."""
        return self._evenness * sum(node.cores for node in self.nodes)

    @property
    def rate_rps(self) -> float:
        return self.demand.rate_for(self._mean_s)

    def observe(self, step: Observation) -> None:
        traffic = step.sample.traffic
        if traffic.answered:
            self._mean_s = max(traffic.answered_total_ms / traffic.answered, 0.0) / 1000
        self.demand.observe(step, self._mean_s)
        if {node.board for node in step.nodes} != {node.board for node in self.nodes}:
            self.curves.doubt()
        self.nodes = step.nodes
        # The fastest node shows what was asked for: the others may be throttled, or top out lower.
        ran_khz = max((node.freq_khz or 0 for node in step.nodes if node.leased), default=0)
        shares = [node.utilisation for node in step.nodes if node.utilisation is not None]
        # Read as idle, a gap would teach that idle cores answer slowly.
        is_gap = bool(self.curves.cost.updates) and len(shares) < len(step.nodes)
        if ran_khz:
            self.curves.learn_power(step.nodes, self._top_khz)
            if traffic.answered and not (is_gap or self._objective.over_budget(traffic)):
                self._learn(step, math.log(self._top_khz / ran_khz))
        # A server that mostly waits, as on a database, has many requests in flight and no backlog.
        self._is_busy = max(shares) > BUSY if shares else self._is_busy
        self._in_flight = step.sample.in_flight if self._is_busy else 0
        waiting = max(0.0, self._in_flight - 2 * self.cores)
        self._backlog_rps = waiting / step.span_s

    def planned_rps(self, limit_ms: float, caution: float) -> float:
        """The rate to be ready for, if the latency is to be at that limit."""
        rate_rps = self.demand.rate_for(limit_ms * self._mean_share / 1000)
        # Users who wait are in the think-time account already.
        backlog_rps = self._backlog_rps if self.demand.think_s is None else 0.0
        return rate_rps + backlog_rps + caution * self.demand.doubt_rps

    def meets(
        self, rps_per_core: float, limit_ms: float, caution: float, requests: float = math.inf
    ) -> NDArray[np.bool_]:
        """For each action, whether so many requests would stay within the limit, with `caution`
        deviations to spare.
        """
        rps_per_core *= 1 if self._is_mean else 1 - TAIL_HEADROOM * math.log10(self._tail_share)
        busy = self.curves.busy(self._slowness, rps_per_core, caution)
        mean, variance = self.curves.log_latency(self._slowness, busy)
        # For a percentile, the guard allows for luck.
        if self._is_mean:
            variance = variance + self.curves.latency.noise_scale * self._noise(requests, busy)
        within = mean + caution * np.sqrt(np.abs(variance)) <= math.log(limit_ms)
        result: NDArray[np.bool_] = within & (busy <= MOST_BUSY)
        return result

    def forecast(self, rps_per_core: float) -> tuple[Vector, Vector]:
        """For each action, the likeliest latency in ms, and the deviation of its logarithm.

        The latency is infinite where the cores could not keep up.
        """
        busy = self.curves.busy(self._slowness, rps_per_core, 0.0)
        mean, variance = self.curves.log_latency(self._slowness, busy)
        return np.where(busy <= MOST_BUSY, np.exp(mean), np.inf), np.sqrt(np.abs(variance))

    def clears_queue(self, limit_ms: float, span_s: float) -> NDArray[np.bool_]:
        """For each action, whether a request that joins the present queue would be in time.

        The curves give averages. With few requests, one unlucky queue decides an interval.
        """
        if not self._in_flight:
            return np.ones(len(self._slowness), np.bool_)
        ahead = self._in_flight + QUEUE_GROWTH * math.sqrt(self._in_flight)
        wait_s = ahead / self.cores * self.curves.saturated_cost_s(self._slowness)
        result: NDArray[np.bool_] = wait_s <= max(limit_ms / 1000, PASSING_SHARE * span_s)
        return result

    def power_w(self, rps_per_core: float) -> Vector:
        """Of the present nodes, for each action. Without readings, slower counts as cheaper."""
        busy = self.curves.busy(self._slowness, rps_per_core, 0.0)
        total_w: Vector = np.zeros_like(self._speed)
        for board, count in Counter(node.board for node in self.nodes).items():
            each_w = self.curves.power_w(board, self._speed, busy)
            total_w += count * (self._speed if each_w is None else each_w)
        total_w *= 1 + SLOWER_BIAS * self._speed
        return total_w

    def top_rps_per_core(self) -> float:
        return 1 / float(self.curves.busy(self._slowness, 1.0, 0.0)[-1])

    def memory(self) -> dict[str, Any]:
        return {"curves": self.curves.memory(), "mean_share": self._mean_share}

    def recall(self, memory: dict[str, Any]) -> None:
        self.curves.recall(memory["curves"])
        self._mean_share = float(memory["mean_share"])

    def _learn(self, step: Observation, slowness: float) -> None:
        traffic, busy = step.sample.traffic, 0.0
        loads = [(node.utilisation or 0.0, node.cores) for node in step.nodes]
        if busy_cores := sum(share * cores for share, cores in loads):
            # As the requests meet it: a node counts by the work that it does.
            busy = sum(share * share * cores for share, cores in loads) / busy_cores
            self.curves.learn_cost(slowness, busy, busy_cores * step.span_s, traffic.answered)
            evenness = busy_cores / busy / sum(cores for _, cores in loads)
            self._evenness += min(0.3, busy / 2) * (evenness - self._evenness)
        # A backlog left over from the sample before is no fault of this frequency.
        is_queue = busy > SATURATED or self._backlog_rps
        if is_queue or slowness != self._pool_slowness or abs(busy - self._pool_busy) > POOLED_BUSY:
            self._pool, self._pool_slowness = Traffic(), slowness
        if not is_queue:
            self._pool.add(traffic)
            self._pool_busy += (busy - self._pool_busy) * traffic.requests / self._pool.requests
            self._learn_from_pool()

    def _learn_from_pool(self) -> None:
        pool = self._pool
        if pool.requests < (
            MIN_ESTIMATED_REQUESTS if pool.estimated else TAIL_REQUESTS / self._tail_share
        ):
            return
        # Logs count in whole milliseconds, and a quick service reads as 0.
        latency_ms = max(self._objective.latency_ms(pool) or 0.0, 0.5)
        variance = self._noise(pool.requests, self._pool_busy)
        if pool.estimated:
            variance += (ROUNDING_MS / pool.estimated / latency_ms) ** 2
        self.curves.learn_latency(self._pool_slowness, self._pool_busy, latency_ms, variance)
        if not self._is_mean:
            mean_share = pool.answered_total_ms / pool.answered / latency_ms
            self._mean_share += 0.1 * (mean_share - self._mean_share)
        self._pool = Traffic()

    def _noise(self, requests: float, busy: Any) -> Any:
        """The variance of ln(statistic) over so many requests, before the learned scale."""
        spread = 0.1 if self._is_mean else 0.03 / self._tail_share
        # In a queue, neighbouring requests share their luck.
        return spread * (1 + 10 * np.minimum(busy, 1.0) ** 6) / max(requests, 1.0) + 0.01**2
