"""The main loops of the processes that an agent starts for a pool on another machine."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from typing import Any

from joulepace.wire.codec import decode
from joulepace.wire.pool_messages import CHUNK_PROTOCOL
from joulepace.worker._handler import ChunkHandler
from joulepace.worker.config import (
    GREETING_RETRY_S,
    MockCoreSpec,
    RelayConfig,
    RelayedConfig,
    WorkerConfig,
)
from joulepace.worker.local import serve_channel


def serve_for_agent(encoded_config: bytes, socket_fd: int) -> None:
    """Be what a configuration says. The socket leads to the relay, or from that to the agent."""
    config = decode(encoded_config, [WorkerConfig, RelayConfig, RelayedConfig])
    if isinstance(config, RelayedConfig):
        run_body = _run_on_mock_core(config.mock) if config.mock else None
        serve_channel(socket_fd, spins=False, is_local=False, run_body=run_body)
    elif isinstance(config, RelayConfig):
        # The network code is imported only where it is needed, since it takes memory.
        from joulepace.worker.relay import serve_as_relay

        serve_as_relay(config, socket_fd)
    else:
        assert isinstance(config, WorkerConfig)
        _serve_over_tcp(config)


def _serve_over_tcp(config: WorkerConfig) -> None:
    from joulepace.worker.links.tcp import WorkerSocket

    greeting = dataclasses.replace(config.greeting, chunk_protocol=CHUNK_PROTOCOL)
    run_body = _run_on_mock_core(config.mock) if config.mock else None
    link = WorkerSocket(config.endpoint, config.identity, config.timeouts)
    with contextlib.closing(link):
        handler = ChunkHandler(link.send, is_local=False, run_body=run_body)
        link.send(greeting)
        while not link.has_message(GREETING_RETRY_S):
            link.send(greeting)
        while not handler.is_closed:
            message, frames = link.receive()
            handler.on_message(message, frames)


def _run_on_mock_core(core: MockCoreSpec) -> Callable[..., Any]:
    """Return a function that runs a body at the speed of a mock board's core."""
    from joulepace.hal.mock import MockCluster
    from joulepace.hal.mock_core import MockCore

    cluster = MockCluster(core.descriptor, core.cluster, core.freqs_khz)
    os.close(core.descriptor)
    return MockCore(cluster, core.top_speed).run
