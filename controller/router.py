"""Checks who may send each control message, and passes it to its handler."""

import logging
from collections.abc import Iterable

from joulepace.controller.arbiter import Arbiter
from joulepace.controller.fleet import Fleet, RefusalError
from joulepace.controller.jobs import JobQueue
from joulepace.controller.node import Node
from joulepace.controller.pool_service import PoolService
from joulepace.controller.service_set import ServiceSet
from joulepace.controller.status import StatusReporter
from joulepace.wire.agent_messages import Goodbye, Hello, Refused, Rejoin, Report
from joulepace.wire.job_messages import Collect, Discard, JobRequest, Submit
from joulepace.wire.pool_messages import Borrow, Profiles
from joulepace.wire.sockets import Envelope, Listener
from joulepace.wire.status import Forget, StatusQuery

log = logging.getLogger(__name__)

ACCEPTED = (Report, Hello, Goodbye, StatusQuery, Forget, Borrow, Profiles, Submit, Collect, Discard)
# A `Hello` from a server with 1,024 cpufreq policies takes about 400 kB.
MAX_MESSAGE_BYTES = 1 << 20


class Router:
    """The router is the controller's end of the control protocol.

    Agents, programs and commands all share one socket. The router refuses a message whose key has
    the wrong role, passes any other to its handler, and delivers the arbiter's orders. It decides
    nothing about a node itself. Only the main thread uses it.
    """

    def __init__(
        self,
        listener: Listener,
        fleet: Fleet,
        services: ServiceSet,
        arbiter: Arbiter,
        pool_service: PoolService,
        jobs: JobQueue,
        reporter: StatusReporter,
    ) -> None:
        self._listener = listener
        self._fleet = fleet
        self._services = services
        self._arbiter = arbiter
        self._pool_service = pool_service
        self._jobs = jobs
        self._reporter = reporter

    def on_message(self, envelope: Envelope, now_s: float) -> None:
        """Handle one message, and send whatever it calls for."""
        message, route = envelope.message, envelope.route
        node = self._fleet.find(route)
        if reason := _why_forbidden(envelope):
            self._refuse(route, "unauthorised", reason)
        elif isinstance(message, StatusQuery):
            # A large fleet's status takes long, and many may ask for it at once.
            self.renew_paced(now_s)
            self._listener.send(route, self._reporter.recent_status(now_s))
        elif isinstance(message, Forget):
            self._on_forget(route, message.node, now_s)
        elif isinstance(message, Borrow):
            if self._pool_service.on_borrow(route, message, now_s):
                self.send_orders(self._fleet.online(), now_s)
        elif isinstance(message, Profiles):
            self._pool_service.on_profiles(route, message)
        elif isinstance(message, JobRequest):
            self._listener.send(route, self._jobs.answer(message))
        elif isinstance(message, Hello):
            self._on_hello(route, message, now_s)
        elif node is None:
            self._listener.send(route, Rejoin())
        elif isinstance(message, Report):
            self._on_report(node, message, now_s)
        else:
            log.info("%s left", node.name)
            self._fleet.set_offline(node)
            self._services.on_left(node)

    def on_heartbeat(self, now_s: float, backlog_s: float = 0.0) -> None:
        """Drop the agents and programs that have fallen silent, and look after the jobs.

        The reports of the last `backlog_s` may still wait to be read, so that is no silence.
        """
        for node in self._fleet.expire(now_s - backlog_s):
            log.warning("%s has fallen silent", node.name)
            self._services.on_left(node)
        self._arbiter.set_fleet_size(len(self._fleet.nodes))
        self._jobs.poll()
        if self._pool_service.on_time(now_s):
            self.send_orders(self._fleet.online(), now_s)

    def renew_paced(self, now_s: float, is_early: bool = False) -> None:
        """Repeat the orders that are due, or half due, where reports do not prompt that."""
        due_s = now_s - self._arbiter.renewal_s / (2 if is_early else 1)
        due = [node for node in self._fleet.online() if node.ordered_s <= due_s and node.pace_s]
        self.send_orders(due, now_s, even_if_same=True)

    def send_orders(self, nodes: Iterable[Node], now_s: float, even_if_same: bool = False) -> None:
        """Send each node its orders, if they have changed or are due as a heartbeat."""
        for node in nodes:
            if node.route is None:
                continue
            orders = self._arbiter.orders_for(node, now_s)
            # Reports prompt the orders and do not come on the dot, so half a heartbeat is enough.
            is_due = now_s - node.ordered_s >= (orders.pace_s or orders.timeouts.heartbeat_s / 2)
            is_wanted = even_if_same or is_due or orders != node.orders
            if is_wanted and self._listener.send(node.route, orders):
                node.record_orders(orders, now_s)

    def release_all(self) -> None:
        """Give every node back to its own governor."""
        for node in self._fleet.online():
            if node.route:
                self._listener.send(node.route, self._arbiter.release_orders(node))

    def _on_hello(self, route: bytes, hello: Hello, now_s: float) -> None:
        # An agent that started before the controller has several of these queued.
        known = self._fleet.find(route)
        is_repeat = known is not None and known.hello == hello
        if known and is_repeat and known.pace_s:
            # Its orders are on their way, and will be repeated in any case.
            return
        try:
            node = self._fleet.greet(route, hello, now_s)
        except RefusalError as refusal:
            self._refuse(route, "refused", str(refusal))
            return
        if not is_repeat:
            log.info("%s joined: %s", node.name, hello.board)
        self._arbiter.set_fleet_size(len(self._fleet.nodes))
        self._services.on_joined(node)
        if hello.workers and self._pool_service.has_borrowers:
            self._refresh_loans_soon(now_s)
        self.send_orders([node], now_s)

    def _on_forget(self, route: bytes, name: str, now_s: float) -> None:
        # A node that has only just left may still be on loan, and a loan needs its node.
        self._refresh_loans(now_s)
        try:
            self._services.forget(name)
        except RefusalError as refusal:
            self._listener.send(route, Refused(str(refusal)))
            return
        log.info("%s is forgotten", name)
        self._listener.send(route, self._reporter.status(now_s))

    def _on_report(self, node: Node, report: Report, now_s: float) -> None:
        if not len(report.freqs_khz) == len(report.utilisation) == len(node.clusters):
            self._listener.drop("malformed", f"{node.name} did not report once for each cluster")
            return
        loans_before = node.report.loans if node.report else ()
        span_s = now_s - node.last_seen_s
        self._fleet.record(node, report, now_s)
        if split := self._arbiter.split(node):
            node.record_split(split)
        self._pool_service.on_report(node, span_s)
        if report.loans != loans_before:
            self._refresh_loans_soon(now_s)
        if not node.pace_s:
            self.send_orders([node], now_s)

    def _refresh_loans_soon(self, now_s: float) -> None:
        # Sharing visits every node, so a large fleet leaves it to the next heartbeat.
        if not self._arbiter.pace_s:
            self._refresh_loans(now_s)

    def _refresh_loans(self, now_s: float) -> None:
        """Share the workers anew, and send the orders that this changes."""
        if self._pool_service.refresh():
            self.send_orders(self._fleet.online(), now_s)

    def _refuse(self, route: bytes, counted_as: str, reason: str) -> None:
        self._listener.drop(counted_as, reason)
        self._listener.send(route, Refused(reason))


def _why_forbidden(envelope: Envelope) -> str | None:
    """Return why the sender's key may not send this message. Without keys, anyone may."""
    message, peer = envelope.message, envelope.peer
    if peer is None:
        return None
    if isinstance(message, StatusQuery):
        if peer.role == "agent":
            return f"{peer.name} is an agent's key, and status takes a viewer's or a client's"
    elif isinstance(message, Borrow | Profiles | JobRequest | Forget):
        if peer.role not in ("client", "controller"):
            action = "forgetting a node" if isinstance(message, Forget) else "running loops"
            return f"{peer.name} has the role {peer.role}, and {action} takes a client's key"
    elif peer.role != "agent":
        return f"{peer.name} is a {peer.role}'s key, and only an agent's may join"
    elif isinstance(message, Hello) and message.name != peer.name:
        return f"the key of {peer.name} cannot be used under the name {message.name}"
    return None
