"""A local pool's link to the sensors and the clocks of its own machine."""

import contextlib
import functools
import os
import select
import socket
import subprocess
import sys
import threading
from pathlib import Path
from typing import NamedTuple

from joulepace.agent.machine import NODE_NAME, PACKET_BYTES, inspect_machine
from joulepace.common.interrupts import uninterrupted
from joulepace.common.process import Waker
from joulepace.pool.energy.node_link import NodeLink, NodeListener
from joulepace.wire.agent_messages import Orders
from joulepace.wire.codec import decode, encode
from joulepace.wire.node_info import LentNode
from joulepace.wire.pool_messages import LENT_REPORT_S, STEERED_REPORT_S, LentNodes, Readings
from joulepace.wire.timeouts import DEFAULT_TIMEOUTS
from joulepace.worker.affinity import Affinity

# Tests replace these two, so that they never steer the real machine or wait for a long lease.
ROOT = Path("/")
TIMEOUTS = DEFAULT_TIMEOUTS

START_TIMEOUT_S = 30.0
EXIT_TIMEOUT_S = 5.0


class _Inspection(NamedTuple):
    node: LentNode
    affinities: list[Affinity]
    # Why energy is unknown, if the node turns out to have no readings.
    why_unmetered: str


@functools.cache
def _inspect(root: Path, workers: int) -> _Inspection:
    board, node, affinities = inspect_machine(root, workers)
    why = next(map(str, board.power_problems), "this board's meter is read by another machine")
    return _Inspection(node, affinities, why)


class LocalAgent(NodeLink):
    """Runs `agent/local.py` as a child process, and passes messages between it and the pool.

    The agent is a process of its own so that the board is restored however the program ends.
    """

    def __init__(self, workers: int, steers: bool) -> None:
        """Inspect the machine. With `steers`, the pool will want to set its frequencies."""
        self._node, affinities, self._why_unmetered = _inspect(ROOT, workers)
        self._workers = workers
        self._steers = steers
        # Among unlike cores, a worker must stay on one kind for its speed to be learned.
        self.affinities = affinities if steers and len(self._node.hardware.kinds) > 1 else []
        self._cleanup = contextlib.ExitStack()
        self._waker: Waker | None = None

    def start(self, listener: NodeListener) -> None:
        node = self._node
        will_steer = self._steers and not node.refusal
        if not node.basis and not will_steer:
            refusal = node.refusal if self._steers else None
            listener.on_no_readings(refusal or self._why_unmetered)
            return
        connection = self._start_process()
        has_node = _receive(connection, listener, START_TIMEOUT_S)
        has_first_reading = has_node and _receive(connection, listener, START_TIMEOUT_S)
        if not has_first_reading:
            listener.on_no_readings("the process that reads this machine's sensors did not start")
            return
        self._waker = self._cleanup.enter_context(contextlib.closing(Waker()))
        thread = threading.Thread(
            target=self._pass_on,
            args=(connection, self._waker, listener),
            name="joulepace",
            daemon=True,
        )
        thread.start()
        self._cleanup.callback(_stop_thread, thread, self._waker)

    def wake(self) -> None:
        if self._waker:
            self._waker.wake()

    def close(self) -> None:
        self._cleanup.close()

    @uninterrupted
    def _start_process(self) -> socket.socket:
        connection, agents_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._cleanup.enter_context(connection)
        arguments = [agents_end.fileno(), ROOT, self._workers, self._steers]
        with agents_end:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "joulepace.agent.local", *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[agents_end.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)},
                # Ctrl-C and Ctrl-Z must leave it able to restore the board.
                start_new_session=True,
            )
        self._cleanup.callback(_stop_process, process, connection)
        return connection

    def _pass_on(self, connection: socket.socket, waker: Waker, listener: NodeListener) -> None:
        report_s = STEERED_REPORT_S if self._steers else LENT_REPORT_S
        with contextlib.suppress(OSError):
            while not waker.stopping:
                by_kind = listener.freqs_khz().get(NODE_NAME)
                by_cluster = self._node.hardware.spread(by_kind) if by_kind else None
                connection.send(encode(Orders(by_cluster, report_s, timeouts=TIMEOUTS)))
                readable = _wait([connection.fileno(), waker.fileno()], TIMEOUTS.heartbeat_s)
                waker.clear()
                if connection.fileno() in readable and not _receive(connection, listener, 0.0):
                    return


def _wait(descriptors: list[int], timeout_s: float) -> list[int]:
    """Return the descriptors that are readable, after waiting up to `timeout_s` for one."""
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poll.poll(timeout_s * 1000)]


def _receive(connection: socket.socket, listener: NodeListener, timeout_s: float) -> bool:
    """Pass one message to the listener, or return False if the agent is silent or gone."""
    if not _wait([connection.fileno()], timeout_s):
        return False
    packet = connection.recv(PACKET_BYTES)
    if packet:
        listener.on_message(decode(packet, [LentNodes, Readings]))
    return bool(packet)


def _stop_thread(thread: threading.Thread, waker: Waker) -> None:
    waker.stop()
    # The garbage collector may close a pool in any thread.
    if thread is not threading.current_thread():
        thread.join(EXIT_TIMEOUT_S)


def _stop_process(process: subprocess.Popen[bytes], connection: socket.socket) -> None:
    """Ask the agent to end. It is never killed, since it may still be restoring the board."""
    connection.shutdown(socket.SHUT_RDWR)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(EXIT_TIMEOUT_S)
