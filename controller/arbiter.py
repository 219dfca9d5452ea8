"""Whether a program may set the frequencies of a node that it has workers on. No I/O."""

from collections.abc import Mapping

from joulepace.common.schema import as_text
from joulepace.controller.fleet import Node
from joulepace.controller.worker_allocator import WorkerAllocator
from joulepace.wire.agent_messages import Orders
from joulepace.wire.node_info import Hardware, LentNode
from joulepace.wire.pool_messages import LENT_REPORT_S, STEERED_REPORT_S

# Many nodes report more rarely, so that together they send about this many reports a second.
MOST_REPORTS_PER_S = 500
MAX_REPORT_S = 1.0


class Claims:
    def __init__(
        self, lender: WorkerAllocator, services: Mapping[str, str], watch_only: bool
    ) -> None:
        """`services` has the name of each governed node's service."""
        self._lender = lender
        self._services = services
        self._watch_only = watch_only

    def describe(self, node: Node) -> LentNode:
        hello = node.hello
        assert hello
        hardware = hello.hardware or Hardware()
        return LentNode(node.name, hello.board, hello.basis, hardware, self._refusal(node))

    def orders_for(self, node: Node, now_s: float) -> Orders:
        """For a node that no service has."""
        hardware = node.hello.hardware if node.hello else None
        if not (hardware and self._lender.holders(node.name)):
            return Orders(None, MAX_REPORT_S)
        least_s = min(self._lender.nodes_offering / MOST_REPORTS_PER_S, MAX_REPORT_S)
        wish = self._lender.wish_for(node.name, now_s)
        if wish and len(wish) == len(hardware.kinds) and not self._refusal(node):
            return Orders(hardware.spread(wish), max(STEERED_REPORT_S, least_s))
        return Orders(None, max(LENT_REPORT_S, least_s))

    def _refusal(self, node: Node) -> str | None:
        if service := self._services.get(node.name):
            return as_text(f"it is governed for the service {service}, which comes first")
        if self._watch_only:
            return "the controller runs with --watch-only"
        if not (node.hello and node.hello.hardware and node.hello.hardware.kinds):
            return "it has no frequency to set; see `joulepace doctor` there"
        if len(self._lender.holders(node.name)) > 1:
            return "another program has workers there too"
        return None
