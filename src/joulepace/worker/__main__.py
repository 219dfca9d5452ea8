"""The worker process: `python -m joulepace.worker LIFELINE_FD [CHANNEL_FD SPINS]`.

A pool's own worker is given its channel as an argument. An agent's worker reads a `WorkerConfig`
from standard input, and connects to the pool over TCP.
"""

import contextlib
import fcntl
import os
import select
import signal
import socket
import sys

from joulepace.worker._handler import ChunkHandler
from joulepace.worker.links._shared_memory import SPIN_S, Channel, WorkerChannel
from joulepace.worker.protocol.messages import TO_WORKER, Ready

# Once it has freed a block this large, glibc keeps up to twice as much for reuse. Until then it
# hands the arrays of each call back to the kernel, and the next call pays for fresh pages.
REUSED_BYTES = 8 << 20


def _serve_parent(channel_fd: int, spins: bool) -> None:
    """Compute chunks for the pool that started this process, until it closes."""
    connection = socket.socket(fileno=channel_fd)
    connection.set_inheritable(False)
    link = WorkerChannel(Channel.join(connection, TO_WORKER), SPIN_S if spins else 0.0)
    handler = ChunkHandler(link.send, is_local=True)
    link.send(Ready())
    with contextlib.suppress(EOFError):
        while not handler.is_closed:
            message, frames = link.receive()
            handler.on_message(message, frames)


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
    """Run a worker as the command line says."""
    lifeline_fd, *channel_arguments = map(int, sys.argv[1:])
    _die_with_parent(lifeline_fd)
    bytes(REUSED_BYTES)
    if channel_arguments:
        channel_fd, spins = channel_arguments
        _serve_parent(channel_fd, bool(spins))
    else:
        # It is imported here, so that a local worker loads no network code.
        from joulepace.worker.lent import serve_remote_pool

        serve_remote_pool(sys.stdin.buffer.read())


if __name__ == "__main__":
    main()
