"""The agent's side of the control protocol. The clock and the link are passed in."""

import dataclasses
import logging

from joulepace.agent.lease import Lease
from joulepace.agent.telemetry import Telemetry
from joulepace.agent.worker_supervisor import WorkerSupervisor
from joulepace.wire.agent_messages import HEARTBEAT_S, SILENCE_S, Hello, Orders, Refused, Rejoin
from joulepace.wire.codec import Message
from joulepace.wire.sockets import Connection

log = logging.getLogger(__name__)

ACCEPTED = (Orders, Rejoin, Refused)


class Session:
    def __init__(
        self,
        hello: Hello,
        link: Connection,
        lease: Lease,
        telemetry: Telemetry,
        loans: WorkerSupervisor,
        now_s: float,
    ) -> None:
        self._hello = hello
        self._link = link
        self._lease = lease
        self._telemetry = telemetry
        self._loans = loans
        # None until the controller has accepted us.
        self._orders: Orders | None = None
        self._heard_s = self._ordered_s = self._send_due_s = now_s
        self._complaint = ""

    def on_message(self, message: Message, now_s: float) -> None:
        # After a freeze, what waits in the queue may be from a controller that is long gone.
        if now_s - self._heard_s >= SILENCE_S + HEARTBEAT_S:
            return
        self._end_lapsed_lease(now_s)
        self._heard_s = now_s
        if isinstance(message, Orders):
            self._obey(message, now_s)
        elif isinstance(message, Refused):
            self._orders = None
            self._lease.release()
            self._loans.close()
            self.complain(f"the controller refuses us: {message.reason}")
        elif self._orders:
            self._orders = None
            self._send_due_s = now_s

    def on_time(self, now_s: float) -> float:
        """Do what is due, and return the time at which to call again."""
        self._end_lapsed_lease(now_s)
        if now_s - self._heard_s >= SILENCE_S:
            self.complain(self._link.no_answer_advice())
            self._link.rebuild()
            self._orders = None
            self._heard_s = self._send_due_s = now_s
        if self._loans.tend(now_s) or now_s >= self._send_due_s:
            if self._orders:
                report = self._telemetry.report(self._lease.held, self._lease.problems)
                self._link.send(dataclasses.replace(report, loans=self._loans.reports()))
            else:
                self._link.send(self._hello)
            self._send_due_s = now_s + (self._orders.report_s if self._orders else HEARTBEAT_S)
        return self._send_due_s

    def complain(self, complaint: str) -> None:
        if complaint != self._complaint:
            log.warning("%s", complaint)
        self._complaint = complaint

    def _end_lapsed_lease(self, now_s: float) -> None:
        if self._lease.owes and now_s - self._ordered_s >= SILENCE_S:
            was_held = self._lease.held
            self._lease.release()
            if was_held:
                log.warning("the lease has lapsed; restoring the original settings")

    def _obey(self, orders: Orders, now_s: float) -> None:
        if orders.freqs_khz is None:
            self._lease.release()
        elif len(orders.freqs_khz) == len(self._hello.clusters):
            self._lease.hold(orders.freqs_khz)
        else:
            self.complain("ignoring orders that do not have one frequency for each cluster")
            return
        if orders.loans is not None:
            self._loans.obey(orders.loans)
        if self._orders is None:
            log.info("joined %s as %s", self._link.endpoint, self._hello.name)
            self._complaint = ""
        # The controller learns at once what really runs.
        if orders != self._orders:
            self._send_due_s = now_s
        self._orders = orders
        self._ordered_s = now_s
