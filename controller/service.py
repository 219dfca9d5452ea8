"""One governed service in the controller: ties its control cycle to its nodes and the store."""

import logging
from collections.abc import Sequence
from random import Random

from joulepace.controller.config import ServiceConfig
from joulepace.controller.fleet import Node
from joulepace.controller.governor.cycle import SAMPLES_PER_INTERVAL, ControlCycle, Interval
from joulepace.controller.governor.policies import POLICIES
from joulepace.controller.governor.policies.base import PolicyConfig
from joulepace.controller.governor.traffic import Sample
from joulepace.controller.parking_executor import ParkingExecutor
from joulepace.controller.problems import Problems
from joulepace.controller.snapshot import ServiceDetail, ServiceTotals
from joulepace.controller.store.database import Store, StoreError
from joulepace.controller.store.service_history import ServiceHistory
from joulepace.wire.agent_messages import Orders
from joulepace.wire.status import ServiceStatus

log = logging.getLogger(__name__)

_ADVICE = {
    "failing": "more requests fail than failure_budget allows, so it runs at full speed",
    "stuck": "requests stay open and none ends, so it runs at full speed",
    "too-few": "too few requests to learn from the stats socket; set `log` in [service.haproxy]",
}
# This many misses at full speed, with no success in between, mean that the target is out of reach.
HOPELESS_MISSES = 3


