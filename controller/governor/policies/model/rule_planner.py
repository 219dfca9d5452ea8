"""Learns the cheapest `SpeedRule` that meets a service's target.

A request is taken to be slowed by two factors: one for the frequency, and one for the queue that it
meets. A rule holds their product constant by speeding up as the queue grows, so latency hardly
depends on the load, and a burst needs no answer from the controller. That leaves one number to
learn, the *slowdown* that the target allows. The idea of a frequency for each length of queue is
that of Rubik (Kasture, Bartolini, Beckmann and Sanchez, 2015).

The two factors need not be exact. Their error shows in the latencies, from which the slowdown is
set at each sample. Neither power nor measured clocks enter into that.

A node's make is a third factor. The slowdown is counted from the fastest make at its top, so a
slower make has less of it left, and runs nearer to its own top.
"""

import math
from collections import deque
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from joulepace.controller.governor.interval import NodeView
from joulepace.controller.governor.policies import latency_budget
from joulepace.controller.governor.policies.base import Observation, PolicyConfig, Unqueued
from joulepace.controller.governor.policies.model.latency_scale import LatencyScale
from joulepace.controller.governor.policies.model.outliers import Outliers
from joulepace.controller.governor.policies.model.run_queues import NodeQueue, RunQueues
from joulepace.controller.governor.traffic import Traffic
from joulepace.wire.speed_rule import SpeedRule

# A request's time is taken to grow as this power of 1 / frequency, since some of it is waiting.
CLOCK_EXPONENT = 0.75
# A node looks at its queue this many times within the target, but within these bounds.
LOOKS_IN_TARGET = 15
MIN_PERIOD_S = 0.02
MAX_PERIOD_S = 0.05
# The rule starts to speed up at this many tasks for each core.
KNEE = {"mean": 1.0, "tail": 0.9}
# Each task beyond that, for each core, lengthens the target's statistic by this share.
QUEUE_WEIGHT = {"mean": 0.8, "tail": 0.6}
# The rule's count follows a rise and a fall within these shares of the target.
RISE_TARGETS = {"mean": 0.5, "tail": 0.2}
FALL_TARGETS = {"mean": 0.5, "tail": 0.5}
# The slowdown grows by at most this factor in one sample.
MAX_GROWTH = 1.3
# The mean latency is planned for this many standard deviations above its estimate.
Z_SCORE = 1.0
# The rest of an interval is planned for a rate between the lowest of this many samples, and this
# share of the present one.
RATE_SAMPLES = 10
RATE_SHARE = 0.5
# However much budget is left, no plan goes beyond these shares of a mean target, or of the slow
# requests that a percentile allows. A burst may bring most of an interval's requests at its end.
MAX_MEAN_SHARE = 0.97
MAX_SLOW_SHARE = 0.5
# A plan may always add this share to the slow requests that no frequency can prevent.
OUTLIER_RISK = 0.05
# A mean of one request is planned so that this share of them miss it.
SINGLE_MISS_SHARE = 0.002
# The mean of many is planned this share below its limit.
MEAN_MARGIN = 0.03
# The idle frequency is raised only if a plan with this many times the usual risk needs that.
IDLE_RISK_FACTOR = 60.0
# With a fixed number of workers, the rule climbs between these shares of them being busy.
WORKER_SHARES = (0.6, 0.95)
WORKER_SMOOTHING = 0.25


