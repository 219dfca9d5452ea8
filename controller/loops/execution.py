"""One execution of a loop on workers: carries the dispatcher's decisions out."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any

from joulepace.agent import rows, surroundings
from joulepace.controller.loops.dispatcher import Chunk, Dispatcher
from joulepace.controller.loops.local import Died, Finished, LocalWorkers
from joulepace.wire.errors import InputError, WorkerError
from joulepace.wire.loop_messages import End, Work, pack, unpack


class RemoteError(Exception):
    """Carries a worker's traceback, as the cause of the exception that the caller sees."""


def execute(
    workers: LocalWorkers, dispatcher: Dispatcher, body: rows.Body, args: Sequence[Any]
) -> Any:
    try:
        task = [surroundings.capture(), *pack((body, args))]
    except Exception as error:
        raise InputError(
            f"the body or an argument cannot be sent to workers ({error}); "
            "open files, locks and connections inside the body"
        ) from error
    parts: dict[int, list[Any]] = {}
    # Workers that hold the task.
    briefed: set[int] = set()
    while not dispatcher.done:
        _answer_requests(workers, dispatcher, task, briefed)
        for event in workers.events():
            if isinstance(event, Died):
                briefed.discard(event.worker)
                dispatcher.on_lost(event.worker, event.how)
            elif event.result.traceback is not None:
                raise _rebuild(event, dispatcher.held_by(event.worker))
            else:
                now_s = time.perf_counter()
                chunk = dispatcher.on_result(event.worker, event.result.times_s, now_s)
                parts[chunk.start] = unpack(event.payload)
    for worker in briefed:
        workers.send(worker, End())
    return rows.join([part for start in sorted(parts) for part in parts[start]])


def _answer_requests(
    workers: LocalWorkers, dispatcher: Dispatcher, task: Sequence[Any], briefed: set[int]
) -> None:
    for worker in sorted(workers.idle):
        chunk = dispatcher.on_request(worker, time.perf_counter())
        if chunk is None:
            return
        workers.idle.remove(worker)
        workers.send(worker, Work(chunk.bounds), () if worker in briefed else task)
        briefed.add(worker)


def _rebuild(event: Finished, chunk: Chunk) -> BaseException:
    """The worker's own exception where that is possible, and safe: SystemExit would end us."""
    text = event.result.traceback or ""
    error = None
    with contextlib.suppress(Exception):
        error = unpack(event.payload)
    if not isinstance(error, Exception):
        error = WorkerError(f"the body raised {text.strip().splitlines()[-1]}")
    error.add_note(f"in a worker, on iterations {chunk}")
    error.__cause__ = RemoteError(f"\n{text}")
    return error
