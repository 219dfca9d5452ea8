"""A local pool's link to the sensors and the clocks of its own machine."""

import contextlib
import functools
import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

from joulepace.agent import local as companion
from joulepace.common.process import Waker
from joulepace.pool.energy.manager import EnergyManager
from joulepace.wire.agent_messages import HEARTBEAT_S, Orders
from joulepace.wire.codec import decode, encode
from joulepace.wire.node_info import LentNode
from joulepace.wire.pool_messages import LENT_REPORT_S, STEERED_REPORT_S, LentNodes, Readings
from joulepace.wire.sockets import poll
from joulepace.worker.affinity import Affinity

ROOT = Path("/")
START_S = 30.0
EXIT_S = 5.0


@functools.cache
def _survey(root: Path, workers: int) -> tuple[LentNode, list[Affinity], str]:
    board, node, homes = companion.inspect_machine(root, workers)
    why = next(map(str, board.power_problems), "this board's meter is read by another machine")
    return node, homes, why


class LocalAgent:
    def __init__(self, workers: int, steers: bool) -> None:
        self._node, homes, self._why_unknown = _survey(ROOT, workers)
        self._workers, self._steers = workers, steers
        # Among unlike cores, a worker must stay on one kind for its speed to be learned.
        self.homes = homes if steers and len(self._node.hardware.kinds) > 1 else []

    def attend(self, steward: EnergyManager, cleanup: contextlib.ExitStack) -> None:
        """Keep the steward informed, and obey it, until `cleanup` is unwound."""
        node = self._node
        if not node.basis and not (self._steers and not node.refusal):
            steward.do_without(node.refusal if self._steers and node.refusal else self._why_unknown)
            return
        link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        cleanup.enter_context(link)
        words = [theirs.fileno(), ROOT, self._workers, self._steers]
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", companion.__name__, *map(str, words)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(each or "." for each in sys.path)},
                # Ctrl-C and Ctrl-Z must leave it able to restore the board.
                start_new_session=True,
            )
        cleanup.callback(_end, process, link)
        # The node, and then the first reading.
        if not all(poll([link.fileno()], START_S) and _hear(link, steward) for _ in "12"):
            steward.do_without("the process that reads this machine's sensors did not start")
            return
        waker = cleanup.enter_context(contextlib.closing(Waker()))
        steward.on_new_freqs = waker.wake
        thread = threading.Thread(
            target=self._relay, args=(link, waker, steward), name="joulepace", daemon=True
        )
        thread.start()
        cleanup.callback(_stop, thread, waker)

    def _relay(self, link: socket.socket, waker: Waker, steward: EnergyManager) -> None:
        report_s = STEERED_REPORT_S if self._steers else LENT_REPORT_S
        with contextlib.suppress(OSError):
            while not waker.stopping:
                wish = steward.freqs_khz().get(companion.NODE_NAME)
                link.send(encode(Orders(wish and self._node.hardware.spread(wish), report_s)))
                ready = poll([link.fileno(), waker.fileno()], HEARTBEAT_S)
                waker.clear()
                if link.fileno() in ready and not _hear(link, steward):
                    return


def _hear(link: socket.socket, steward: EnergyManager) -> bool:
    """False if the companion has gone."""
    if not (packet := link.recv(companion.PACKET_BYTES)):
        return False
    steward.hear(decode(packet, [LentNodes, Readings]))
    return True


def _stop(thread: threading.Thread, waker: Waker) -> None:
    waker.stopping = True
    waker.wake()
    # The garbage collector may close a pool in any thread.
    if thread is not threading.current_thread():
        thread.join(EXIT_S)


def _end(process: subprocess.Popen[bytes], link: socket.socket) -> None:
    """It is never killed, since it may still be restoring the board."""
    link.shutdown(socket.SHUT_RDWR)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(EXIT_S)
