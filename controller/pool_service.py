"""Answers the programs that run loops on the agents' workers."""

import dataclasses
from collections.abc import Sequence

from joulepace.common.schema import as_text
from joulepace.controller.arbiter import Arbiter
from joulepace.controller.fleet import Fleet
from joulepace.controller.node import Node
from joulepace.controller.node_sharing import LOOPS
from joulepace.controller.store.database import Store
from joulepace.controller.store.errors import StoreError
from joulepace.controller.worker_allocator import WorkerAllocator
from joulepace.learning.profiles import merge
from joulepace.wire.agent_messages import Refused
from joulepace.wire.codec import Message
from joulepace.wire.node_info import Reading
from joulepace.wire.pool_messages import Borrow, Lent, LentNodes, Profiles, Readings
from joulepace.wire.sockets import Listener


class PoolService:
    """The pool service is the controller's side of `Pool.connect`.

    A program's chunks go straight to its workers, so it knows nothing of the nodes but what the
    controller tells it. This class does the telling: how many workers the allocator has given it,
    where they are, and what power their nodes draw. It also stores the profiles of its loops.
    Only the main thread uses it.

    `on_borrow`, `on_time` and `refresh` return whether any node's orders may have changed.
    """

    def __init__(
        self,
        listener: Listener,
        fleet: Fleet,
        store: Store,
        allocator: WorkerAllocator,
        arbiter: Arbiter,
    ) -> None:
        self._listener = listener
        self._fleet = fleet
        self._store = store
        self._allocator = allocator
        self._arbiter = arbiter
        # What was last sent to each route, so that a change can be sent at once and only once.
        self._sent_lent: dict[bytes, Lent] = {}
        self._sent_nodes: dict[bytes, LentNodes] = {}

    @property
    def has_borrowers(self) -> bool:
        return bool(self._allocator.routes)

    def on_borrow(self, route: bytes, request: Borrow, now_s: float) -> bool:
        """Answer a program's request for workers."""
        has_changed = self._allocator.on_borrow(route, request, now_s)
        if has_changed:
            self._share()
            self._send_changed_nodes()
        self._send_lent(route, self._lent(route))
        return has_changed

    def on_time(self, now_s: float) -> bool:
        """Send each program a heartbeat, and take back the workers of those that have gone."""
        self._allocator.expire(now_s)
        self._sent_lent = {}
        for route in self._allocator.routes:
            if not self._send_lent(route, self._lent(route)):
                self._allocator.release(route)
        return self.refresh()

    def refresh(self) -> bool:
        """Update the programs after nodes have come or gone, or have reported on their workers."""
        has_changed = self._share()
        for route in self._allocator.routes:
            lent = self._lent(route)
            if lent != self._sent_lent.get(route):
                self._send_lent(route, lent)
        self._send_changed_nodes()
        return has_changed

    def on_report(self, node: Node, span_s: float) -> None:
        """Pass a node's power over the last `span_s` on to the programs that have workers there."""
        for route in self._allocator.borrowers_on(node.name):
            self._send_readings(route, [node], span_s)

    def on_profiles(self, route: bytes, message: Profiles) -> None:
        """Store the profiles that a program sends, and answer with all that the loop has."""
        answer: Message
        try:
            profiles = merge(self._store.load_profiles(message.loop), message.lessons)
            if message.lessons:
                self._store.save_profiles(message.loop, profiles)
            answer = Profiles(message.loop, tuple(profiles))
        except StoreError as error:
            answer = Refused(as_text(error))
        if not message.is_quiet:
            self._listener.send(route, answer)

    def _share(self) -> bool:
        offering = [node for node in self._fleet.online() if node.hello and node.hello.workers]
        return self._allocator.share(list(filter(self._arbiter.lends, offering)))

    def _reading(self, node: Node, span_s: float) -> Reading:
        """Return a node's latest reading, with only the loops' part if it has services too."""
        assert node.report
        reading = node.report.reading(node.name, span_s)
        # An agent of the first release cannot tell its workers' time from the rest.
        has_parts = self._arbiter.services_on(node.name) and node.report.workers_alive
        if not has_parts or reading.power_w is None:
            return reading
        share = node.split.power.get(LOOPS, 0.0) if node.split else 0.0
        return dataclasses.replace(reading, power_w=share * reading.power_w)

    def _lent(self, route: bytes) -> Lent:
        return self._allocator.answer(route, self._fleet.nodes, self._is_parked)

    def _is_parked(self, node: str) -> bool:
        planner = self._arbiter.planner
        return node in planner.spare or planner.is_off(node) or planner.is_booting(node)

    def _send_lent(self, route: bytes, lent: Lent) -> bool:
        self._sent_lent[route] = lent
        return self._listener.send(route, lent)

    def _send_changed_nodes(self) -> None:
        sent_before = self._sent_nodes
        self._sent_nodes = {}
        for route in self._allocator.routes:
            nodes = [self._fleet.nodes[name] for name in self._allocator.nodes_of(route)]
            message = LentNodes(tuple(self._arbiter.describe(node) for node in nodes))
            if message == sent_before.get(route):
                self._sent_nodes[route] = message
            elif self._listener.send(route, message):
                self._sent_nodes[route] = message
                # The last readings go along, so that even the briefest program has one.
                self._send_readings(route, nodes, 0.0)

    def _send_readings(self, route: bytes, nodes: Sequence[Node], span_s: float) -> None:
        readings = [self._reading(node, span_s) for node in nodes if node.report]
        self._listener.send(route, Readings(tuple(readings)))
