"""Waits for some workers to answer a question, between the chunks of calls."""

import time
from collections.abc import Iterable
from typing import Any

from joulepace.pool.backends.base import MAX_POLL_S, Backend
from joulepace.pool.backends.forwarded import handle_forwarded
from joulepace.worker.payloads import _fast, pickled, safe
from joulepace.worker.protocol import messages
from joulepace.worker.protocol._packets import ChunkResult, Received


def await_replies(
    backend: Backend,
    worker_ids: Iterable[int],
    kinds: tuple[type, ...],
    timeout_s: float,
    is_silent: bool = False,
) -> dict[int, Received]:
    """Return the next message of these kinds from each worker that lives and answers in time."""
    waiting, replies = set(worker_ids), {}
    deadline_s = time.monotonic() + timeout_s
    while waiting & backend.workers.keys() and time.monotonic() < deadline_s:
        for event in backend.poll(MAX_POLL_S):
            if not isinstance(event, Received):
                continue
            if isinstance(event.message, kinds) and event.worker in waiting:
                waiting.remove(event.worker)
                replies[event.worker] = event
            elif isinstance(event.message, messages.Forwarded) and not is_silent:
                handle_forwarded(event.frames)
    return replies


def unpack_result(result: ChunkResult, frames: Any, allows_pickle: bool) -> list[Any]:
    """Return the rows of each piece of a chunk."""
    if result.is_fast:
        return _fast.unpack(frames)
    # Opening a pickle from another machine could run any code.
    parts: list[Any] = pickled.unpack_in_caller(frames) if allows_pickle else safe.unpack(frames)
    return parts