class RulePlanner:
    """Chooses the slowdown for the rest of an interval, and turns it into a rule for each node."""

    def __init__(self, config: PolicyConfig) -> None:
        self._target = target = config.target
        self._top_khz = config.freqs_khz[-1]
        self._lowest_khz = min(config.lowest_khz or self._top_khz, config.freqs_khz[0])
        self._scale = LatencyScale()
        self._outliers = Outliers(target)
        self._queues = RunQueues()
        kind = "mean" if target.statistic == "mean" else "tail"
        target_s = target.target_ms / 1000
        self._period_s = min(max(target_s / LOOKS_IN_TARGET, MIN_PERIOD_S), MAX_PERIOD_S)
        self._knee = KNEE[kind]
        self._queue_weight = QUEUE_WEIGHT[kind]
        self._rise_share = self._smoothing(RISE_TARGETS[kind] * target_s)
        self._fall_share = self._smoothing(FALL_TARGETS[kind] * target_s)
        # A slowdown of 1 is a floor at the top. A request that finds a node idle still waits for
        # its next look, so the range from here to 1 raises the idle frequency to the top as well.
        self.min_slowdown = max(1 - self._period_s / target_s / 2, 0.5)
        # These describe the rules in force.
        self.slowdown = self.min_slowdown
        self._min_floor_khz = config.freqs_khz[0]
        # This is the slowdown that the source's latencies reflect, which may lag.
        self._seen_slowdown = self.min_slowdown
        self._rates_rps = deque([0.0], maxlen=RATE_SAMPLES)
        # At this slowdown, the fastest serving make runs at its top.
        self.top_slowdown = 1.0

    @property
    def is_ready(self) -> bool:
        """Whether it has seen a request, and so can plan."""
        return self._scale.is_known

    def observe(self, observation: Observation) -> None:
        """Learn from a sample, which ran under the rules that were last adopted."""
        sample = observation.sample
        self._rates_rps.append(sample.arrivals / observation.span_s)
        self._queues.observe(observation)
        self.top_slowdown = min((node.slowness for node in observation.nodes), default=1.0)
        leased = [node for node in observation.nodes if node.leased and node.cores]
        if not (leased and sample.traffic.answered) or self._target.over_budget(sample.traffic):
            return
        slowdowns = [node.slowness * self._slowdown_on(node) for node in leased]
        slowdown = fmean(slowdowns, _shares_of_requests(leased))
        weight = observation.span_s / (observation.span_s + sample.lag_s / 2)
        self._seen_slowdown += weight * (slowdown - self._seen_slowdown)
        usual = self._outliers.set_aside(sample.traffic, self._seen_slowdown)
        self._scale.observe(usual, self._seen_slowdown)

    def plan(self, so_far: Traffic, left_s: float) -> float:
        """Return the slowdown for the `left_s` that remain of an interval with this traffic."""
        if not self.is_ready:
            return self.min_slowdown
        most = RATE_SHARE * self._rates_rps[-1] * left_s
        remaining = min(min(self._rates_rps) * left_s, most), most
        slowdown = self._allowed_mean_ms(so_far, remaining, 1.0) / self._scale.mean_ms(Z_SCORE)
        if slowdown < self.top_slowdown:
            # An idle node at full speed costs much and gains little, so that takes a higher risk.
            allowed_ms = self._allowed_mean_ms(so_far, remaining, IDLE_RISK_FACTOR)
            slowdown = min(allowed_ms / self._scale.mean_ms(), self.top_slowdown)
        reachable = MAX_GROWTH * max(self.slowdown, self._seen_slowdown, self.top_slowdown)
        return max(min(slowdown, reachable), self.min_slowdown)

    def adopt(self, slowdown: float, min_floor_khz: int) -> None:
        """Note that the nodes run under the rules for this slowdown from now on."""
        self.slowdown = slowdown
        self._min_floor_khz = min_floor_khz

    def floor_khz(self, slowdown: float, min_floor_khz: int) -> int:
        """Return the frequency that slows a request without a queue by this factor."""
        return min(max(round(self._khz_for(slowdown)), min_floor_khz), self._top_khz)

    def rules_for(
        self, nodes: Sequence[NodeView], slowdown: float, min_floor_khz: int
    ) -> dict[str, SpeedRule]:
        """Return the rule of each node by its name. Nodes that are alike share one."""
        by_traits: dict[object, SpeedRule] = {}
        rules = {}
        for node in nodes:
            queue = self._queues.by_node.get(node.name) or NodeQueue()
            # These are all that `rule_for` reads of a node.
            cores = queue.usable_cores(node)
            traits = node.slowness, node.top_khz, cores, queue.max_tasks, queue.background_tasks
            if traits not in by_traits:
                by_traits[traits] = self.rule_for(node, slowdown, min_floor_khz)
            rules[node.name] = by_traits[traits]
        return rules

    def rule_for(self, node: NodeView, slowdown: float, min_floor_khz: int) -> SpeedRule:
        """Return the rule that holds the slowdown on one node, in the node's own frequencies."""
        slowdown = max(slowdown / node.slowness, self.min_slowdown)
        queue = self._queues.by_node.get(node.name) or NodeQueue()
        cores = queue.usable_cores(node)
        floor_khz = self.floor_khz(slowdown, max(min_floor_khz, self._lowest_of(node)))
        # The queue takes up whatever part of the slowdown the frequency leaves.
        knee_tasks = self._tasks_for(slowdown / self._slowdown_at(floor_khz), cores)
        top_tasks = self._tasks_for(slowdown, cores)
        rise_share, fall_share = self._rise_share, self._fall_share
        if queue.max_tasks is not None and queue.max_tasks < top_tasks + 1:
            knee_tasks, top_tasks = (share * queue.max_tasks for share in WORKER_SHARES)
            rise_share = fall_share = WORKER_SMOOTHING
        urgency = min(max((1 - slowdown) / (1 - self.min_slowdown), 0.0), 1.0)
        top_khz = self._top_of(node)
        floor_khz = max(round(floor_khz * top_khz / self._top_khz), 1)
        lowest_khz = min(self._lowest_khz, floor_khz)
        idle_khz = round(lowest_khz + urgency * (floor_khz - lowest_khz))
        return SpeedRule(
            floor_khz=floor_khz,
            ceiling_khz=top_khz,
            # Other tasks may end at any time, and a request would then pass for one of them.
            idle_khz=floor_khz if queue.background_tasks else idle_khz,
            knee_tasks=knee_tasks,
            khz_per_task=(top_khz - floor_khz) / max(top_tasks - knee_tasks, 0.1),
            period_s=self._period_s,
            background_tasks=queue.background_tasks,
            rise_share=rise_share,
            fall_share=fall_share,
        )

    def unqueued(self) -> Unqueued | None:
        """Return how long requests would take with a slowdown of 1, once it has seen any."""
        if not self.is_ready:
            return None
        mean_ms = statistic_ms = self._scale.mean_ms()
        if self._target.statistic != "mean":
            statistic_ms *= self._scale.ratio_exceeded_by(1 - self._target.percent / 100)
        return Unqueued(mean_ms, statistic_ms, self._scale.variability())

    def export(self) -> dict[str, Any] | None:
        """Return what it has learned, in a form that JSON can hold."""
        return self._scale.export()

    def load(self, saved: dict[str, Any]) -> None:
        """Restore what `export` returned."""
        self._scale.load(saved)

    def _allowed_mean_ms(
        self, so_far: Traffic, remaining: tuple[float, float], risk: float
    ) -> float:
        """Return the mean latency at which the rest of an interval should meet the target.

        `remaining` has the least and the most requests that are expected in it. `risk` multiplies
        the share of them that is planned to be too slow.
        """
        target = self._target
        if target.statistic != "mean":
            share = latency_budget.safe_slow_share(target, so_far, *remaining)
            share = min(risk * share, MAX_SLOW_SHARE * (1 - target.percent / 100))
            share = max(share - self._outliers.share, OUTLIER_RISK * self._outliers.share)
            return target.target_ms / self._scale.ratio_exceeded_by(share) if share else 0.0
        excess = self._scale.ratio_exceeded_by(risk * SINGLE_MISS_SHARE) - 1
        limits_ms = [
            latency_budget.allowed_ms(target, so_far, requests, 0.0)
            / (1 + MEAN_MARGIN + excess / math.sqrt(max(requests, 1.0)))
            for requests in remaining
        ]
        return min(*limits_ms, MAX_MEAN_SHARE * target.target_ms)

    def _slowdown_on(self, node: NodeView) -> float:
        """Return the slowdown on a node against its own top, which a rule holds only in a range."""
        scale = self._top_khz / self._top_of(node)
        asked = self.slowdown / node.slowness
        if node.run_queue is None:
            return self._slowdown_at(node.freq_khz * scale) if node.freq_khz else asked
        queue = self._queues.by_node[node.name]
        queued = queue.tasks_met / queue.usable_cores(node) - self._knee
        by_queue = 1 + self._queue_weight * max(queued, 0.0)
        least = by_queue if queued > 0 else self.min_slowdown
        # Another service may have got a higher floor than this one has asked for.
        floor_khz = max(
            self._min_floor_khz, self._lowest_of(node), (node.shared_floor_khz or 0) * scale
        )
        return min(max(asked, least), by_queue * self._slowdown_at(floor_khz))

    def _lowest_of(self, node: NodeView) -> int:
        """Return a node's lowest frequency, as it would be if its top were the service's."""
        return node.lowest_khz * self._top_khz // self._top_of(node)

    def _top_of(self, node: NodeView) -> int:
        return min(node.top_khz or self._top_khz, self._top_khz)

    def _slowdown_at(self, freq_khz: float) -> float:
        return float((self._top_khz / min(freq_khz, self._top_khz)) ** CLOCK_EXPONENT)

    def _khz_for(self, slowdown: float) -> float:
        return float(self._top_khz * slowdown ** (-1 / CLOCK_EXPONENT))

    def _tasks_for(self, slowdown: float, cores: float) -> float:
        """Return the number of tasks at which the queue alone slows a request by this factor."""
        return min(cores * (self._knee + max(slowdown - 1, 0.0) / self._queue_weight), 1e6)

    def _smoothing(self, time_constant_s: float) -> float:
        return max(-math.expm1(-self._period_s / time_constant_s), 0.001)


def _shares_of_requests(nodes: Sequence[NodeView]) -> list[float] | None:
    """Return weights for how many requests each node serves, or None if the nodes are alike."""
    if all(node.slowness == nodes[0].slowness for node in nodes):
        return None
    busy_cores = [(node.utilisation or 0.0) * node.cores * node.cpu_share for node in nodes]
    return [
        max(cores, 1e-3) * node.speed**CLOCK_EXPONENT / node.slowness ** (1 / CLOCK_EXPONENT)
        for node, cores in zip(nodes, busy_cores, strict=True)
    ]
