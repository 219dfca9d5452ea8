"""A loop worker: a process that asks a dispatcher for chunks and computes them."""

import contextlib
import fcntl
import os
import select
import signal
import socket
import sys

from joulepace.wire.codec import decode
from joulepace.worker.handler import ChunkHandler
from joulepace.worker.links.channel import SPIN_S, Channel, WorkerEnd
from joulepace.worker.messages import TO_WORKER, Ready, WorkerConfig

GREETING_S = 5.0
# Once it has freed a block this large, glibc keeps up to twice as much for reuse. Until then it
# hands the arrays of each call back to the kernel, and the next call pays for fresh pages.
REUSED_BYTES = 8 << 20


def _serve_parent(descriptor: int, spins: int) -> None:
    end = socket.socket(fileno=descriptor)
    end.set_inheritable(False)
    link = WorkerEnd(Channel.join(end, TO_WORKER), SPIN_S * spins)
    server = ChunkHandler(link.send, is_local=True)
    link.send(Ready())
    with contextlib.suppress(EOFError):
        while not server.is_ended:
            server.on_message(*link.receive())


def _serve_borrower(invitation: WorkerConfig) -> None:
    from joulepace.worker.links.tcp import WorkerSocket

    run_body = None
    if seat := invitation.mock:
        from joulepace.hal.mock import MockCluster
        from joulepace.hal.mock_core import MockCore

        cluster = MockCluster(seat.descriptor, seat.cluster, seat.freqs_khz)
        os.close(seat.descriptor)
        run_body = MockCore(cluster, invitation.greeting.slot, seat.top_speed).run
    with contextlib.closing(WorkerSocket(invitation.endpoint, invitation.identity)) as link:
        server = ChunkHandler(link.send, is_local=False, run_body=run_body)
        link.send(invitation.greeting)
        while not link.has_message(GREETING_S):
            link.send(invitation.greeting)
        while not server.is_ended:
            server.on_message(*link.receive())


def _die_with_parent(lifeline_fd: int) -> None:
    """Have the kernel kill our process group when the pipe closes. A thread would need the GIL."""
    fcntl.fcntl(lifeline_fd, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline_fd, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline_fd, fcntl.F_SETFL, os.O_ASYNC)
    closed = select.poll()
    closed.register(lifeline_fd)
    if closed.poll(0):
        sys.exit(1)


def main() -> None:
    """The arguments are the lifeline and, for a pool's own worker, its channel and if it spins."""
    lifeline_fd, *own = map(int, sys.argv[1:])
    _die_with_parent(lifeline_fd)
    bytes(REUSED_BYTES)
    if own:
        _serve_parent(*own)
    else:
        invitation = decode(sys.stdin.buffer.read(), [WorkerConfig])
        assert isinstance(invitation, WorkerConfig)
        _serve_borrower(invitation)


if __name__ == "__main__":
    main()
