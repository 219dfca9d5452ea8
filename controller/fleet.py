"""Which agents there are, and what each has last said. No I/O."""

from collections.abc import Iterable
from dataclasses import dataclass

from joulepace.controller.governor.window import NodeView
from joulepace.controller.ledger import Entry, Ledger
from joulepace.wire.messages import SILENCE_S, ClusterInfo, Hello, NodeStatus, Orders, Report

MAX_NODES = 10_000


class RefusalError(Exception):
    """An agent may not join. The message goes to it."""


@dataclass
class Node:
    name: str
    hello: Hello | None = None
    # The agent's connection. None while it is offline.
    route: bytes | None = None
    heard_s: float = 0.0
    report: Report | None = None
    orders: Orders | None = None
    ordered_s: float = 0.0

    @property
    def clusters(self) -> tuple[ClusterInfo, ...]:
        return self.hello.clusters if self.hello else ()

    def view(self) -> NodeView | None:
        """None until the node is online and has reported."""
        if self.report is None:
            return None
        pairs = zip(self.clusters, self.report.freqs_khz, strict=True)
        steered_khz = sorted(khz for cluster, khz in pairs if cluster.actions_khz and khz)
        median_khz = steered_khz[len(steered_khz) // 2] if steered_khz else None
        return NodeView(self.name, median_khz, self.report.leased, self.report.power_w)

    def status(self, service: str | None, ledger: Ledger) -> NodeStatus:
        basis = self.hello.basis if self.hello else ledger.last_basis(self.name)
        return NodeStatus(
            **{
                **(vars(self.report) if self.report else {}),
                "name": self.name,
                "online": self.route is not None,
                "service": service,
                "board": self.hello.board if self.hello else None,
                "basis": basis,
                "energy_j": ledger.total_j(self.name, basis),
                "asked_khz": self.orders.freqs_khz if self.orders else None,
            }
        )


class Fleet:
    def __init__(self, expected: Iterable[str], ledger: Ledger) -> None:
        self.nodes = {name: Node(name) for name in expected}
        self.ledger = ledger
        self._by_route: dict[bytes, Node] = {}

    def greet(self, route: bytes, hello: Hello, now_s: float) -> Node:
        node = self.nodes.get(hello.name)
        if node is None and len(self.nodes) >= MAX_NODES:
            raise RefusalError(f"this controller has its limit of {MAX_NODES} nodes")
        node = self.nodes[hello.name] = node or Node(hello.name)
        if node.route and node.hello and node.hello.seat != hello.seat:
            raise RefusalError(
                f"another agent named {hello.name} is online; give each board its own --name"
            )
        for earlier in (node, self._by_route.get(route)):
            if earlier:
                self.part(earlier)
        node.hello, node.route, node.heard_s = hello, route, now_s
        self._by_route[route] = node
        return node

    def find(self, route: bytes) -> Node | None:
        return self._by_route.get(route)

    def record(self, node: Node, report: Report, now_s: float) -> None:
        node.report, node.heard_s = report, now_s
        if node.hello and node.hello.basis and report.energy_j is not None:
            self.ledger.book(Entry(node.name, node.hello.run, node.hello.basis, report.energy_j))

    def part(self, node: Node) -> None:
        """Take a node offline. Its last readings go too: they say nothing about now."""
        if node.route:
            del self._by_route[node.route]
        node.route = node.report = node.orders = None

    def online(self) -> list[Node]:
        return list(self._by_route.values())

    def expire(self, now_s: float) -> list[Node]:
        silent = [node for node in self.online() if now_s - node.heard_s > SILENCE_S]
        for node in silent:
            self.part(node)
        return silent
