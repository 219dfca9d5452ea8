"""The main loop of a worker that an agent has lent to a pool, which it reaches over TCP."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from typing import Any

from joulepace.wire.codec import decode
from joulepace.wire.pool_messages import CHUNK_PROTOCOL
from joulepace.worker._handler import ChunkHandler
from joulepace.worker.config import MockCoreSpec, WorkerConfig
from joulepace.worker.links.tcp import WorkerSocket

GREETING_RETRY_S = 5.0


def serve_remote_pool(encoded_config: bytes) -> None:
    """Compute chunks for the pool that a `WorkerConfig` names, until it closes."""
    config = decode(encoded_config, [WorkerConfig])
    assert isinstance(config, WorkerConfig)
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
