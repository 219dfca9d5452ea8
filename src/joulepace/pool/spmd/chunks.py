"""Shares out the chunks of one call among the ranks. Only ranges and times travel.

As in the thesis, rank 0 is the foreman: it hands out chunks, and computes its own in between.
"""

import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from joulepace.pool.backends.base import MAX_POLL_S
from joulepace.pool.execution.dispatch_thread import DispatchThread
from joulepace.pool.scheduling._chunker import Chunk
from joulepace.pool.scheduling._dispatcher import CALLER, Dispatcher
from joulepace.worker.links.mpi import MpiLink
from joulepace.worker.protocol._packets import ChunkRequest, ChunkResult, ChunkTask
from joulepace.worker.protocol.messages import EndCall, Failure

Report = Callable[[int], object] | None


class OwnRows:
    """Computes one rank's pieces of a call, and keeps them until the ranks exchange them."""

    def __init__(self, compute: Callable[[int, int], Any]) -> None:
        self._compute = compute
        self.starts: list[int] = []
        self.parts: list[Any] = []
        # The first exception on this rank, and the range on which the body raised it, if it did.
        self.error: BaseException | None = None
        self.failed_range: tuple[int, int] | None = None

    def add(self, start: int, stop: int) -> float:
        """Compute a piece, unless one has failed, and return the seconds that it took."""
        started_s = time.monotonic()
        if self.error is None:
            try:
                self.parts.append(self._compute(start, stop))
                self.starts.append(start)
            except BaseException as error:
                self.error, self.failed_range = error, (start, stop)
        return time.monotonic() - started_s

    def fail(self, error: BaseException) -> None:
        """Keep an exception that is not the body's."""
        self.error = self.error or error


def serve(link: MpiLink, rows: OwnRows) -> None:
    """Compute the chunks that rank 0 sends, until it ends the call."""
    while True:
        for _, task, _ in link.receive(math.inf):
            if not isinstance(task, ChunkTask):
                return
            times_s = []
            for start, stop in itertools.pairwise(task.bounds):
                if task.asks_early and stop == task.bounds[-1]:
                    link.send(0, ChunkRequest())
                times_s.append(rows.add(start, stop))
            link.send(0, Failure() if rows.error else ChunkResult(times_s, True))
            link.flush()


def dismiss(link: MpiLink, ranks: int) -> None:
    """End the call for all ranks but 0."""
    message = EndCall()
    for rank in range(1, ranks):
        link.send(rank, message)
    link.flush()


class Foreman:
    """Carries out a dispatcher's assignments on rank 0."""

    def __init__(
        self, link: MpiLink, dispatcher: Dispatcher, rows: OwnRows, report: Report
    ) -> None:
        self._link = link
        self._dispatcher = dispatcher
        self._rows = rows
        self._report = report
        self._own_chunk: Chunk | None = None
        # So many chunks have been sent, and not answered.
        self._unanswered = 0
        self._has_failed = False
        # The time in which rank 0 was not dispatching, because it waited or computed.
        self.away_s = 0.0
        # A chunk runs only once, since no rank can be stopped.
        dispatcher.forbid_copies(even_if_lost=True)

    def run(self, needs_thread: bool) -> None:
        """Return when no rank has a chunk left. Any exception is then in `rows`, on some rank."""
        thread = DispatchThread(self._answer) if needs_thread else None
        reported = 0
        try:
            self._assign()
            while not (self._dispatcher.done or self._has_failed):
                if self._own_chunk is None:
                    self._answer(MAX_POLL_S)
                else:
                    self._compute(self._own_chunk, thread)
                if self._report and self._dispatcher.finished > reported:
                    reported = self._dispatcher.finished
                    self._report(reported)
        except Exception as error:
            # It has come from a user's technique or report, and all ranks are to raise it.
            self._rows.fail(error)
            self._has_failed = True
        finally:
            if thread:
                thread.close()
        while self._unanswered:
            self._answer(MAX_POLL_S)

    def _assign(self) -> None:
        if self._has_failed:
            return
        for worker, chunk in self._dispatcher.assign(time.monotonic()):
            if worker == CALLER:
                self._own_chunk = chunk
            else:
                self._link.send(worker + 1, ChunkTask(chunk.bounds, chunk.asks_early, 0, True))
                self._unanswered += 1

    def _answer(self, timeout_s: float = 0.0) -> None:
        before_s = time.monotonic()
        arrived = self._link.receive(timeout_s)
        now_s = time.monotonic()
        if timeout_s:
            self.away_s += now_s - before_s
        self._unanswered -= sum(not isinstance(message, ChunkRequest) for _, message, _ in arrived)
        for rank, message, _ in arrived:
            self._has_failed |= isinstance(message, Failure)
            if self._has_failed:
                return
            if isinstance(message, ChunkResult):
                self._dispatcher.on_result(rank - 1, message.times_s, now_s)
            else:
                self._dispatcher.on_request(rank - 1)
        if arrived:
            self._assign()

    def _compute(self, chunk: Chunk, thread: DispatchThread | None) -> None:
        times_s = []
        for piece in itertools.pairwise(chunk.bounds):
            self._link.flush(0.0)
            times_s.append(self._compute_piece(piece, thread))
            self._has_failed |= self._rows.error is not None
            self._answer()
            if self._has_failed:
                return
        self.away_s += sum(times_s)
        self._own_chunk = None
        self._dispatcher.on_result(CALLER, times_s, time.monotonic())
        self._assign()

    def _compute_piece(self, piece: Sequence[int], thread: DispatchThread | None) -> float:
        if thread is None:
            return self._rows.add(*piece)
        with thread.dispatching():
            seconds = self._rows.add(*piece)
        thread.raise_if_failed()
        return seconds
