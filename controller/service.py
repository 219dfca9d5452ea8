"""One governed service in the controller: ties its control cycle to its nodes and the store."""

import json
import logging
from collections.abc import Sequence
from random import Random

from joulepace.controller.config import ServiceConfig
from joulepace.controller.fleet import Node
from joulepace.controller.governor.cycle import SAMPLES_PER_INTERVAL, Cycle, Interval
from joulepace.controller.governor.policies import POLICIES
from joulepace.controller.governor.policy import Task
from joulepace.controller.governor.traffic import Sample
from joulepace.controller.store import Store, StoreError, TableKey
from joulepace.wire.messages import HEARTBEAT_S, Orders, ServiceStatus, as_text

log = logging.getLogger(__name__)

_ADVICE = {
    "failing": "more requests fail than failure_budget allows, so it runs at full speed",
    "stuck": "requests stay open and none ends, so it runs at full speed",
    "too-few": "too few requests to learn from the stats socket; set `log` in [service.haproxy]",
}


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
        # None until the frequencies are known, which may take a node's greeting.
        self._cycle: Cycle | None = None
        self._last: Interval | None = None
        self._intervals, self._judged, self._met = store.count_intervals(
            config.name, config.policy, config.target_ms, watch_only
        )
        self._problems: dict[str, str] = {}
        self.on_nodes_changed()

    @property
    def freq_khz(self) -> int | None:
        return self._cycle.freq_khz if self._cycle else None

    def on_nodes_changed(self) -> None:
        steered = [
            (node, cluster)
            for node in self.nodes
            for cluster in node.clusters
            if cluster.actions_khz
        ]
        if self.config.freqs_mhz:
            freqs_khz = sorted({round(mhz * 1000) for mhz in self.config.freqs_mhz})
            for node, cluster in steered:
                self.note(node.name, _not_offered(node.name, freqs_khz, cluster.freqs_khz))
        else:
            freqs_khz = sorted({khz for _, each in steered for khz in each.actions_khz or ()})
        if freqs_khz and not (self._cycle and self._cycle.policy.task.freqs_khz == freqs_khz):
            try:
                self._cycle = self._start_cycle(freqs_khz)
                self.note("the table", None)
            except StoreError as error:
                self._cycle = None
                self.note("the table", f"not governed, as its Q-table cannot be read: {error}")

    def on_sample(self, sample: Sample, now_s: float, unix_s: float) -> None:
        if self._cycle is None:
            return
        views = [view for node in self.nodes if (view := node.view())]
        if interval := self._cycle.on_sample(sample, views, now_s):
            self._record(self._cycle, interval, unix_s)

    def on_time(self, now_s: float) -> None:
        was_steering = self.freq_khz is not None
        if self._cycle:
            self._cycle.on_time(now_s)
        if was_steering and self.freq_khz is None:
            log.warning("%s: no latency data; its nodes return to their governor", self.config.name)

    def note(self, topic: str, problem: str | None) -> None:
        """Set or clear a standing problem. It is logged once, and shown by `status`."""
        if problem is None:
            self._problems.pop(topic, None)
        elif problem != self._problems.get(topic):
            self._problems[topic] = problem
            log.warning("%s: %s", self.config.name, problem)

    def orders_for(self, node: Node) -> Orders:
        # A report for each sample, so that the cycle sees what ran in between two decisions.
        report_s = min(max(self.config.interval_s / SAMPLES_PER_INTERVAL, 0.02), HEARTBEAT_S)
        freq_khz = self.freq_khz
        if freq_khz is None or not node.clusters:
            return Orders(None, report_s)
        freqs_khz = (freq_khz if each.actions_khz else each.freqs_khz[-1] for each in node.clusters)
        return Orders(tuple(freqs_khz), report_s)

    def status(self) -> ServiceStatus:
        config, cycle, last = self.config, self._cycle, self._last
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
            intervals=self._intervals,
            qsr=self._met / self._judged if self._judged else None,
            learned=tuple(cycle.policy.learned()) if cycle else (),
            problems=tuple(as_text(each) for each in self._problems.values()),
        )

    def _start_cycle(self, freqs_khz: list[int]) -> Cycle:
        config = self.config
        task = Task(config.target_ms, freqs_khz, config.learning)
        policy = POLICIES[config.policy](task, self._rng)
        if policy.table:
            self._store.load_table(self._table_key(task), policy.table)
            log.info("%s: %d learned states loaded", config.name, len(policy.table.rows))
        return Cycle(policy, config.objective, config.interval_s, config.load, self._watch_only)

    def _table_key(self, task: Task) -> TableKey:
        config = self.config
        setting = {
            "freqs_khz": task.freqs_khz,
            **{key: getattr(config, key) for key in ("policy", "target_ms", "statistic", "load")},
            **{
                key: getattr(config.learning, key)
                for key in ("beta0", "beta1", "slack_unit", "slack_floor", "bin_growth")
            },
        }
        return TableKey(f"service:{config.name}", json.dumps(setting, sort_keys=True))

    def _record(self, cycle: Cycle, interval: Interval, unix_s: float) -> None:
        self._last = interval
        self._intervals += 1
        if interval.latency_ms is not None:
            self._judged += 1
            self._met += interval.latency_ms <= interval.target_ms
        self.note("the traffic", _ADVICE.get(interval.verdict))
        bases = {node.hello.basis for node in self.nodes if node.route and node.hello}
        basis = "modelled" if "modelled" in bases else "measured"
        labels = {
            "service": self.config.name,
            "policy": self.config.policy,
            "ended_unix_s": unix_s,
            "basis": None if interval.power_w is None else basis,
        }
        policy = cycle.policy
        try:
            self._store.save_interval(labels, interval, self._table_key(policy.task), policy.table)
            self.note("the store", None)
        except StoreError as error:
            # A full disk is no reason to stop governing. Edited rows go in with the next success.
            self.note("the store", f"intervals are not being saved: {error}")


def _not_offered(node: str, wanted_khz: Sequence[int], offered_khz: Sequence[int]) -> str | None:
    def listed(freqs_khz: Sequence[int]) -> str:
        return ", ".join(f"{khz / 1000:g}" for khz in freqs_khz)

    if missing := [khz for khz in wanted_khz if khz not in offered_khz]:
        return (
            f"freqs_mhz: {node} lacks {listed(missing)} and runs the next higher, or its top; "
            f"it offers {listed(offered_khz)}"
        )
    return None
