"""Which agents there are, and what each has last said. No I/O."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from statistics import fmean

from joulepace.common.rate_limit import TokenBuckets
from joulepace.controller.energy_ledger import EnergyLedger, LedgerEntry
from joulepace.controller.governor.interval import NodeView
from joulepace.wire.agent_messages import (
    ClusterInfo,
    Hello,
    Orders,
    RailReport,
    Report,
)
from joulepace.wire.node_info import settling_s
from joulepace.wire.status import NodeStatus
from joulepace.wire.timeouts import DEFAULT_TIMEOUTS, Timeouts

MAX_NODES = 10_000
# For each node, since every start of its agent stays in the ledger.
STARTS_AT_ONCE = 100
STARTS_PER_S = 0.1
# Reports kept for a control cycle that is slow to look, or for none.
MAX_UNSEEN = 10
# On x86 a frequency is a measurement, which wanders by this share when nothing has changed.
JITTER = 0.02
# Another node's meter reading is too old to use after this many heartbeats.
METER_STALE_HEARTBEATS = 2.5
# A node counts as throttled once it has run this far below its orders, for this long.
THROTTLED_SHARE = 0.96
THROTTLED_AFTER_S = 1.5
_NOT_IN_STATUS = ("loans", "refresh_s", "metered")


class RefusalError(Exception):
    """An agent may not join. The message goes to it."""


@dataclass
class Node:
    name: str
    hello: Hello | None = None
    # The agent's connection. None while it is offline.
    route: bytes | None = None
    heard_s: float = 0.0
    changed_s: float = -math.inf
    report: Report | None = None
    unseen: list[Report] = field(default_factory=list)
    orders: Orders | None = None
    ordered_s: float = 0.0
    # How long its meter on another node has given no reading.
    unmetered_s: float = 0.0
    # Since when every report has been below its orders.
    slow_since_s: float = math.inf

    @property
    def clusters(self) -> tuple[ClusterInfo, ...]:
        return self.hello.clusters if self.hello else ()

    def is_settled(self, report: Report, now_s: float) -> bool:
        return now_s - self.changed_s >= settling_s(report.refresh_s)

    def is_slow(self, report: Report) -> bool | None:
        """Whether a cluster runs below its orders. None without orders, or without a reading."""
        if not (report.leased and self.orders and self.orders.freqs_khz and any(report.freqs_khz)):
            return None
        rows = zip(report.freqs_khz, self.orders.freqs_khz, self.clusters, strict=False)
        return any(
            ran_khz and ran_khz < THROTTLED_SHARE * min(asked_khz, cluster.freqs_khz[-1])
            for ran_khz, asked_khz, cluster in rows
        )

    def take_view(self, serving: bool) -> NodeView | None:
        """The mean of the reports since the last call. None until the node has reported."""
        if self.report is None or self.hello is None:
            return None
        reports, self.unseen = self.unseen or [self.report], []
        steered = {at: len(each.cpus) for at, each in enumerate(self.clusters) if each.actions_khz}
        freqs_khz = sorted(khz for at in steered if (khz := self.report.freqs_khz[at]))
        shares = [
            share
            for each in reports
            for at in steered
            if (share := each.utilisation[at]) is not None
        ]
        powers_w = [each.power_w for each in reports if each.power_w is not None]
        return NodeView(
            self.name,
            freqs_khz[len(freqs_khz) // 2] if freqs_khz else None,
            self.report.leased,
            fmean(powers_w) if powers_w and self.is_settled(self.report, self.heard_s) else None,
            fmean(shares) if shares else None,
            sum(steered.values()),
            self.hello.board,
            serving,
        )

    def status(self, service: str | None, ledger: EnergyLedger) -> NodeStatus:
        basis = self.hello.basis if self.hello else ledger.last_basis(self.name)
        loans = self.orders.loans if self.orders else None
        readings = vars(self.report) if self.report else {}
        is_slow = self.is_slow(self.report) if self.report else None
        return NodeStatus(
            **{
                **{key: value for key, value in readings.items() if key not in _NOT_IN_STATUS},
                "name": self.name,
                "online": self.route is not None,
                "service": service,
                "board": self.hello.board if self.hello else None,
                "basis": basis,
                "energy_j": ledger.saved_j(self.name, basis),
                "asked_khz": self.orders.freqs_khz if self.orders else None,
                "workers": self.hello.workers if self.hello and self.route else 0,
                "workers_lent": sum(each.workers for each in loans or ()),
                "clusters": tuple(each.name for each in self.clusters),
                "throttled": is_slow and self.heard_s - self.slow_since_s >= THROTTLED_AFTER_S,
            }
        )


class Fleet:
    def __init__(
        self, expected: Iterable[str], ledger: EnergyLedger, timeouts: Timeouts = DEFAULT_TIMEOUTS
    ) -> None:
        self._timeouts = timeouts
        self.nodes = {name: Node(name) for name in expected}
        self.ledger = ledger
        self._by_route: dict[bytes, Node] = {}
        self._starts = TokenBuckets(STARTS_PER_S, STARTS_AT_ONCE)

    def greet(self, route: bytes, hello: Hello, now_s: float) -> Node:
        node = self.nodes.get(hello.name)
        if node is None and len(self.nodes) >= MAX_NODES:
            raise RefusalError(f"this controller has its limit of {MAX_NODES} nodes")
        node = self.nodes[hello.name] = node or Node(hello.name)
        if node.route and node.hello and node.hello.seat != hello.seat:
            raise RefusalError(
                f"another agent named {hello.name} is online; give each board its own --name"
            )
        is_start = not node.hello or node.hello.run != hello.run
        if is_start and not self._starts.spend(node.name, 1, now_s):
            raise RefusalError(f"{hello.name} keeps starting anew, and must wait; see its log")
        for earlier in (node, self._by_route.get(route)):
            if earlier:
                self.part(earlier)
        if node.hello != hello:
            node.unmetered_s = 0.0
        node.hello, node.route, node.heard_s = hello, route, now_s
        self._by_route[route] = node
        return node

    def find(self, route: bytes) -> Node | None:
        return self._by_route.get(route)

    def record(self, node: Node, report: Report, now_s: float) -> None:
        if node.hello and node.hello.metered_by:
            report = self._with_meter(node, node.hello.metered_by, report, now_s)
        if report.metered:
            report = self._book_meters(node, report)
        seen = report if node.is_settled(report, now_s) else replace(report, power_w=None)
        node.unseen = [*node.unseen[-MAX_UNSEEN:], seen]
        # An agent reports as soon as it has obeyed, so that report covers the time before.
        if report.leased and _may_have_moved(node.report, report):
            node.unseen, node.changed_s = [], now_s
        node.report, node.heard_s = report, now_s
        node.slow_since_s = min(node.slow_since_s, now_s) if node.is_slow(report) else math.inf
        if node.hello and node.hello.basis and report.energy_j is not None:
            self.ledger.book(
                LedgerEntry(node.name, node.hello.run, node.hello.basis, report.energy_j)
            )

    def part(self, node: Node) -> None:
        """Take a node offline. Its last readings go too: they say nothing about now."""
        if node.route:
            del self._by_route[node.route]
        node.route = node.report = node.orders = None
        node.unseen = []

    def online(self) -> list[Node]:
        return list(self._by_route.values())

    def expire(self, now_s: float) -> list[Node]:
        silence_s = self._timeouts.silence_s
        silent = [node for node in self.online() if now_s - node.heard_s > silence_s]
        for node in silent:
            self.part(node)
        return silent

    def _with_meter(self, node: Node, host_name: str, report: Report, now_s: float) -> Report:
        """Give a report the power that another node's meter sees."""
        host = self.nodes.get(host_name)
        stale_s = METER_STALE_HEARTBEATS * self._timeouts.heartbeat_s
        news = host.report if host and now_s - host.heard_s <= stale_s else None
        channel = (
            next((each for each in news.metered if each.node == node.name), None) if news else None
        )
        power_w = channel.power_w if channel else None
        problems = report.problems
        if power_w is None:
            node.unmetered_s += now_s - node.heard_s
            why = (
                "gives no reading" if channel else "has no channel for it" if news else "is offline"
            )
            problems += (f"its meter's host, {host_name}, {why}; see that agent and its --meter",)
        return replace(
            report,
            power_w=power_w,
            # The host's counter is booked instead.
            energy_j=None,
            gap_s=node.unmetered_s,
            rails=(*report.rails, RailReport(f"meter:{host_name}"[:64], power_w, None)),
            # The host's reports add their own delay.
            refresh_s=channel.refresh_s + self._timeouts.heartbeat_s if channel else 0.0,
            problems=problems,
        )

    def _book_meters(self, host: Node, report: Report) -> Report:
        """Only for nodes that name this host: the others count for themselves."""
        problems = report.problems
        for channel in report.metered:
            fed = self.nodes.get(channel.node)
            if not (fed and fed.route and fed.hello and host.hello):
                continue
            if fed.hello.metered_by != host.name:
                advice = f"start the agent on {fed.name} with --metered-by {host.name}"
                problems += (f"its meter's channel for {fed.name} is not used; {advice}",)
            elif channel.energy_j is not None:
                pair = f"{fed.hello.run}+{host.hello.run}"
                self.ledger.book_share(fed.name, pair, channel.energy_j)
        return replace(report, problems=problems)


def _may_have_moved(before: Report | None, after: Report) -> bool:
    # Until its lease began, the board's own governor ran it at any frequency.
    if not (before and before.leased):
        return True
    if before.freqs_khz == after.freqs_khz:
        return False
    # By the mean, since one core of a server may differ from one report to the next.
    old_khz, new_khz = (
        fmean([khz for khz in report.freqs_khz if khz] or [0]) for report in (before, after)
    )
    return abs(new_khz - old_khz) > JITTER * old_khz
