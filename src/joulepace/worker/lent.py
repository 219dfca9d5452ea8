"""The main loops of the processes that an agent starts for a pool on another machine."""

import contextlib
import dataclasses
import functools
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from joulepace.wire.codec import decode
from joulepace.wire.pool_messages import CHUNK_PROTOCOL
from joulepace.worker import priority
from joulepace.worker._handler import ChunkHandler
from joulepace.worker.config import (
    GREETING_BYTES,
    GREETING_RETRY_S,
    LEAVING_S,
    LentConfig,
    MockCoreSpec,
    RelayConfig,
    RelayedConfig,
    WorkerConfig,
)
from joulepace.worker.local import serve_channel
from joulepace.worker.protocol._packets import ChunkTask
from joulepace.worker.protocol.messages import Gone

if TYPE_CHECKING:
    from joulepace.worker.links.tcp import WorkerSocket

# A worker without a relay notices within this time that it is recalled, or its program is gone.
NOTICE_MS = 250


def serve_for_agent(encoded_config: bytes, socket_fd: int) -> None:
    """Be what a configuration says. A relayed worker's socket leads to its relay."""
    config = decode(encoded_config, [WorkerConfig, RelayConfig, RelayedConfig])
    assert isinstance(config, LentConfig)
    agent = socket.socket(fileno=config.agent_fd)
    agent.set_inheritable(False)
    on_started = functools.partial(_on_started, agent, config.is_idle)
    if isinstance(config, RelayedConfig):
        run_body = _run_on_mock_core(config.mock) if config.mock else None
        serve_channel(
            socket_fd, spins=False, is_local=False, run_body=run_body, on_started=on_started
        )
    elif isinstance(config, RelayConfig):
        # The network code is imported only where it is needed, since it takes memory.
        from joulepace.worker.relay import serve_as_relay

        serve_as_relay(config, agent, on_started)
    else:
        assert isinstance(config, WorkerConfig)
        _serve_over_tcp(config, agent, on_started)


def _on_started(agent: socket.socket, is_idle: bool) -> None:
    """Tell the agent. At idle priority from the outset, a start could take minutes."""
    if is_idle:
        # The agent tries this too, and reports it if it fails.
        with contextlib.suppress(OSError):
            priority.make_idle()
    agent.send(b"!")


def _serve_over_tcp(
    config: WorkerConfig, agent: socket.socket, on_started: Callable[[], None]
) -> None:
    from joulepace.worker.links.tcp import WorkerSocket

    greeting = dataclasses.replace(config.greeting, chunk_protocol=CHUNK_PROTOCOL)
    run_body = _run_on_mock_core(config.mock) if config.mock else None
    link = WorkerSocket(config.endpoint, config.identity, config.timeouts)
    with contextlib.closing(link):
        handler = ChunkHandler(link.send, is_local=False, run_body=run_body)
        recalled, leaving = threading.Event(), threading.Lock()
        threading.Thread(
            target=_await_recall, args=(agent, link, recalled, leaving), daemon=True
        ).start()
        link.send(greeting)
        on_started()
        while not (link.has_message(GREETING_RETRY_S) or recalled.is_set()):
            link.send(greeting)
        while not handler.is_closed:
            is_recalled = recalled.is_set()
            received = link.receive_within(0 if is_recalled else NOTICE_MS)
            if is_recalled and (received is None or type(received[0]) is ChunkTask):
                link.send(Gone(is_clean=True))
                break
            if received:
                handler.on_message(*received)
        with leaving:
            recalled.clear()
        link.finish(LEAVING_S)


def _await_recall(
    agent: socket.socket, link: "WorkerSocket", recalled: threading.Event, leaving: threading.Lock
) -> None:
    """Set `recalled` when the agent asks, and then end the worker if nobody awaits its rows."""
    agent.recv(GREETING_BYTES)
    recalled.set()
    while True:
        # The main thread clears the event under this lock, before it closes the link.
        with leaving:
            if not recalled.is_set():
                return
            if link.is_broken():
                os.killpg(0, signal.SIGKILL)
        time.sleep(NOTICE_MS / 1000)


def _run_on_mock_core(core: MockCoreSpec) -> Callable[..., Any]:
    """Return a function that runs a body at the speed of a mock board's core."""
    from joulepace.hal.mock import MockCluster
    from joulepace.hal.mock_core import MockCore

    cluster = MockCluster(core.descriptor, core.cluster, core.freqs_khz)
    os.close(core.descriptor)
    mock_core = MockCore(cluster, core.top_speed)
    signal.signal(signal.SIGCONT, lambda *_: mock_core.on_continued())
    return mock_core.run
