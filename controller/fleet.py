"""Tracks which nodes are online, and what each has reported. It does no I/O."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, median_high

from joulepace.common.rate_limit import TokenBuckets
from joulepace.common.schema import suggest
from joulepace.controller.governor.interval import NodeView
from joulepace.controller.store.energy_ledger import EnergyLedger, LedgerEntry
from joulepace.wire.agent_messages import (
    ClusterInfo,
    Hello,
    MeterReport,
    Orders,
    RailReport,
    Report,
)
from joulepace.wire.node_info import settling_s
from joulepace.wire.pool_messages import CHUNK_PROTOCOL
from joulepace.wire.speed_rule import RunQueue
from joulepace.wire.status import NodeStatus
from joulepace.wire.timeouts import DEFAULT_TIMEOUTS, Timeouts

MAX_NODES = 10_000
# How often one node's agent may start. This is limited because every start stays in the ledger.
STARTS_BURST = 100
STARTS_PER_S = 0.1
# How many earlier reports a node keeps when its service is slow to read them, or it has none.
MAX_UNREAD_REPORTS = 10
# On x86 a frequency is a measurement, which wanders by this share when nothing has changed.
FREQ_JITTER_SHARE = 0.02
# A reading from another node's meter is too old to use after this many heartbeats.
METER_STALE_HEARTBEATS = 2.5
# A node is throttled once it has run below this share of its orders for this long. The time is
# more than the longest heartbeat, so one slow report is never enough.
THROTTLED_SHARE = 0.96
THROTTLED_AFTER_S = 1.5


class RefusalError(Exception):
    """An agent may not join, or a node may not be forgotten. The peer is sent the message."""


@dataclass
class Node:
    """This is what the controller knows of one node. The `Fleet` passes events on to it."""

    name: str
    hello: Hello | None = None
    # The agent's connection, or None while the node is offline.
    route: bytes | None = None
    last_seen_s: float = 0.0
    freq_changed_s: float = -math.inf
    report: Report | None = None
    # The reports since the last `take_view`, or since the frequency changed if that is later.
    unread_reports: list[Report] = field(default_factory=list)
    # The orders that were last sent, and when.
    orders: Orders | None = None
    ordered_s: float = 0.0
    # The total time in which its meter on another node gave no reading.
    unmetered_s: float = 0.0
    # Every report since this time has been below its orders.
    slow_since_s: float = math.inf

    @property
    def clusters(self) -> tuple[ClusterInfo, ...]:
        return self.hello.clusters if self.hello else ()

    @property
    def release_problem(self) -> str | None:
        """Return why programs of the controller's release cannot use its workers, or None."""
        hello = self.hello
        if not (hello and self.route and hello.workers) or hello.chunk_protocol == CHUNK_PROTOCOL:
            return None
        return (
            "it runs another release of joulepace than the controller, so its workers are lent "
            f"only to programs of its own release (chunk protocol {hello.chunk_protocol}, "
            f"not {CHUNK_PROTOCOL}); deploy or install the same joulepace on both"
        )

    def join(self, route: bytes, hello: Hello, now_s: float) -> None:
        """Go online on a connection."""
        if hello != self.hello:
            self.unmetered_s = 0.0
        self.hello = hello
        self.route = route
        self.last_seen_s = now_s

    def leave(self) -> None:
        """Go offline. The last readings go too, since they are not current."""
        self.route = None
        self.report = None
        self.orders = None
        self.unread_reports = []

    def record_report(self, report: Report, now_s: float) -> None:
        """Make a report the latest, and keep it for `take_view` if it shows one frequency."""
        # An agent reports as soon as it has set a frequency, so that report covers the time before.
        if report.leased and _freq_may_have_changed(self.report, report):
            self.unread_reports = []
            self.freq_changed_s = now_s
        else:
            usable = report if self.is_settled(report, now_s) else replace(report, power_w=None)
            self.unread_reports = [*self.unread_reports[-MAX_UNREAD_REPORTS:], usable]
        self.report = report
        self.last_seen_s = now_s
        self.slow_since_s = min(self.slow_since_s, now_s) if self.is_slow(report) else math.inf

    def record_orders(self, orders: Orders, now_s: float) -> None:
        """Remember the orders that have just been sent."""
        self.orders = orders
        self.ordered_s = now_s

    def record_meter_gap(self, now_s: float) -> None:
        """Count the time since the last report as time in which its meter gave no reading."""
        self.unmetered_s += now_s - self.last_seen_s

    def is_settled(self, report: Report, now_s: float) -> bool:
        """Return whether the sensors have caught up with the last change of frequency."""
        return now_s - self.freq_changed_s >= settling_s(report.refresh_s)

    def is_slow(self, report: Report) -> bool | None:
        """Return whether a cluster runs below its orders, or None without orders or a reading."""
        if not (report.leased and self.orders and self.orders.freqs_khz and any(report.freqs_khz)):
            return None
        # What a rule asks for changes faster than reports come, so the agent says if it is capped.
        if report.run_queue:
            return report.cap_khz is not None
        rows = zip(report.freqs_khz, self.orders.freqs_khz, self.clusters, strict=False)
        return any(
            ran_khz < THROTTLED_SHARE * min(asked_khz, cluster.freqs_khz[-1])
            for ran_khz, asked_khz, cluster in rows
            if ran_khz
        )

    def take_view(self, serving: bool) -> NodeView | None:
        """Average the reports since the last call. Return None until the node has reported."""
        latest = self.report
        if latest is None or self.hello is None:
            return None
        reports = self.unread_reports or [latest]
        self.unread_reports = []
        steered = [index for index, cluster in enumerate(self.clusters) if cluster.actions_khz]
        freqs_khz = [khz for index in steered if (khz := latest.freqs_khz[index])]
        utilisations = [
            share
            for report in reports
            for index in steered
            if (share := _without_niced(report, index)) is not None
        ]
        run_queues = [report.run_queue for report in reports if report.run_queue]
        if means_khz := [report.mean_khz for report in reports if report.mean_khz]:
            freqs_khz = [round(fmean(means_khz))]
        powers_w = [report.power_w for report in reports if report.power_w is not None]
        return NodeView(
            self.name,
            median_high(freqs_khz) if freqs_khz else None,
            latest.leased,
            fmean(powers_w) if powers_w and self.is_settled(latest, self.last_seen_s) else None,
            fmean(utilisations) if utilisations else None,
            sum(len(self.clusters[index].cpus) for index in steered),
            self.hello.board,
            serving,
            self.hello.follows_rules,
            _merged(run_queues) if run_queues else None,
            max(
                (report.freqs_khz[index] or 0 for report in reports for index in steered), default=0
            )
            or None,
            sum(
                (share or 0.0) * len(cluster.cpus)
                for share, cluster in zip(latest.niced, self.clusters, strict=False)
            ),
            latest.cap_khz,
        )

    def status(self, service: str | None, ledger: EnergyLedger) -> NodeStatus:
        """Describe the node for `joulepace status`. `service` is the name of its service."""
        hello, orders = self.hello, self.orders
        report = self.report
        basis = hello.basis if hello else ledger.last_basis(self.name)
        loans = orders.loans if orders else None
        problems = report.problems if report else ()
        if release_problem := self.release_problem:
            problems += (release_problem,)
        return NodeStatus(
            name=self.name,
            online=self.route is not None,
            service=service,
            board=hello.board if hello else None,
            basis=basis,
            power_w=report.power_w if report else None,
            energy_j=ledger.saved_j(self.name, basis),
            gap_s=report.gap_s if report else None,
            rails=report.rails if report else (),
            freqs_khz=report.freqs_khz if report else (),
            asked_khz=orders.freqs_khz if orders else None,
            utilisation=report.utilisation if report else (),
            temperature_c=report.temperature_c if report else None,
            leased=report.leased if report else False,
            workers=hello.workers if hello and self.route else 0,
            workers_lent=sum(loan.workers for loan in loans or ()),
            problems=problems,
            clusters=tuple(cluster.name for cluster in self.clusters),
            throttled=self._is_throttled(),
            follows_rule=bool(orders and orders.rule and hello and hello.follows_rules),
        )

    def _is_throttled(self) -> bool | None:
        is_slow = self.is_slow(self.report) if self.report else None
        if is_slow is None:
            return None
        return is_slow and self.last_seen_s - self.slow_since_s >= THROTTLED_AFTER_S


