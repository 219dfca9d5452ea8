"""Runs a pool's initializer in the caller, and in each worker before that gets a chunk."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

from joulepace.common.errors import InputError, WorkerError
from joulepace.pool.backends.base import Backend
from joulepace.pool.backends.replies import await_replies
from joulepace.pool.shipping._sender import TaskSender
from joulepace.pool.shipping.program import ProgramTracker
from joulepace.pool.shipping.shipper import Shipper
from joulepace.worker.payloads import remote_errors, safe
from joulepace.worker.protocol import messages
from joulepace.worker.state.variables import Address

# After this many rounds in which the initializer has ended a worker, it is taken to be the cause.
MAX_DEADLY_ROUNDS = 3


def bind(initializer: object, initargs: Iterable[Any]) -> Callable[[], object] | None:
    """Check a user's two arguments, and return the function that takes none."""
    if not isinstance(initargs, tuple | list):
        raise InputError(f"initargs: {initargs!r:.80} is not valid; it must be a tuple, as (x,)")
    if initializer is None and not initargs:
        return None
    if not callable(initializer):
        raise InputError("initializer must be a function: initializer(*initargs)")
    return functools.partial(initializer, *initargs)


def register(initializer: Callable[[], object], shipper: Shipper, runs_in_caller: bool) -> None:
    """Record an initializer with its variables as they are now, and run it in the caller."""
    tracker = ProgramTracker(shipper, initializer)
    program = tracker.capture()
    for stored in program.needs:
        stored.freeze()
    if runs_in_caller:
        initializer()
    classes = [
        each for pack in program.packs for each in pack.definitions if isinstance(each, type)
    ]
    shipper.set_initializer(program, tracker.addresses, classes)


def run_in_new_workers(
    backend: Backend, shipper: Shipper, sender: TaskSender, timeout_s: float | None
) -> bool:
    """Wait for the initializer in the workers that have not run it. Return whether all lived.

    A worker that joins within a call is not waited for, and runs it before its first chunk.
    """
    assert shipper.initializer
    key = shipper.initializer.key
    new_ids = [at for at, worker in backend.workers.items() if worker.cache.initializer_key != key]
    for worker_id in new_ids:
        sender.initialize(worker_id)
    replies = await_replies(backend, new_ids, (messages.Initialized,), timeout_s or math.inf)
    for reply in replies.values():
        assert isinstance(reply.message, messages.Initialized)
        if reply.message.has_failed:
            raise remote_errors.unpack(reply.frames, shipper.allows_pickle)
        shipper.leave_to_workers(Address(*fields) for fields in safe.unpack(reply.frames))
    return backend.workers.keys() >= set(new_ids)


def deadly_error() -> WorkerError:
    """Make the error for an initializer that keeps ending the processes that run it."""
    return WorkerError(
        f"workers died in the initializer {MAX_DEADLY_ROUNDS} times; call it yourself to see why"
    )
