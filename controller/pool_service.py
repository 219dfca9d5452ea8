"""The controller's service to loops: it lends nodes, keeps lessons and holds runs."""

from collections.abc import Sequence

from joulepace.common.errors import JoulepaceError
from joulepace.common.schema import as_text
from joulepace.controller.arbiter import Claims
from joulepace.controller.fleet import Fleet, Node
from joulepace.controller.jobs import JobQueue
from joulepace.controller.store.database import Store, StoreError
from joulepace.controller.worker_allocator import WorkerAllocator
from joulepace.learning.profiles import merge
from joulepace.wire.agent_messages import Refused
from joulepace.wire.codec import Message
from joulepace.wire.job_messages import JobRequest
from joulepace.wire.pool_messages import Borrow, Lent, LentNodes, Loan, Profiles, Readings
from joulepace.wire.sockets import Listener
from joulepace.wire.timeouts import Timeouts


class PoolService:
    def __init__(
        self,
        listener: Listener,
        fleet: Fleet,
        store: Store,
        runs: JobQueue,
        lender: WorkerAllocator,
        claims: Claims,
        timeouts: Timeouts,
        now_s: float,
    ) -> None:
        self.runs = runs
        self._listener = listener
        self._fleet = fleet
        self._store = store
        self._lender = lender
        self.claims = claims
        # After a restart, agents keep their workers until the programs have called in again.
        self._sure_s = now_s + timeouts.silence_s + 3 * timeouts.heartbeat_s
        self._told: dict[bytes, Lent] = {}
        self._told_nodes: dict[bytes, LentNodes] = {}

    def loans_for(self, node: Node, now_s: float) -> tuple[Loan, ...] | None:
        return self._lender.loans_for(node.name) or (None if now_s < self._sure_s else ())

    def on_borrow(self, route: bytes, wish: Borrow, now_s: float) -> bool:
        """Returns whether the agents' orders may have changed, as do `refresh` and `on_time`."""
        is_news = self._lender.on_borrow(route, wish, now_s)
        if is_news:
            self._sure_s = 0.0
            self._lender.share(self._fleet.online())
            self._tell_nodes()
        self._tell(route)
        return is_news

    def refresh(self) -> bool:
        """Nodes have come or gone, or have told of their workers."""
        is_news = self._lender.share(self._fleet.online())
        for route in self._lender.routes:
            if self._lender.answer(route, self._fleet.nodes) != self._told.get(route):
                self._tell(route)
        self._tell_nodes()
        return is_news

    def on_report(self, node: Node, span_s: float) -> None:
        for route in self._lender.holders(node.name):
            self._pass_on(route, [node], span_s)

    def on_time(self, now_s: float) -> bool:
        self.runs.tend()
        self._lender.expire(now_s)
        self._told = {}
        for route in self._lender.routes:
            if not self._tell(route):
                self._lender.release(route)
        return self.refresh()

    def on_lessons(self, route: bytes, message: Profiles) -> None:
        answer: Message
        try:
            lessons = merge(self._store.load_profiles(message.loop), message.lessons)
            if message.lessons:
                self._store.save_profiles(message.loop, lessons)
            answer = Profiles(message.loop, tuple(lessons))
        except StoreError as error:
            answer = Refused(as_text(error))
        if not message.is_quiet:
            self._listener.send(route, answer)

    def on_run(self, route: bytes, request: JobRequest) -> None:
        has_workers = any(node.hello and node.hello.workers for node in self._fleet.online())
        try:
            self._listener.send(route, self.runs.answer(request, has_workers))
        except (JoulepaceError, OSError) as error:
            self._listener.send(route, Refused(as_text(error)))

    def _tell(self, route: bytes) -> bool:
        self._told[route] = self._lender.answer(route, self._fleet.nodes)
        return self._listener.send(route, self._told[route])

    def _tell_nodes(self) -> None:
        told, self._told_nodes = self._told_nodes, {}
        for route in self._lender.routes:
            nodes = [self._fleet.nodes[name] for name in self._lender.nodes_of(route)]
            news = LentNodes(tuple(self.claims.describe(node) for node in nodes))
            if news == told.get(route):
                self._told_nodes[route] = news
            elif self._listener.send(route, news):
                self._told_nodes[route] = news
                # So that even the briefest program has a reading.
                self._pass_on(route, nodes, 0.0)

    def _pass_on(self, route: bytes, nodes: Sequence[Node], span_s: float) -> None:
        readings = [node.report.reading(node.name, span_s) for node in nodes if node.report]
        self._listener.send(route, Readings(tuple(readings)))
