"""Judges whether a worker's rows are those that the caller would have computed.

This needs no knowledge of where a program keeps its state, and so catches what was not sent.
"""

import contextlib
import enum
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from joulepace.pool.backends import forwarded
from joulepace.pool.backends.base import Backend
from joulepace.pool.backends.replies import await_replies, unpack_result
from joulepace.pool.checks.comparison import Comparison, some_rows
from joulepace.pool.checks.forked import run_in_fork
from joulepace.pool.scheduling._chunker import Chunk
from joulepace.pool.shipping._sender import Shipment, TaskSender
from joulepace.worker.bodies._results import call_body
from joulepace.worker.protocol import messages
from joulepace.worker.protocol._packets import ChunkResult

# Rows that differ are computed this many times more on each side, to see whether they are random.
MAX_REPEATS = 10
# After this long, two repeats will do.
MAX_REPEATS_S = 0.2
# Rows may take this long, and this many times as long as they did, before a check is given up.
MIN_TIMEOUT_S = 5.0
TIMEOUT_FACTOR = 10.0
# Code with one of these names asks which process it is in, and expects different answers.
PROCESS_NAMES = frozenset(
    [
        "getpid",
        "getppid",
        "gethostname",
        "get_ident",
        "get_native_id",
        "current_process",
        "COMM_WORLD",
    ]
)


class Verdict(enum.Enum):
    """The outcome of one check."""

    SAME = enum.auto()
    DIFFERENT = enum.auto()
    # The rows are random or depend on the range, or one side did not answer.
    UNKNOWN = enum.auto()


class Sample(NamedTuple):
    """A few iterations that a worker has computed, as part of a larger piece."""

    worker_id: int
    start: int
    stop: int
    # These are the rows of the whole piece, which begins at `piece_start` and took `piece_s`.
    piece: Any
    piece_start: int
    piece_s: float


class _Raised(NamedTuple):
    """Stands for the rows of a body that has raised an exception."""


class _NoAnswerError(Exception):
    """One side of the comparison has died, or has taken too long."""


class RowChecker:
    """Repeats a sample of one loop in the caller, and if that differs, on both sides."""

    def __init__(
        self, backend: Backend, sender: TaskSender, allows_pickle: bool, must_fork: bool
    ) -> None:
        self._backend = backend
        self._sender = sender
        self._allows_pickle = allows_pickle
        self._must_fork = must_fork

    def judge(
        self, sample: Sample, args: tuple[Any, ...], shipment: Shipment, ours: Any = None
    ) -> Verdict:
        """Check one sample. `ours` has the caller's rows for it, if they are known already."""
        marks = _process_marks(shipment.program.names)
        here = partial(self._compute_here, sample, args, marks)
        there = partial(self._compute_there, sample, shipment)
        start, stop = sample.start - sample.piece_start, sample.stop - sample.piece_start
        try:
            ours = here() if ours is None else ours
            comparison = Comparison(sample.piece, marks)
            if comparison.are_same(ours, some_rows(sample.piece, start, stop)):
                return Verdict.SAME
            is_steady = _is_steady_difference(ours, here, there, comparison.are_same)
        except _NoAnswerError:
            return Verdict.UNKNOWN
        return Verdict.DIFFERENT if is_steady else Verdict.UNKNOWN

    def _compute_here(self, sample: Sample, args: tuple[Any, ...], marks: set[object]) -> Any:
        def compute() -> Any:
            with forwarded.silence(), contextlib.suppress(Exception):
                return call_body(self._sender.body, sample.start, sample.stop, args)
            return _Raised()

        if not self._must_fork:
            return compute()
        answer = run_in_fork(compute, _timeout_s(sample))
        if answer is None:
            raise _NoAnswerError
        rows, pid = answer
        if marks:
            marks.add(pid)
        return rows

    def _compute_there(self, sample: Sample, shipment: Shipment) -> Any:
        worker_id, kinds = sample.worker_id, (ChunkResult, messages.Failure)
        self._sender.send_chunk(worker_id, Chunk((sample.start, sample.stop)), shipment)
        replies = await_replies(self._backend, [worker_id], kinds, _timeout_s(sample), True)
        if worker_id not in replies:
            # Its answer must not be taken for that to a later chunk.
            self._backend.cancel(worker_id)
            raise _NoAnswerError
        message, frames = replies[worker_id].message, replies[worker_id].frames
        if isinstance(message, ChunkResult):
            return unpack_result(message, frames, self._allows_pickle)[0]
        return _Raised()


def difference_message(loop: str, iterations: str, opaque: Iterable[str], is_redone: bool) -> str:
    """Return the warning for rows that differ between the caller and a worker."""
    suspects = ", ".join(opaque) or "a C library, an installed package or the order of a set"
    outcome = (
        "so the caller is computing this call alone"
        if is_redone
        else "so the result is not that of a serial call"
    )
    return (
        f"the loop {loop} gives other rows in a worker than in the caller, for iterations "
        f"{iterations}, {outcome}; it depends on state that cannot be sent, such as that of "
        f"{suspects}; set that up in the pool's initializer, or pass it as an argument"
    )


def _is_steady_difference(
    ours: Any,
    here: Callable[[], Any],
    there: Callable[[], Any],
    are_same: Callable[[Any, Any], bool],
) -> bool:
    """Tell whether each side keeps giving rows of its own for the very same range."""
    deadline_s = time.monotonic() + MAX_REPEATS_S
    theirs = there()
    if are_same(ours, theirs):
        return False
    for repeat in range(1, MAX_REPEATS + 1):
        if not (are_same(ours, here()) and are_same(theirs, there())):
            return False
        if repeat >= 2 and time.monotonic() > deadline_s:
            break
    return True


def _process_marks(names: set[str]) -> set[object]:
    if PROCESS_NAMES.isdisjoint(names):
        return set()
    ids = os.getpid(), os.getppid(), threading.get_ident(), threading.get_native_id()
    # A parent's id is 0 or 1 in a container, and those are ordinary numbers too.
    marks: set[object] = {number for number in ids if number > 1 or number == os.getpid()}
    if "COMM_WORLD" in names:
        # Under MPI, the caller is rank 0.
        marks.add(0)
    return marks | ({socket.gethostname()} if "gethostname" in names else set())


def _timeout_s(sample: Sample) -> float:
    return MIN_TIMEOUT_S + TIMEOUT_FACTOR * sample.piece_s