class Service:
    def __init__(
        self,
        config: ServiceConfig,
        nodes: Sequence[Node],
        store: Store,
        rng: Random,
        watch_only: bool,
    ) -> None:
        self.config = config
        self.nodes = nodes
        self._store = store
        self._rng = rng
        self._watch_only = watch_only
        self._problems = Problems(config.name)
        self.note = self._problems.note
        # None until the frequencies are known, which may take a node's greeting.
        self._cycle: ControlCycle | None = None
        self._history = ServiceHistory(config, store, watch_only)
        self._attendant = (
            ParkingExecutor(config, store) if config.haproxy and not watch_only else None
        )
        self._misses_at_top = 0
        self._tally = ServiceTotals()
        # What each node that has joined lets a policy choose from.
        self._actions_khz: dict[str, frozenset[int]] = {}
        self._survey(nodes)
        self._start_policy(self._frequencies_khz())

    @property
    def freq_khz(self) -> int | None:
        return self._cycle.freq_khz if self._cycle else None

    def work(self) -> None:
        """What may block. The poller's thread calls it before each sample."""
        if self._attendant:
            self._attendant.work()

    def close(self) -> None:
        if self._attendant:
            self._attendant.close()

    def reconfigure(self, config: ServiceConfig) -> None:
        if config == self.config:
            return
        try:
            self._history = ServiceHistory(config, self._store, self._watch_only)
        except StoreError as error:
            self.note("reload", f"not reloaded: {error}")
            return
        self.note("reload", None)
        self.config = config
        self._survey(self.nodes)
        self._start_policy(self._frequencies_khz())

    def give_up(self, why: str) -> None:
        """Leave the nodes to their own governor, until one joins or the settings change."""
        self._cycle = None
        self.note("the policy", why)

    def on_joined(self, node: Node) -> None:
        # Only this one: after a restart, a whole fleet joins at once.
        self._survey([node])
        freqs_khz = self._frequencies_khz()
        if not (self._cycle and self._cycle.policy.task.freqs_khz == freqs_khz):
            self._start_policy(freqs_khz)

    def on_sample(self, sample: Sample, now_s: float, unix_s: float) -> None:
        if self._cycle is None:
            return
        away = self._attendant.parker.phases if self._attendant else {}
        views = [view for node in self.nodes if (view := node.take_view(node.name not in away))]
        if interval := self._cycle.on_sample(sample, views, now_s):
            self._record(self._cycle, interval, unix_s)

    def on_time(self, now_s: float) -> None:
        was_steering = self.freq_khz is not None
        if self._cycle:
            self._cycle.on_time(now_s)
        if was_steering and self.freq_khz is None:
            log.warning("%s: no latency data; its nodes return to their governor", self.config.name)
        if self._attendant:
            trusted = self._cycle.policy if self._cycle and self._cycle.is_calm else None
            online = {node.name: node.report.power_w for node in self.nodes if node.report}
            self._attendant.on_sample(trusted, online, now_s)
            self.note("parking", self._attendant.problem)

    def orders_for(self, node: Node) -> Orders:
        # A report for each sample, so that the cycle sees what ran in between two decisions.
        sample_s = self.config.interval_s / SAMPLES_PER_INTERVAL
        # Two reports in a sample, so that one of them is sure to tell of its frequency.
        report_s = max(sample_s / 2, 0.02)
        freq_khz = self.freq_khz
        if freq_khz is None or not node.clusters:
            return Orders(None, report_s)
        if self._attendant and self._attendant.parker.is_parked(node.name):
            return Orders(tuple(each.freqs_khz[0] for each in node.clusters), report_s)
        freqs_khz = (freq_khz if each.actions_khz else each.freqs_khz[-1] for each in node.clusters)
        return Orders(tuple(freqs_khz), report_s)

    def status(self) -> ServiceStatus:
        config, cycle, last = self.config, self._cycle, self._history.last
        decision = cycle.decision if cycle else None
        if not any(node.route for node in self.nodes):
            mode, reason = "waiting", "none of its nodes is online"
        elif cycle is None:
            mode, reason = "waiting", "it has no frequencies to choose from, or no table"
        elif decision is None:
            mode, reason = "released", "no latency data, so its nodes run their own governor"
        elif self._watch_only:
            mhz = cycle.policy.task.freqs_khz[decision.action] / 1000
            mode, reason = "watching", f"would run {mhz:g} MHz: {decision.reason}"
        else:
            mode, reason = "governing", decision.reason
        return ServiceStatus(
            name=config.name,
            policy=config.policy,
            statistic=config.statistic,
            target_ms=config.target_ms,
            mode=mode,
            reason=reason,
            freq_khz=self.freq_khz if mode == "governing" else None,
            load=last.load if last else None,
            latency_ms=last.latency_ms if last else None,
            requests=last.requests if last else None,
            intervals=self._history.intervals,
            qsr=self._history.qsr,
            learned=tuple(cycle.policy.learned()) if cycle else (),
            parked=dict(self._attendant.parker.phases) if self._attendant else {},
            problems=self._problems.listed(),
        )

    def detail(self) -> ServiceDetail:
        load = self._history.last.load if self._history.last else None
        policy = self._cycle.policy if self._cycle else None
        return ServiceDetail(
            self.config.interval_s,
            self.config.signal,
            self._tally,
            heat_map=policy.heat_map(load) if policy else None,
            is_fast=bool(policy and policy.is_fast),
        )

    def _wanted_khz(self) -> list[int]:
        return sorted({round(mhz * 1000) for mhz in self.config.freqs_mhz or ()})

    def _survey(self, nodes: Sequence[Node]) -> None:
        wanted_khz = self._wanted_khz()
        for node in nodes:
            steered = [each for each in node.clusters if each.actions_khz]
            self._actions_khz[node.name] = frozenset(
                khz for each in steered for khz in each.actions_khz or ()
            )
            for each in steered:
                self.note(f"node {node.name}", _not_offered(node.name, wanted_khz, each.freqs_khz))

    def _frequencies_khz(self) -> list[int]:
        return self._wanted_khz() or sorted(set[int]().union(*set(self._actions_khz.values())))

    def _start_policy(self, freqs_khz: list[int]) -> None:
        config, cycle, self._cycle = self.config, self._cycle, None
        if not freqs_khz:
            return
        task = PolicyConfig(
            config.objective, freqs_khz, config.learning, config.signal, config.guard
        )
        policy = POLICIES[config.policy](task, self._rng)
        try:
            self._history.restore(policy)
        except StoreError as error:
            self.give_up(f"not governed, as its Q-table cannot be read: {error}")
            return
        self.note("the policy", None)
        self._cycle = cycle or ControlCycle(policy, config.interval_s, self._watch_only)
        self._cycle.replace_policy(policy)

    def _record(self, cycle: ControlCycle, interval: Interval, unix_s: float) -> None:
        self._tally = self._tally.after(interval)
        self.note("the traffic", _ADVICE.get(interval.verdict))
        self._watch_for_a_hopeless_target(interval, cycle.policy.task.freqs_khz[-1])
        bases = {node.hello.basis for node in self.nodes if node.route and node.hello}
        basis = "modelled" if "modelled" in bases else "measured"
        try:
            self._history.record(interval, cycle.policy, unix_s, basis)
            self.note("the store", None)
        except StoreError as error:
            # A full disk is no reason to stop governing. Edited rows go in with the next success.
            self.note("the store", f"intervals are not being saved: {error}")

    def _watch_for_a_hopeless_target(self, interval: Interval, top_khz: int) -> None:
        if interval.latency_ms is None or interval.latency_ms <= interval.target_ms:
            self._misses_at_top = 0
        elif interval.verdict == "valid" and interval.asked_khz == top_khz:
            self._misses_at_top += 1
        hopeless = "even full speed misses the target; raise target_ms, or add nodes"
        self.note("the target", hopeless if self._misses_at_top >= HOPELESS_MISSES else None)


def _not_offered(node: str, wanted_khz: Sequence[int], offered_khz: Sequence[int]) -> str | None:
    def listed(freqs_khz: Sequence[int]) -> str:
        return ", ".join(f"{khz / 1000:g}" for khz in freqs_khz)

    if missing := [khz for khz in wanted_khz if khz not in offered_khz]:
        return (
            f"freqs_mhz: {node} lacks {listed(missing)} and runs the next higher, or its top; "
            f"it offers {listed(offered_khz)}"
        )
    return None
