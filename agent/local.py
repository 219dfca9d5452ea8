"""The local agent reads the sensors and sets the frequencies for one local pool.

The pool starts it as `python -m joulepace.agent.local SOCKET ROOT WORKERS STEERS`. It is a process
of its own, so that the board is restored however the pool's program ends.
"""

import contextlib
import dataclasses
import logging
import os
import select
import socket
import sys
import time
from pathlib import Path

from joulepace.agent.ceiling import Ceiling
from joulepace.agent.lease import Lease
from joulepace.agent.machine import NODE_NAME, PACKET_BYTES, inspect_machine
from joulepace.agent.saved_settings import SavedSettings
from joulepace.agent.state_dir import cpufreq_lock, default_state_dir, digest
from joulepace.agent.telemetry import Telemetry
from joulepace.agent.watchdog import watched_lease
from joulepace.common.errors import JoulepaceError
from joulepace.common.files import state_home
from joulepace.common.process import Waker
from joulepace.common.schema import as_text
from joulepace.hal.board import Board
from joulepace.wire.agent_messages import Orders
from joulepace.wire.codec import decode, encode
from joulepace.wire.pool_messages import LentNodes, Readings
from joulepace.wire.timeouts import DEFAULT_TIMEOUTS

# The first reading waits for the sensors' first values, but not for longer than this.
WARM_UP_S = 1.0
WARM_UP_STEP_S = 0.02


class _LocalSession:
    """Applies a pool's orders and sends it readings. Without a lease, it only reads."""

    def __init__(
        self,
        link: socket.socket,
        telemetry: Telemetry,
        lease: Lease | None,
        expects_power: bool,
        now_s: float,
    ) -> None:
        self._link = link
        self._telemetry = telemetry
        self._lease = lease
        self._timeouts = DEFAULT_TIMEOUTS
        self._report_s = WARM_UP_STEP_S
        self._is_warm = not expects_power
        self._started_s = self._last_report_s = self._last_orders_s = now_s

    @property
    def report_due_s(self) -> float:
        return self._last_report_s + self._report_s

    def expire_lease(self, now_s: float) -> None:
        """Restore the board if the pool has been silent for too long."""
        is_silent = now_s - self._last_orders_s > self._timeouts.silence_s
        if self._lease and self._lease.needs_restore and is_silent:
            self._lease.release()

    def apply_orders(self, orders: Orders, now_s: float) -> None:
        self._last_orders_s = now_s
        self._timeouts = orders.timeouts
        self._report_s = orders.report_period_s
        if self._lease is None:
            return
        if orders.freqs_khz:
            self._lease.hold(orders.freqs_khz, orders.timeouts)
        else:
            self._lease.release()

    def send_reading(self, now_s: float) -> None:
        """Send the pool the power since the last call, once the sensors have warmed up."""
        if self._lease:
            report = self._telemetry.report(self._lease.held, self._lease.problems)
        else:
            report = self._telemetry.report(leased=False, problems=())
        reading = report.reading(NODE_NAME, now_s - self._last_report_s)
        self._last_report_s = now_s
        if reading.power_w or now_s - self._started_s > WARM_UP_S:
            self._is_warm = True
        if self._is_warm:
            # A program that is stopped reads nothing, and must not block the end of its lease.
            with contextlib.suppress(BlockingIOError):
                self._link.send(encode(Readings((reading,))), socket.MSG_DONTWAIT)


def _open_lease(board: Board, root: Path, stack: contextlib.ExitStack) -> Lease:
    """Lock the machine's frequency settings and start a watchdog, until `stack` is unwound."""
    stack.enter_context(cpufreq_lock(root))
    state_dir = state_home() / f"pool-{digest(root.resolve())}"
    # A lease would take the ceiling for the user's own limit, and might raise it to find out.
    if Ceiling.of_machine(board.clusters, root, default_state_dir(root)).is_set():
        raise JoulepaceError("a power limit stands on this board; lift it with `joulepace restore`")
    state_dir.mkdir(parents=True, exist_ok=True)
    saved = SavedSettings.of_machine(root, state_dir)
    return stack.enter_context(watched_lease(board.clusters, saved, lambda: cpufreq_lock(root)))


def _serve(link: socket.socket, root: Path, workers: int, steers: bool) -> None:
    """Run until the pool closes the link, its program ends or a stop signal arrives."""
    parent_pid = os.getppid()
    board, node, _ = inspect_machine(root, workers)
    with contextlib.ExitStack() as stack:
        waker = stack.enter_context(contextlib.closing(Waker()))
        waker.catch_stop_signals()
        lease = None
        if steers and not node.refusal:
            try:
                lease = _open_lease(board, root, stack)
            except (JoulepaceError, OSError) as error:
                node = dataclasses.replace(node, refusal=as_text(f"{error}, or use Pool.connect"))
        telemetry = Telemetry(board)
        stack.enter_context(telemetry.sampling())
        link.send(encode(LentNodes((node,))))
        session = _LocalSession(link, telemetry, lease, node.basis is not None, time.monotonic())
        # The parent is checked too, since a child that the program has forked keeps the link open.
        while not waker.stopping and os.getppid() == parent_pid:
            wait_s = max(0.0, session.report_due_s - time.monotonic())
            readable, _, _ = select.select([link.fileno(), waker.fileno()], [], [], wait_s)
            now_s = time.monotonic()
            session.expire_lease(now_s)
            if link.fileno() not in readable:
                session.send_reading(now_s)
                continue
            packet = link.recv(PACKET_BYTES)
            if not packet:
                return
            orders = decode(packet, [Orders])
            assert isinstance(orders, Orders)
            session.apply_orders(orders, now_s)


def main() -> None:
    """Serve the pool whose socket and settings are on the command line."""
    # Problems go to the pool in the readings, so they need no log.
    logging.disable()
    descriptor, root, workers, steers = sys.argv[1:]
    with socket.socket(fileno=int(descriptor)) as link, contextlib.suppress(ConnectionError):
        _serve(link, Path(root), int(workers), steers == "True")


if __name__ == "__main__":
    main()
