"""The agent's side of the control protocol."""

import dataclasses
import logging

from joulepace.agent.lease import Lease
from joulepace.agent.telemetry import Telemetry
from joulepace.agent.worker_supervisor import WorkerSupervisor
from joulepace.wire.agent_messages import Hello, Orders, Refused, Rejoin, Report
from joulepace.wire.codec import Message
from joulepace.wire.sockets import Connection
from joulepace.wire.timeouts import DEFAULT_TIMEOUTS

log = logging.getLogger(__name__)

# The messages that an agent takes from a controller.
ACCEPTED = (Orders, Rejoin, Refused)


class Session:
    """An agent's conversation with its controller: it joins, applies orders and sends reports.

    It also decides when the lease lapses. The time and the connection are passed in, so that the
    protocol can be tested without sockets or waiting. There are two states:

        State    It sends                    It changes state on
        joining  `Hello`, every heartbeat    valid `Orders`
        joined   `Report`, as orders ask     `Rejoin`, `Refused`, or `silence_s` without a message

    The lease does not depend on the state, so it survives a quick restart of the controller. Only
    valid orders renew it. It ends `silence_s` after the last of them, or at once on `Refused` or on
    orders without frequencies.

    The timeouts are those of the last valid orders, and the defaults before the first.
    """

    def __init__(
        self,
        hello: Hello,
        link: Connection,
        lease: Lease,
        telemetry: Telemetry,
        supervisor: WorkerSupervisor,
        now_s: float,
    ) -> None:
        self._hello = hello
        self._link = link
        self._lease = lease
        self._telemetry = telemetry
        self._supervisor = supervisor
        # The orders in force, which are None while joining.
        self._orders: Orders | None = None
        self._timeouts = DEFAULT_TIMEOUTS
        self._last_message_s = self._last_orders_s = self._send_due_s = now_s
        self._last_warning = ""

    def on_message(self, message: Message, now_s: float) -> None:
        """Handle one of the `ACCEPTED` messages."""
        # After a freeze, what waits in the queue may be from a controller that is long gone.
        if now_s - self._last_message_s >= self._timeouts.silence_s + self._timeouts.heartbeat_s:
            return
        self._expire_lease(now_s)
        self._last_message_s = now_s
        if isinstance(message, Orders):
            self._apply_orders(message, now_s)
        elif isinstance(message, Refused):
            self._orders = None
            self._lease.release()
            self._supervisor.close()
            self.warn_once(f"the controller refuses us: {message.reason}")
        elif self._orders:
            # The message is `Rejoin`.
            self._orders = None
            self._send_due_s = now_s

    def on_time(self, now_s: float) -> float:
        """Do what is due, and return the time at which to call again."""
        self._expire_lease(now_s)
        if now_s - self._last_message_s >= self._timeouts.silence_s:
            self.warn_once(self._link.no_answer_advice())
            self._link.rebuild()
            self._orders = None
            self._last_message_s = self._send_due_s = now_s
        has_worker_news = self._supervisor.poll(now_s)
        if has_worker_news or now_s >= self._send_due_s:
            if self._orders:
                self._link.send(self._report())
                self._send_due_s = now_s + self._orders.report_period_s
            else:
                self._link.send(self._hello)
                self._send_due_s = now_s + self._timeouts.heartbeat_s
        return self._send_due_s

    def warn_once(self, warning: str) -> None:
        """Log a warning, unless it repeats the last one."""
        if warning != self._last_warning:
            log.warning("%s", warning)
        self._last_warning = warning

    def _report(self) -> Report:
        rule = self._lease.take_rule_summary()
        return dataclasses.replace(
            self._telemetry.report(self._lease.held, [*self._lease.problems, *rule.problems]),
            loans=self._supervisor.reports(),
            run_queue=rule.run_queue,
            mean_khz=rule.mean_khz,
            cap_khz=rule.cap_khz,
        )

    def _expire_lease(self, now_s: float) -> None:
        if self._lease.needs_restore and now_s - self._last_orders_s >= self._timeouts.silence_s:
            was_held = self._lease.held
            self._lease.release()
            if was_held:
                log.warning("the lease has lapsed; restoring the original settings")

    def _apply_orders(self, orders: Orders, now_s: float) -> None:
        if orders.freqs_khz is None:
            self._lease.release()
        elif len(orders.freqs_khz) == len(self._hello.clusters):
            self._lease.hold(orders.freqs_khz, orders.timeouts, orders.rule, orders.rule_freqs_khz)
        else:
            self.warn_once("ignoring orders that do not have one frequency for each cluster")
            return
        if orders.loans is not None:
            self._supervisor.assign(orders.loans, orders.timeouts)
        if self._orders is None:
            log.info("joined %s as %s", self._link.endpoint, self._hello.name)
            self._last_warning = ""
        # New orders are answered at once, so that the controller learns what really runs.
        if orders != self._orders:
            self._send_due_s = now_s
        self._orders = orders
        self._timeouts = orders.timeouts
        self._last_orders_s = now_s
