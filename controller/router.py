"""The controller's side of the control protocol: who may say what, and what is answered."""

import dataclasses
import logging
from collections.abc import Sequence

from joulepace.controller.fleet import Fleet, Node, RefusalError
from joulepace.controller.pool_service import PoolService
from joulepace.controller.problems import Problems
from joulepace.controller.service import Service
from joulepace.wire.agent_messages import (
    Goodbye,
    Hello,
    Orders,
    Refused,
    Rejoin,
    Report,
)
from joulepace.wire.job_messages import Collect, Discard, JobRequest, Submit
from joulepace.wire.pool_messages import Borrow, Profiles
from joulepace.wire.sockets import Envelope, Listener
from joulepace.wire.status import Status, StatusQuery
from joulepace.wire.timeouts import Timeouts

log = logging.getLogger(__name__)

ACCEPTED = (Report, Hello, Goodbye, StatusQuery, Borrow, Profiles, Submit, Collect, Discard)
# A greeting from a server with 1,024 cpufreq policies takes about 400 kB.
MAX_MESSAGE_BYTES = 1 << 20


class Router:
    def __init__(
        self,
        listener: Listener,
        fleet: Fleet,
        services: Sequence[Service],
        desk: PoolService,
        timeouts: Timeouts,
    ) -> None:
        self._timeouts = timeouts
        self._problems = Problems("controller")
        self.note = self._problems.note
        self._listener = listener
        self._fleet = fleet
        self._services = services
        self._desk = desk
        self._service_of = {node.name: each for each in services for node in each.nodes}

    def on_message(self, envelope: Envelope, now_s: float) -> None:
        message, route = envelope.message, envelope.route
        node = self._fleet.find(route)
        if reason := _forbidden(envelope):
            self._listener.drop("unauthorised", reason)
            self._listener.send(route, Refused(reason))
        elif isinstance(message, StatusQuery):
            self._listener.send(route, self.status())
        elif isinstance(message, Borrow):
            self._order_all_if(self._desk.on_borrow(route, message, now_s), now_s)
        elif isinstance(message, Profiles):
            self._desk.on_lessons(route, message)
        elif isinstance(message, JobRequest):
            self._desk.on_run(route, message)
        elif isinstance(message, Hello):
            self._greet(route, message, now_s)
        elif node is None:
            self._listener.send(route, Rejoin())
        elif isinstance(message, Report):
            self._take_report(node, message, now_s)
        else:
            log.info("%s left", node.name)
            self._fleet.part(node)

    def on_time(self, now_s: float) -> None:
        self._order_all_if(self._desk.on_time(now_s), now_s)

    def steer(self, service: Service, now_s: float) -> None:
        """Pass a service's new frequency on at once."""
        for node in service.nodes:
            self._order(node, now_s)

    def release_all(self) -> None:
        for node in self._fleet.online():
            if node.route:
                self._listener.send(
                    node.route, Orders(None, self._timeouts.heartbeat_s, timeouts=self._timeouts)
                )

    def _greet(self, route: bytes, hello: Hello, now_s: float) -> None:
        # An agent that started before us has several greetings queued.
        repeated = (known := self._fleet.find(route)) and known.hello == hello
        try:
            node = self._fleet.greet(route, hello, now_s)
        except RefusalError as refusal:
            self._listener.drop("refused", refusal)
            self._listener.send(route, Refused(str(refusal)))
            return
        if not repeated:
            log.info("%s joined: %s", node.name, hello.board)
        if service := self._service_of.get(node.name):
            service.on_joined(node)
        if hello.workers:
            self._order_all_if(self._desk.refresh(), now_s)
        self._order(node, now_s)

    def _take_report(self, node: Node, report: Report, now_s: float) -> None:
        if not len(report.freqs_khz) == len(report.utilisation) == len(node.clusters):
            self._listener.drop("malformed", f"{node.name} did not report once for each cluster")
            return
        has_news = report.loans != (node.report.loans if node.report else ())
        span_s = now_s - node.heard_s
        self._fleet.record(node, report, now_s)
        self._desk.on_report(node, span_s)
        if has_news:
            self._order_all_if(self._desk.refresh(), now_s)
        self._order(node, now_s)

    def _order_all_if(self, has_changed: bool, now_s: float) -> None:
        for node in self._fleet.online() if has_changed else ():
            self._order(node, now_s)

    def _order(self, node: Node, now_s: float) -> None:
        service = self._service_of.get(node.name)
        orders = service.orders_for(node) if service else self._desk.claims.orders_for(node, now_s)
        heartbeat_s = self._timeouts.heartbeat_s
        report_s = min(orders.report_s, heartbeat_s)
        orders = dataclasses.replace(orders, report_s=report_s, timeouts=self._timeouts)
        if node.hello and node.hello.workers:
            orders = dataclasses.replace(orders, loans=self._desk.loans_for(node, now_s))
        is_due = orders != node.orders or now_s - node.ordered_s >= heartbeat_s / 2
        if node.route and is_due and self._listener.send(node.route, orders):
            node.orders, node.ordered_s = orders, now_s

    def status(self) -> Status:
        names = {node: service.config.name for node, service in self._service_of.items()}
        return Status(
            nodes=tuple(
                node.status(names.get(name), self._fleet.ledger)
                for name, node in sorted(self._fleet.nodes.items())
            ),
            services=tuple(service.status() for service in self._services),
            dropped_messages=dict(self._listener.dropped),
            problems=self._problems.listed(),
            runs=self._desk.runs.statuses(),
        )


def _forbidden(envelope: Envelope) -> str | None:
    message, peer = envelope.message, envelope.peer
    if peer is None:
        return None
    if isinstance(message, StatusQuery):
        if peer.role == "agent":
            return f"{peer.name} is an agent's key, and status takes a viewer's or a client's"
    elif isinstance(message, Borrow | Profiles | JobRequest):
        if peer.role not in ("client", "controller"):
            return f"{peer.name} has the role {peer.role}, and running loops takes a client's key"
    elif peer.role != "agent":
        return f"{peer.name} is a {peer.role}'s key, and only an agent's may join"
    elif isinstance(message, Hello) and message.name != peer.name:
        return f"the key of {peer.name} cannot be used under the name {message.name}"
    return None
