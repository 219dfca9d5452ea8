"""One call of a loop on workers: carries the dispatcher's decisions out, over any transport."""

from collections.abc import Callable
from typing import Any

from joulepace.common.errors import WorkerError
from joulepace.pool.backends.base import (
    TICK_S,
    WORKER_WAIT_S,
    Backend,
    Event,
    Joined,
    Lost,
    Received,
)
from joulepace.pool.dispatch_thread import DispatchThread
from joulepace.pool.scheduling._dispatcher import CALLER, Dispatcher
from joulepace.pool.scheduling.cutter import Chunk
from joulepace.pool.shipping.sender import TaskSender
from joulepace.worker import _results as rows
from joulepace.worker import clock
from joulepace.worker import remote_errors as failures
from joulepace.worker.chunk_messages import ChunkRequest, ChunkResult
from joulepace.worker.messages import Failure
from joulepace.worker.payloads import _fast as plain
from joulepace.worker.payloads import pickled as pickles
from joulepace.worker.payloads import safe as data


class LoopTimeoutError(WorkerError, TimeoutError):
    """A call has taken longer than its `timeout_s`."""


class Execution:
    def __init__(
        self,
        crew: Backend,
        dispatcher: Dispatcher,
        briefing: TaskSender,
        args: tuple[Any, ...],
        progress: Callable[[int], object] | None,
    ) -> None:
        # Time that the dispatcher has spent waiting, or computing.
        self.away_s = 0.0
        self._crew = crew
        self._dispatcher = dispatcher
        self._briefing = briefing
        self._args = args
        self._progress = progress
        # By a chunk's start: its stop, and the rows of its pieces.
        self._parts: dict[int, tuple[int, list[Any]]] = {}
        self._failure: Exception | None = None
        self._own: Chunk | None = None
        self._stand_in: DispatchThread | None = None
        self._shown = 0

    def run(self, timeout_s: float | None, needs_stand_in: bool) -> Any:
        """However it ends, no worker is left with anything of this call."""
        crew, dispatcher = self._crew, self._dispatcher
        try:
            try:
                if needs_stand_in:
                    self._stand_in = DispatchThread(self._look)
                self._dispatch(timeout_s)
            finally:
                if self._stand_in:
                    self._stand_in.close()
                    self._stand_in = None
            for worker in dispatcher.running():
                crew.longest_s = max(crew.longest_s, dispatcher.busiest_s)
                crew.dismiss(worker)
        except BaseException:
            # It may have struck in the middle of anything.
            crew.reset()
            raise
        finally:
            self._briefing.end(crew)
        if self._failure:
            raise self._failure
        return self._joined()

    def _joined(self) -> Any:
        parts, start = [], 0
        while start in self._parts:
            start, pieces = self._parts[start]
            parts += pieces
        return rows.join(parts)

    def _dispatch(self, timeout_s: float | None) -> None:
        crew, dispatcher = self._crew, self._dispatcher
        started_s = staffed_s = now_s = clock.now_s()
        self._assign(now_s)
        while not (dispatcher.done or self._failure):
            if self._own is not None:
                self._compute(self._own)
            else:
                before_s = clock.now_s()
                left_s = TICK_S if timeout_s is None else started_s + timeout_s - before_s
                events = crew.events(min(TICK_S, max(0.001, left_s)))
                now_s = clock.now_s()
                self.away_s += now_s - before_s
                self._hear(events, now_s)
            if self._progress and dispatcher.finished > self._shown:
                self._shown = dispatcher.finished
                self._progress(self._shown)
            if timeout_s and now_s - started_s > timeout_s and not dispatcher.done:
                self._failure = self._failure or self._timeout(timeout_s)
            if crew.members:
                staffed_s = now_s
            elif now_s - staffed_s > WORKER_WAIT_S and not crew.is_local:
                self._failure = crew.deserted()

    def _assign(self, now_s: float) -> None:
        for worker, chunk in self._dispatcher.assign(now_s):
            if worker == CALLER:
                self._own = chunk
            else:
                self._briefing.send(self._crew, worker, chunk)
        if self._dispatcher.wants_spare:
            self._crew.hire_spare()

    def _compute(self, chunk: Chunk) -> None:
        body, args = self._briefing.body, self._briefing.own_args(self._args, chunk)
        parts, times_s, start, ended_s = [], [], chunk.start, 0.0
        for at in range(1, len(chunk.bounds)):
            stop = chunk.bounds[at]
            if not self._crew.is_local:
                self._crew.before_computing()
            started_s = clock.now_s()
            try:
                if self._stand_in:
                    with self._stand_in.away():
                        parts.append(rows.compute(body, start, stop, args))
                else:
                    parts.append(rows.compute(body, start, stop, args))
            except Exception as error:
                error.add_note(f"in the caller, on iterations {chunk}")
                self._failure = error
                return
            if self._stand_in and self._stand_in.error:
                raise self._stand_in.error
            ended_s = clock.now_s()
            times_s.append(ended_s - started_s)
            self.away_s += ended_s - started_s
            self._look()
            if self._failure:
                return
            start = stop
        self._own, self._parts[chunk.start] = None, (stop, parts)
        self._dispatcher.on_result(CALLER, times_s, ended_s)
        self._assign(ended_s)

    def _look(self) -> None:
        """Answer what has come, without waiting."""
        if events := self._crew.events(0.0):
            self._hear(events, clock.now_s())

    def _hear(self, events: list[Event], now_s: float) -> None:
        dispatcher = self._dispatcher
        for event in events:
            if isinstance(event, Received):
                self._on_message(event, now_s)
            elif isinstance(event, Joined):
                dispatcher.on_joined(event.worker)
            else:
                self._on_lost(event)
        if not self._failure:
            self._assign(now_s)

    def _on_lost(self, event: Lost) -> None:
        if event.how:
            self._dispatcher.on_died(event.worker, event.how)
        else:
            self._dispatcher.on_lost(event.worker)
        # They may be all that is left.
        for worker in self._crew.resting():
            self._dispatcher.on_joined(worker)

    def _on_message(self, event: Received, now_s: float) -> None:
        crew, dispatcher = self._crew, self._dispatcher
        worker, message = event.worker, event.message
        chunk = dispatcher.running_on(worker)
        if chunk is None:
            return
        if isinstance(message, ChunkResult):
            result = message
            if dispatcher.on_result(worker, result.times_s, now_s):
                if result.is_plain:
                    parts = plain.unpack(event.payload)
                else:
                    unpack = pickles.unpack_at_home if crew.is_local else data.unpack
                    parts = unpack(event.payload)
                self._parts[chunk.start] = chunk.stop, parts
        elif isinstance(message, ChunkRequest):
            dispatcher.on_request(worker)
        elif isinstance(message, Failure):
            error = failures.rebuild(event.payload, crew.is_local)
            member = crew.members.get(worker)
            error.add_note(f"in {member.where if member else 'a worker'}, on iterations {chunk}")
            if isinstance(error, ModuleNotFoundError) and not crew.is_local:
                error.add_note("install it on every machine that has workers")
            dispatcher.on_failure(worker)
            self._failure = self._failure or error

    def _timeout(self, timeout_s: float) -> Exception:
        chunks = {chunk.start: chunk for chunk in self._dispatcher.running().values()}
        running = ", ".join(str(chunks[start]) for start in sorted(chunks)[:5])
        running += ", ..." * (len(chunks) > 5)
        still = f"iterations {running} were still running" if chunks else "it had no worker"
        return LoopTimeoutError(
            f"the loop took over {timeout_s:g} s, and {still}; raise timeout_s if that is normal"
        )
