"""Connects a service's control cycle to its nodes, its parking and the store."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from random import Random

from joulepace.controller.arbiter import NodeRequest
from joulepace.controller.config import POLICY_KEYS, ServiceConfig
from joulepace.controller.fleet import Node
from joulepace.controller.governor.cycle import SAMPLES_PER_INTERVAL, ControlCycle, Interval
from joulepace.controller.governor.policies import POLICIES
from joulepace.controller.governor.policies.base import PolicyConfig
from joulepace.controller.governor.safety_net import HandBack, SafetyNet
from joulepace.controller.governor.supervisor import DEFAULT_POLICY, Mode, Supervisor
from joulepace.controller.governor.traffic import Sample
from joulepace.controller.parking_executor import ParkingExecutor
from joulepace.controller.problems import Problems
from joulepace.controller.store.database import Store
from joulepace.controller.store.errors import StoreError
from joulepace.controller.store.service_history import ServiceHistory
from joulepace.controller.web.snapshot import ServiceDetail, ServiceTotals
from joulepace.wire.speed_rule import SpeedRule
from joulepace.wire.status import ServiceStatus

log = logging.getLogger(__name__)

MIN_REPORT_S = 0.02
# This many misses at full speed, with no success in between, mean that the target is out of reach.
UNREACHABLE_AFTER_MISSES = 3

_PROBLEM_BY_VERDICT = {
    "failing": "more requests fail than failure_budget allows, so it runs at full speed",
    "stuck": "requests stay open and none ends, so it runs at full speed",
    "too-few": "too few requests to learn from the stats socket; set `log` in [service.haproxy]",
}


class Service:
    """This is one `[[service]]` of the configuration, while the controller runs.

    The control cycle and its policy only decide, and do no I/O, so that the simulator can run them
    too. This class is what they need around them in a real controller. It feeds them the source's
    samples and the nodes' reports, stores what they learn, and turns their choice into a request
    to the arbiter.

    `work` runs on the service's poller thread. Everything else belongs to the main thread.
    """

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
        # This is None until the frequencies are known, which may take a node's `Hello`.
        self._cycle: ControlCycle | None = None
        self._history = self._open_history(config)
        safety_net = _safety_net(config, self._history)
        self._supervisor = Supervisor(
            config.interval_s, rng, safety_net, store.last_block(config.name)
        )
        self._supervisor.set_mode(self._mode_of(config), config.trial)
        self._parking: ParkingExecutor | None = None
        if config.source.can_park and not watch_only:
            self._parking = ParkingExecutor(config, store)
        self._misses_at_top = 0
        self._totals = ServiceTotals()
        # The frequencies that each node lets a policy choose from, once it has joined.
        self._actions_khz: dict[str, frozenset[int]] = {}
        self._read_frequencies(nodes)
        self._start_policy(self._choices_khz())

    @property
    def name(self) -> str:
        return self.config.name

    @property
    def freq_khz(self) -> int | None:
        """Return the frequency that the policy has chosen, or None while the nodes are released."""
        return self._cycle.freq_khz if self._cycle else None

    @property
    def rules(self) -> Mapping[str, SpeedRule]:
        """Return the rule of each node that should follow one in place of `freq_khz`."""
        return self._cycle.rules if self._cycle else {}

    @property
    def has_parking(self) -> bool:
        return self.config.parking is not None

    def work(self) -> None:
        """Do the I/O that may block. The poller's thread calls this before each sample."""
        if self._parking:
            self._parking.work()

    def close(self) -> None:
        """Put the parked nodes back in service."""
        if self._parking:
            self._parking.close()

    def reconfigure(self, config: ServiceConfig) -> None:
        """Take on reloaded settings. A change of mode alone leaves the policy as it is."""
        if config == self.config:
            return
        try:
            history = self._open_history(config)
            safety_net = _safety_net(config, history)
        except StoreError as error:
            self._problems.set("reload", f"not reloaded: {error}")
            return
        self._problems.clear("reload")
        is_new_policy = any(
            getattr(config, key) != getattr(self.config, key) for key in POLICY_KEYS
        )
        self.config = config
        self._history = history
        self._supervisor.set_mode(self._mode_of(config), config.trial)
        if is_new_policy:
            self._supervisor.replace_safety_net(safety_net)
        if is_new_policy or self._cycle is None:
            self._read_frequencies(self.nodes)
            self._start_policy(self._choices_khz())
        self._follow_supervisor()

    def give_up(self, why: str) -> None:
        """Leave the nodes to their own governor, until one joins or the settings change."""
        self._cycle = None
        self._problems.set("the policy", why)

    def set_source_problem(self, problem: str | None) -> None:
        """Show what is wrong with the latency source, or with None that nothing is."""
        self._problems.set("the source", problem)

    def on_joined(self, node: Node) -> None:
        """Learn a node's frequencies, and start a new policy if that changes the choices."""
        # The other nodes are not read again, since after a restart a whole fleet joins at once.
        self._read_frequencies([node])
        choices_khz = self._choices_khz()
        if not (self._cycle and self._cycle.policy.config.freqs_khz == choices_khz):
            self._start_policy(choices_khz)

    def on_sample(self, sample: Sample, now_s: float, unix_s: float) -> None:
        """Pass a sample to the control cycle, and store the interval if that has ended."""
        if self._cycle is None:
            return
        parked = self._parking_phases()
        views = [view for node in self.nodes if (view := node.take_view(node.name not in parked))]
        off = {node for node in self.config.nodes if parked.get(node) == "off"}
        known_share = len(off.union(view.name for view in views)) / len(self.config.nodes)
        if interval := self._cycle.on_sample(sample, views, now_s, known_share):
            self._record(self._cycle, interval, unix_s)
            self._supervise(interval, now_s)

    def on_time(self, now_s: float) -> None:
        """Release the nodes if the source has fallen silent, and let parking take its next step."""
        was_governing = self.freq_khz is not None
        if self._cycle:
            self._cycle.on_time(now_s)
        if was_governing and self.freq_khz is None:
            log.warning("%s: no latency data; its nodes return to their governor", self.name)
        if self._parking:
            trusted = self._cycle.policy if self._cycle and self._cycle.is_calm else None
            powers_w = {node.name: node.report.power_w for node in self.nodes if node.report}
            self._parking.on_sample(trusted, powers_w, now_s)
            self._problems.set("parking", self._parking.problem)
            self._problems.set("the balancer", self._parking.unexplained_problem)

    def request_for(self, node: Node) -> NodeRequest:
        """Return what the service asks of one of its nodes."""
        # With two reports in each sample, one is sure to show the frequency that ran in it.
        report_s = max(self.config.interval_s / SAMPLES_PER_INTERVAL / 2, MIN_REPORT_S)
        freq_khz = self.freq_khz
        if freq_khz is None or not node.clusters:
            return NodeRequest(None, report_s)
        if self._parking and self._parking.is_parked(node.name):
            return NodeRequest(tuple(cluster.freqs_khz[0] for cluster in node.clusters), report_s)
        # A cluster that offers the policy no choice is held at its top frequency.
        freqs_khz = (
            freq_khz if cluster.actions_khz else cluster.freqs_khz[-1] for cluster in node.clusters
        )
        rule = self.rules.get(node.name)
        allowed_khz = tuple(self._configured_khz()) if rule else ()
        return NodeRequest(tuple(freqs_khz), report_s, rule, allowed_khz or None)

    def status(self) -> ServiceStatus:
        """Describe the service for `joulepace status`."""
        config, last = self.config, self._history.last
        mode, reason = self._mode_and_reason()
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
            learned=tuple(self._cycle.policy.learned()) if self._cycle else (),
            parked=dict(self._parking_phases()),
            problems=self._problems.listed(),
        )

    def detail(self) -> ServiceDetail:
        """Return what only the page and the metrics show of the service."""
        load = self._history.last.load if self._history.last else None
        policy = self._cycle.policy if self._cycle else None
        return ServiceDetail(
            self.config.interval_s,
            self.config.signal,
            self._totals,
            heat_map=policy.heat_map(load) if policy else None,
            is_fast=policy.is_fast if policy else False,
            has_rules=bool(self.rules),
        )

    def _mode_of(self, config: ServiceConfig) -> Mode:
        return "watch" if self._watch_only else config.mode

    def _open_history(self, config: ServiceConfig) -> ServiceHistory:
        is_watched = self._mode_of(config) == "watch"
        return ServiceHistory(config, self._store, "baseline" if is_watched else "policy")

    def _supervise(self, interval: Interval, now_s: float) -> None:
        """Let the supervisor decide who runs the next interval, and log a return of the policy."""
        hand_back = self._supervisor.hand_back
        # A board that throttles at full speed may run cooler, and so faster, under its governor.
        is_throttled = any(node.report and node.is_slow(node.report) for node in self.nodes)
        is_restricted = bool(self.config.freqs_mhz or self._parking_phases() or is_throttled)
        self._supervisor.on_interval(interval, now_s, is_restricted)
        if hand_back and not self._supervisor.hand_back:
            is_over = now_s >= hand_back.until_s
            why = "the wait is over" if is_over else "the boards' own governor does no better"
            log.info("%s: the policy takes over again, as %s", self.name, why)
        self._follow_supervisor()

    def _follow_supervisor(self) -> None:
        if self._cycle:
            self._cycle.set_watching(self._supervisor.is_watching)
        hand_back = self._supervisor.hand_back
        problem = f"handed back: {_describe(hand_back)}" if hand_back else None
        self._problems.set("the safety net", problem)

    def _mode_and_reason(self) -> tuple[str, str]:
        if not any(node.route for node in self.nodes):
            return "waiting", "none of its nodes is online"
        if self._cycle is None:
            return "waiting", "it has no frequencies to choose from, or no table"
        decision = self._cycle.decision
        if decision is None:
            return "released", "no latency data, so its nodes run their own governor"
        arm, block = self._supervisor.assignment
        if arm == "baseline" and block:
            return "watching", f"the boards' own governor runs block {block} of the trial"
        if hand_back := self._supervisor.hand_back:
            return "handed-back", _describe(hand_back)
        if arm == "baseline":
            mhz = self._cycle.policy.config.freqs_khz[decision.action] / 1000
            return "watching", f"would run {mhz:g} MHz: {decision.reason}"
        if block:
            return "governing", f"{decision.reason} (block {block} of the trial)"
        return "governing", decision.reason

    def _parking_phases(self) -> Mapping[str, str]:
        return self._parking.phases if self._parking else {}

    def _configured_khz(self) -> list[int]:
        return sorted({round(mhz * 1000) for mhz in self.config.freqs_mhz or ()})

    def _choices_khz(self) -> list[int]:
        """Return the configured frequencies, or else all that any of the nodes offers."""
        # Most nodes are alike, so the duplicates are dropped before the union.
        distinct = set(self._actions_khz.values())
        return self._configured_khz() or sorted(set[int]().union(*distinct))

    def _lowest_khz(self) -> int | None:
        """Return the lowest frequency that any steered cluster has."""
        clusters = (cluster for node in self.nodes for cluster in node.clusters)
        return min((each.freqs_khz[0] for each in clusters if each.actions_khz), default=None)

    def _read_frequencies(self, nodes: Sequence[Node]) -> None:
        """Record what the nodes offer, and report the configured frequencies that they lack."""
        configured_khz = self._configured_khz()
        for node in nodes:
            steered = [cluster for cluster in node.clusters if cluster.actions_khz]
            self._actions_khz[node.name] = frozenset(
                khz for cluster in steered for khz in cluster.actions_khz or ()
            )
            for cluster in steered:
                problem = _missing_frequencies(node.name, configured_khz, cluster.freqs_khz)
                self._problems.set(f"node {node.name}", problem)

    def _start_policy(self, freqs_khz: list[int]) -> None:
        """Make a policy with what the store knows for it, and put it in the running cycle."""
        config = self.config
        cycle = self._cycle
        self._cycle = None
        if not freqs_khz:
            return
        policy_config = PolicyConfig(
            config.latency_target,
            freqs_khz,
            config.learning,
            config.signal,
            config.guard,
            lowest_khz=None if config.freqs_mhz else self._lowest_khz(),
        )
        policy = POLICIES[config.policy](policy_config, self._rng)
        try:
            self._history.restore(policy)
        except StoreError as error:
            self.give_up(f"not governed, as its Q-table cannot be read: {error}")
            return
        self._problems.clear("the policy")
        self._cycle = cycle or ControlCycle(policy, config.interval_s, self._supervisor.is_watching)
        self._cycle.replace_policy(policy)

    def _record(self, cycle: ControlCycle, interval: Interval, unix_s: float) -> None:
        self._totals = self._totals.including(interval)
        problem = _PROBLEM_BY_VERDICT.get(interval.verdict)
        if interval.verdict == "stuck" and self._supervisor.is_watching:
            problem = "requests stay open and none ends"
        self._problems.set("the traffic", problem)
        self._check_target_is_reachable(interval)
        bases = {node.hello.basis for node in self.nodes if node.route and node.hello}
        basis = "modelled" if "modelled" in bases else "measured"
        if interval.asked_khz is None:
            interval = dataclasses.replace(interval, reason=self._why_released())
        try:
            self._history.record(interval, self._supervisor.assignment, cycle.policy, unix_s, basis)
            self._problems.clear("the store")
        except StoreError as error:
            # A full disk is no reason to stop governing. All this is saved with a later interval.
            fate = "the oldest are lost" if self._store.is_losing_intervals else "wait in memory"
            self._problems.set("the store", f"intervals are not being saved, and {fate}: {error}")

    def _why_released(self) -> str:
        arm, block = self._supervisor.assignment
        why = "handed back" if arm == "policy" else "in a trial" if block else "watched"
        return f"the boards' own governor's choice, {why}"

    def _check_target_is_reachable(self, interval: Interval) -> None:
        if interval.latency_ms is None or interval.latency_ms <= interval.target_ms:
            self._misses_at_top = 0
        elif interval.verdict == "valid" and interval.at_full_speed:
            self._misses_at_top += 1
        if self._misses_at_top >= UNREACHABLE_AFTER_MISSES:
            problem = "even full speed misses the target; raise target_ms, or add nodes"
            self._problems.set("the target", problem)
        else:
            self._problems.clear("the target")


def _safety_net(config: ServiceConfig, history: ServiceHistory) -> SafetyNet | None:
    if config.policy != DEFAULT_POLICY:
        return None
    return SafetyNet(config.interval_s, history.baseline_misses())


def _describe(hand_back: HandBack) -> str:
    wait_s = hand_back.wait_s
    wait = f"{wait_s / 60:.0f} min" if wait_s >= 120 else f"{wait_s:.3g} s"
    return (
        f"the policy missed the target in {hand_back.misses} of {hand_back.intervals} intervals, "
        f"so the boards' own governor has the nodes for up to {wait}"
    )


def _missing_frequencies(
    node: str, configured_khz: Sequence[int], offered_khz: Sequence[int]
) -> str | None:
    def listed(freqs_khz: Sequence[int]) -> str:
        return ", ".join(f"{khz / 1000:g}" for khz in freqs_khz)

    if missing_khz := [khz for khz in configured_khz if khz not in offered_khz]:
        return (
            f"freqs_mhz: {node} lacks {listed(missing_khz)} and runs the next higher, or its top; "
            f"it offers {listed(offered_khz)}"
        )
    return None