class Fleet:
    """The fleet holds the nodes that are configured or have joined, and books their energy."""

    def __init__(
        self, expected: Iterable[str], ledger: EnergyLedger, timeouts: Timeouts = DEFAULT_TIMEOUTS
    ) -> None:
        """List the `expected` nodes as offline until they join."""
        self.nodes = {name: Node(name) for name in expected}
        self.ledger = ledger
        self._timeouts = timeouts
        self._by_route: dict[bytes, Node] = {}
        self._starts = TokenBuckets(STARTS_PER_S, STARTS_BURST)

    def greet(self, route: bytes, hello: Hello, now_s: float) -> Node:
        """Put the node that sent `hello` online, or raise `RefusalError`."""
        if hello.name not in self.nodes:
            if len(self.nodes) >= MAX_NODES:
                raise RefusalError(f"this controller has its limit of {MAX_NODES} nodes")
            self.nodes[hello.name] = Node(hello.name)
        node = self.nodes[hello.name]
        if node.route and node.hello and node.hello.seat != hello.seat:
            raise RefusalError(
                f"another agent named {hello.name} is online; give each board its own --name"
            )
        is_new_run = not node.hello or node.hello.run != hello.run
        if is_new_run and not self._starts.spend(node.name, 1, now_s):
            raise RefusalError(f"{hello.name} keeps starting anew, and must wait; see its log")
        # The node may have had another route, and the route another node.
        self.set_offline(node)
        if earlier := self._by_route.get(route):
            self.set_offline(earlier)
        node.join(route, hello, now_s)
        self._by_route[route] = node
        return node

    def find(self, route: bytes) -> Node | None:
        """Return the node that is online on this connection, if there is one."""
        return self._by_route.get(route)

    def online(self) -> list[Node]:
        """Return the nodes that are online, in the order in which they joined."""
        return list(self._by_route.values())

    def record(self, node: Node, report: Report, now_s: float) -> None:
        """Make a report the node's latest, and add its energy to the ledger."""
        hello = node.hello
        if hello and hello.metered_by:
            report = self._with_remote_meter(node, hello.metered_by, report, now_s)
        if report.metered:
            report = self._book_meter_channels(node, report)
        node.record_report(report, now_s)
        if hello and hello.basis and report.energy_j is not None:
            self.ledger.book(LedgerEntry(node.name, hello.run, hello.basis, report.energy_j))

    def set_offline(self, node: Node) -> None:
        """Take a node offline, and forget its connection."""
        if node.route:
            del self._by_route[node.route]
        node.leave()

    def forget(self, name: str) -> None:
        """Drop a node that is offline, or raise `RefusalError`. Its energy stays in the ledger."""
        if name not in self.nodes:
            raise RefusalError(f"it lists no node named {name}{suggest(name, self.nodes)}")
        if self.nodes[name].route:
            raise RefusalError(f"{name} is online; stop its agent first")
        del self.nodes[name]

    def expire(self, now_s: float) -> list[Node]:
        """Take the nodes that have fallen silent offline, and return them."""
        silence_s = self._timeouts.silence_s
        silent = [node for node in self.online() if now_s - node.last_seen_s > silence_s]
        for node in silent:
            self.set_offline(node)
        return silent

    def _with_remote_meter(
        self, node: Node, host_name: str, report: Report, now_s: float
    ) -> Report:
        """Return the node's report with the power that the meter on `host_name` sees."""
        heartbeat_s = self._timeouts.heartbeat_s
        host = self.nodes.get(host_name)
        channel: MeterReport | None = None
        why_missing = "is offline"
        if (
            host
            and host.report
            and now_s - host.last_seen_s <= METER_STALE_HEARTBEATS * heartbeat_s
        ):
            channels = (channel for channel in host.report.metered if channel.node == node.name)
            channel = next(channels, None)
            why_missing = "gives no reading" if channel else "has no channel for it"
        power_w = channel.power_w if channel else None
        problems = report.problems
        if power_w is None:
            node.record_meter_gap(now_s)
            advice = "see that agent and its --meter"
            problems += (f"its meter's host, {host_name}, {why_missing}; {advice}",)
        return replace(
            report,
            power_w=power_w,
            # The host's counter is booked instead.
            energy_j=None,
            gap_s=node.unmetered_s,
            rails=(*report.rails, RailReport(f"meter:{host_name}"[:64], power_w, None)),
            # The host's reports add their own delay.
            refresh_s=channel.refresh_s + heartbeat_s if channel else 0.0,
            problems=problems,
        )

    def _book_meter_channels(self, host: Node, report: Report) -> Report:
        """Book the energy of the nodes that the host meters, and return its report.

        A node that does not name this host counts its own energy. Its channel is not booked, and
        the report gains a problem that says so.
        """
        problems = report.problems
        for channel in report.metered:
            metered = self.nodes.get(channel.node)
            if not (metered and metered.route and metered.hello and host.hello):
                continue
            if metered.hello.metered_by != host.name:
                advice = f"start the agent on {metered.name} with --metered-by {host.name}"
                problems += (f"its meter's channel for {metered.name} is not used; {advice}",)
            elif channel.energy_j is not None:
                run_pair = f"{metered.hello.run}+{host.hello.run}"
                self.ledger.book_remote_meter(metered.name, run_pair, channel.energy_j)
        return replace(report, problems=problems)


