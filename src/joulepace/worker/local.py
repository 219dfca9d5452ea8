"""The main loop of a worker that is reached through shared memory."""

import contextlib
import socket
from collections.abc import Callable
from typing import Any

from joulepace.worker._handler import ChunkHandler
from joulepace.worker.links._shared_memory import SPIN_S, Channel, WorkerChannel
from joulepace.worker.protocol.messages import TO_WORKER, Ready


def serve_channel(
    channel_fd: int,
    spins: bool,
    is_local: bool,
    run_body: Callable[..., Any] | None = None,
    on_started: Callable[[], None] = lambda: None,
) -> None:
    """Compute chunks until the other end closes: the pool if `is_local`, and else a relay."""
    connection = socket.socket(fileno=channel_fd)
    connection.set_inheritable(False)
    with contextlib.suppress(EOFError):
        link = WorkerChannel(Channel.join(connection, TO_WORKER), SPIN_S if spins else 0.0)
        handler = ChunkHandler(link.send, is_local, run_body)
        link.send(Ready())
        on_started()
        while not handler.is_closed:
            message, frames = link.receive()
            handler.on_message(message, frames)
