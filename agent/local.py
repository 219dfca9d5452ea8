"""An agent for one local pool: `python -m joulepace.agent.local SOCKET ROOT WORKERS STEERS`.

It is a process of its own, so that the board is restored however the pool's program ends.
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
from typing import NamedTuple

from joulepace import board_configs
from joulepace.agent.lease import Lease
from joulepace.agent.saved_settings import SavedSettings
from joulepace.agent.state_dir import cpufreq_lock, digest, is_real
from joulepace.agent.telemetry import Telemetry
from joulepace.agent.topology import describe_hardware
from joulepace.agent.watchdog import watched_lease
from joulepace.common.errors import JoulepaceError
from joulepace.common.process import Waker
from joulepace.common.schema import as_text
from joulepace.hal import linux
from joulepace.hal.board import Board
from joulepace.wire.agent_messages import SILENCE_S, Orders
from joulepace.wire.codec import decode, encode
from joulepace.wire.node_info import LentNode
from joulepace.wire.pool_messages import LentNodes, Readings
from joulepace.wire.user_key import state_home
from joulepace.worker.affinity import Affinity

NODE_NAME = "localhost"
PACKET_BYTES = 1 << 17
# The first report waits for the sensors' first values, but not for longer than this.
WARM_UP_S = 1.0
WARM_UP_STEP_S = 0.02


class Machine(NamedTuple):
    board: Board
    node: LentNode
    homes: list[Affinity]


def inspect_machine(root: Path, workers: int) -> Machine:
    """It changes nothing."""
    spec = board_configs.choose(root).spec
    board = linux.open_board(root, spec)
    hardware, homes = describe_hardware(board, spec, workers, is_real(root))
    is_readable = not board.denied and any(rail.counted for rail in board.rails)
    refusal = next((as_text(each) for each in board.frequency_problems), None)
    node = LentNode(NODE_NAME, board.name, board.basis if is_readable else None, hardware, refusal)
    return Machine(board, node, homes)


def _take_over(board: Board, root: Path, stack: contextlib.ExitStack) -> Lease:
    stack.enter_context(cpufreq_lock(root))
    state_dir = state_home() / f"pool-{digest(root.resolve())}"
    state_dir.mkdir(parents=True, exist_ok=True)
    originals = SavedSettings.of_machine(root, state_dir)
    return stack.enter_context(watched_lease(board.clusters, originals, lambda: cpufreq_lock(root)))


def _serve(link: socket.socket, root: Path, workers: int, steers: bool) -> None:
    parent, (board, node, _) = os.getppid(), inspect_machine(root, workers)
    with contextlib.ExitStack() as stack:
        waker = stack.enter_context(contextlib.closing(Waker()))
        waker.catch_stop_signals()
        lease, refusal = None, node.refusal
        if steers and not refusal:
            try:
                lease = _take_over(board, root, stack)
            except (JoulepaceError, OSError) as error:
                refusal = as_text(f"{error}, or use Pool.connect")
        telemetry = Telemetry(board)
        stack.enter_context(telemetry.sampling())
        link.send(encode(LentNodes((dataclasses.replace(node, refusal=refusal),))))
        started_s = reported_s = ordered_s = time.monotonic()
        report_s, is_warm, fds = WARM_UP_STEP_S, False, [link.fileno(), waker.fileno()]
        # A child that the program has forked keeps the socket open.
        while not waker.stopping and os.getppid() == parent:
            wait_s = max(0.0, reported_s + report_s - time.monotonic())
            ready = select.select(fds, [], [], wait_s)[0]
            now_s = time.monotonic()
            if lease and lease.owes and now_s - ordered_s > SILENCE_S:
                lease.release()
            if link.fileno() in ready:
                if not (packet := link.recv(PACKET_BYTES)):
                    return
                orders, ordered_s = decode(packet, [Orders]), now_s
                assert isinstance(orders, Orders)
                report_s = orders.report_s
                if lease and orders.freqs_khz:
                    lease.hold(orders.freqs_khz)
                elif lease:
                    lease.release()
                continue
            report = telemetry.report(bool(lease and lease.held), lease.problems if lease else ())
            reading, reported_s = report.reading(NODE_NAME, now_s - reported_s), now_s
            is_warm |= bool(reading.power_w) or not node.basis or now_s - started_s > WARM_UP_S
            if is_warm:
                # A program that is stopped reads nothing.
                with contextlib.suppress(BlockingIOError):
                    link.send(encode(Readings((reading,))), socket.MSG_DONTWAIT)


def main() -> None:
    # Its problems go to the pool, in the readings.
    logging.disable()
    descriptor, root, workers, steers = sys.argv[1:]
    with socket.socket(fileno=int(descriptor)) as link, contextlib.suppress(ConnectionError):
        _serve(link, Path(root), int(workers), steers == "True")


if __name__ == "__main__":
    main()