def _without_niced(report: Report, cluster: int) -> float | None:
    """Return a cluster's utilisation without niced work, which gives way to a service."""
    share = report.utilisation[cluster]
    niced = report.niced[cluster] if cluster < len(report.niced) else None
    return None if share is None else max(share - (niced or 0.0), 0.0)


def _merged(run_queues: Sequence[RunQueue]) -> RunQueue:
    return RunQueue(
        fmean(queue.mean for queue in run_queues),
        fmean(queue.mean_square for queue in run_queues),
        min(queue.least for queue in run_queues),
        max(queue.most for queue in run_queues),
    )


def _freq_may_have_changed(before: Report | None, after: Report) -> bool:
    # Until its lease began, the board's own governor ran it at any frequency.
    if not (before and before.leased):
        return True
    # Under a rule it changes all the time, and a report gives its mean.
    if before.freqs_khz == after.freqs_khz or (before.run_queue and after.run_queue):
        return False
    # The means are compared, since one core of a server may differ from one report to the next.
    before_khz = _mean_freq_khz(before)
    return abs(_mean_freq_khz(after) - before_khz) > FREQ_JITTER_SHARE * before_khz


def _mean_freq_khz(report: Report) -> float:
    freqs_khz = [khz for khz in report.freqs_khz if khz]
    return fmean(freqs_khz) if freqs_khz else 0.0
