"""Computes rows with the caller's state, where the caller itself must not run the body."""

import contextlib
import itertools
import os
import pickle
import select
import signal
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from joulepace.common.interrupts import uninterrupted
from joulepace.worker.payloads import pickled

_forking = threading.local()


def is_forked_for_check() -> bool:
    """Tell, in a child that has just been forked, whether `run_in_fork` has done that."""
    return getattr(_forking, "is_active", False)


def run_in_fork(compute: Callable[[], object], timeout_s: float) -> tuple[Any, int] | None:
    """Return the result of a function in a forked copy of this process, and that copy's id.

    Returns None if the copy crashes or takes too long, as it may if other threads held locks.
    """
    pids: list[int] = []
    reader, writer = os.pipe()
    with os.fdopen(reader, "rb", buffering=0) as pipe:
        try:
            try:
                _forking.is_active = True
                with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                    # The copy needs this very thread, so `uninterrupted` cannot fork it. No Ctrl-C
                    # can come between the fork and its record, since C code does both.
                    pids.extend(itertools.starmap(os.fork, [()]))
            except OSError:
                return None
            finally:
                _forking.is_active = False
                if pids == [0]:
                    _answer(compute, writer, timeout_s)
                os.close(writer)
            answer = _read_all(pipe, time.monotonic() + timeout_s)
        finally:
            if pids and pids[0]:
                _end(pids[0])
    with contextlib.suppress(Exception):
        return pickled.unpack_in_caller(pickle.loads(answer)), pids[0]
    return None


@uninterrupted
def _end(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, ChildProcessError):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _answer(compute: Callable[[], object], writer: int, timeout_s: float) -> NoReturn:
    try:
        # It must end by itself if its parent is killed meanwhile.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, timeout_s)
        null = os.open(os.devnull, os.O_WRONLY)
        os.dup2(null, 1)
        os.dup2(null, 2)
        with os.fdopen(writer, "wb") as pipe:
            pickle.dump(pickled.Pickler().snapshot(compute()), pipe)
    finally:
        os._exit(0)


def _read_all(pipe: Any, deadline_s: float) -> bytes:
    poll = select.poll()
    poll.register(pipe, select.POLLIN)
    parts = []
    while poll.poll(max(deadline_s - time.monotonic(), 0) * 1000) and (part := pipe.read(1 << 20)):
        parts.append(part)
    return b"".join(parts)
