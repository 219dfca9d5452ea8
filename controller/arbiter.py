"""Decides who controls each node, and makes the node's orders. It does no I/O."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from joulepace.common.schema import as_text
from joulepace.controller.fleet import Node
from joulepace.controller.worker_allocator import WorkerAllocator
from joulepace.wire.agent_messages import Orders
from joulepace.wire.node_info import Hardware, LentNode
from joulepace.wire.pool_messages import LENT_REPORT_S, STEERED_REPORT_S, Loan
from joulepace.wire.speed_rule import SpeedRule
from joulepace.wire.timeouts import DEFAULT_TIMEOUTS, Timeouts

# In a large fleet each lent node reports less often, so that together they stay near this rate.
MAX_LENT_REPORTS_PER_S = 500
# After a restart, programs have the silence and this many heartbeats to borrow their workers again.
GRACE_HEARTBEATS = 3


@dataclass(frozen=True)
class NodeRequest:
    """A request says what a service or a program would like a node to do."""

    # One frequency for each cluster. None leaves the node to its own governor.
    freqs_khz: tuple[int, ...] | None
    report_s: float
    # A node that can, follows this rule instead, within these frequencies if any are given.
    rule: SpeedRule | None = None
    rule_freqs_khz: tuple[int, ...] | None = None


class Requester(Protocol):
    """A requester is a governed service, as the arbiter sees it."""

    @property
    def name(self) -> str: ...

    def request_for(self, node: Node) -> NodeRequest: ...


class Arbiter:
    """The arbiter is the one place where a node's `Orders` are made.

    A node runs at one frequency, but a service and several programs may all have a use for it.
    They only make requests, and the arbiter grants the first of these that applies:

    1. The request of the node's service.
    2. The request of a program, if it is the only one that has workers on the node.
    3. None, so that the node runs its own governor.

    Workers are lent whoever sets the frequency.
    """

    def __init__(
        self,
        service_by_node: Mapping[str, Requester],
        allocator: WorkerAllocator,
        timeouts: Timeouts,
        watch_only: bool,
        now_s: float,
    ) -> None:
        self._service_by_node = service_by_node
        self._allocator = allocator
        self._timeouts = timeouts
        self._watch_only = watch_only
        # Never less than the default, since a program may still use the timeouts of an earlier run.
        self._grace_ends_s = now_s + max(_grace_s(timeouts), _grace_s(DEFAULT_TIMEOUTS))

    def orders_for(self, node: Node, now_s: float) -> Orders:
        """Return the orders that a node should have now."""
        service = self._service_by_node.get(node.name)
        request = service.request_for(node) if service else self._program_request(node, now_s)
        # An agent of the first release ignores `timeouts`, so only this makes it report in time.
        report_s = min(request.report_s, self._timeouts.heartbeat_s)
        loans = self._loans(node, now_s)
        return Orders(
            request.freqs_khz, report_s, loans, self._timeouts, request.rule, request.rule_freqs_khz
        )

    def release_orders(self) -> Orders:
        """Return orders that give a node back to its own governor and leave its workers running."""
        return Orders(None, self._timeouts.heartbeat_s, None, self._timeouts)

    def describe(self, node: Node) -> LentNode:
        """Describe a node to a program that has workers there, and say if it may not steer it."""
        hello = node.hello
        assert hello
        hardware = hello.hardware or Hardware()
        return LentNode(node.name, hello.board, hello.basis, hardware, self._refusal(node))

    def _program_request(self, node: Node, now_s: float) -> NodeRequest:
        hardware = node.hello.hardware if node.hello else None
        if not (hardware and self._allocator.borrowers_on(node.name)):
            return NodeRequest(None, self._timeouts.heartbeat_s)
        min_report_s = self._allocator.nodes_offering / MAX_LENT_REPORTS_PER_S
        wanted_khz = self._allocator.wanted_freqs_khz(node.name, now_s)
        if wanted_khz and len(wanted_khz) == len(hardware.kinds) and not self._refusal(node):
            return NodeRequest(hardware.spread(wanted_khz), max(STEERED_REPORT_S, min_report_s))
        return NodeRequest(None, max(LENT_REPORT_S, min_report_s))

    def _refusal(self, node: Node) -> str | None:
        """Return why no program may set the node's frequencies, or None if one may."""
        if service := self._service_by_node.get(node.name):
            return as_text(f"it is governed for the service {service.name}, which comes first")
        if self._watch_only:
            return "the controller runs with --watch-only"
        if not (node.hello and node.hello.hardware and node.hello.hardware.kinds):
            return "it has no frequency to set; see `joulepace doctor` there"
        if len(self._allocator.borrowers_on(node.name)) > 1:
            return "another program has workers there too"
        return None

    def _loans(self, node: Node, now_s: float) -> tuple[Loan, ...] | None:
        """Return whom the node's workers serve, or None to leave them as they are."""
        if not (node.hello and node.hello.workers):
            return None
        # Workers that were lent before a restart keep running until their programs are back.
        if now_s < self._grace_ends_s and not self._allocator.has_had_borrower:
            return None
        return self._allocator.loans_for(node.name)


def _grace_s(timeouts: Timeouts) -> float:
    return timeouts.silence_s + GRACE_HEARTBEATS * timeouts.heartbeat_s
