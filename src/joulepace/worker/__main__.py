"""The worker process: `python -m joulepace.worker LIFELINE_FD [CHANNEL_FD SPINS]`.

A pool's own worker is given its channel as an argument. An agent's worker reads a `WorkerConfig`
from standard input, and connects to the pool over TCP.
"""

import contextlib
import dataclasses
import fcntl
import os
import select
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any

from joulepace.wire.codec import decode
from joulepace.wire.pool_messages import CHUNK_PROTOCOL
from joulepace.worker._handler import ChunkHandler
from joulepace.worker.links._shared_memory import SPIN_S, Channel, WorkerChannel
from joulepace.worker.messages import TO_WORKER, MockCoreSpec, Ready, WorkerConfig

GREETING_RETRY_S = 5.0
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


def _serve_remote_pool(config: WorkerConfig) -> None:
    """Compute chunks for the pool that this process is lent to, until it closes."""
    from joulepace.worker.links.tcp import WorkerSocket

    greeting = dataclasses.replace(config.greeting, chunk_protocol=CHUNK_PROTOCOL)
    run_body = _run_on_mock_core(config.mock, greeting.slot) if config.mock else None
    with contextlib.closing(
        WorkerSocket(config.endpoint, config.identity, config.timeouts)
    ) as link:
        handler = ChunkHandler(link.send, is_local=False, run_body=run_body)
        link.send(greeting)
        while not link.has_message(GREETING_RETRY_S):
            link.send(greeting)
        while not handler.is_closed:
            message, frames = link.receive()
            handler.on_message(message, frames)


def _run_on_mock_core(core: MockCoreSpec, slot: int) -> Callable[..., Any]:
    """Return a function that runs a body at the speed of a mock board's core."""
    from joulepace.hal.mock import MockCluster
    from joulepace.hal.mock_core import MockCore

    cluster = MockCluster(core.descriptor, core.cluster, core.freqs_khz)
    os.close(core.descriptor)
    return MockCore(cluster, slot, core.top_speed).run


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
        config = decode(sys.stdin.buffer.read(), [WorkerConfig])
        assert isinstance(config, WorkerConfig)
        _serve_remote_pool(config)


if __name__ == "__main__":
    main()
