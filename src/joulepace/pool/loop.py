"""A loop as its user calls it."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from random import Random
from typing import Annotated, Any

import numpy as np

from joulepace.common.schema import Rule, check
from joulepace.pool.backends.base import Backend
from joulepace.pool.execution import Execution
from joulepace.pool.runtime import PoolRuntime
from joulepace.pool.scheduling.autotuner import Autotuner, LoopStats
from joulepace.pool.scheduling.chunk_limits import ChunkLimits
from joulepace.pool.shipping.sender import TaskSender
from joulepace.worker import _results as rows
from joulepace.worker import clock
from joulepace.worker.blas_threads import limit_blas_threads

_Length = Annotated[int, Rule("a whole number, 0 or more", lambda value: value >= 0)]

# In a call that is expected to take longer, a thread answers the workers while the caller computes.
LONG_S = 0.05
# In a shorter one, it is not worth the microseconds to hold the caller's BLAS to one thread.
THREADED_S = 0.01

Body = Callable[..., Any]
Progress = Callable[[int, int], object] | bool | None
_Report = Callable[[int], object] | None


class Loop:
    """One loop of a program, made by `Pool.loop`."""

    def __init__(
        self,
        workshop: PoolRuntime,
        body: Body,
        name: str,
        scheduler: Autotuner,
        timeout_s: float | None = None,
        progress: Progress = None,
        items: Sequence[Any] | None = None,
    ) -> None:
        self._workshop = workshop
        self._briefing = TaskSender(workshop.constants, body, items)
        self._name = name
        self._scheduler = scheduler
        self._timeout_s = timeout_s
        self._progress = progress
        self._must_isolate = not scheduler.may_use_caller
        self._is_simple = not (progress or scheduler.limits.max_chunk) and items is None
        # The size and the seconds of the last call on workers.
        self._last_n, self._last_s = 1, math.inf

    @property
    def stats(self) -> LoopStats:
        return self._scheduler.stats(self._name)

    def __call__(self, n: int, *args: Any) -> Any:
        """Run iterations 0 to n - 1, and return their rows in order."""
        if type(n) is not int or n < 0:
            n = check("n", _Length, n)
        workshop = self._workshop
        with workshop.lock:
            crew = workshop.crew_for(self._must_isolate, self._timeout_s)
            if n == 0:
                return np.empty(0)
            workshop.begin_step()
            workshop.is_engaged, was_engaged, is_whole = True, workshop.is_engaged, False
            try:
                if not self._progress:
                    result = self._run(crew, n, args, None)
                else:
                    with _reporter(self._progress, self._name, n) as report:
                        result = self._run(crew, n, args, report)
                is_whole = True
                return result
            finally:
                workshop.is_engaged, self._scheduler.since_s = was_engaged, 0.0
                workshop.end_step(is_whole)

    def __reduce__(self) -> tuple[Any, ...]:
        """A body that is a method takes along an object, which may well hold its loop."""
        return _serial_loop, (self._name, self._scheduler.limits), self._briefing.body

    def __setstate__(self, body: Body) -> None:
        self._briefing.body = body

    def _run(self, crew: Backend | None, n: int, args: tuple[Any, ...], report: _Report) -> Any:
        scheduler, with_caller = self._scheduler, False
        if crew is not None:
            with_caller = crew.has_seat_for_caller and not self._must_isolate
            workers, team = crew.lineup(with_caller)
            technique = scheduler.choose(n, team)
        started_s = scheduler.since_s = clock.now_s()
        if crew is not None and technique is not None:
            self._briefing.begin(crew, args)
            dispatcher = scheduler.dispatcher(technique, workers, clock.now_s())
            execution = Execution(crew, dispatcher, self._briefing, args, report)
            expected_s = self._last_s * n / self._last_n
            if with_caller and expected_s > THREADED_S:
                with limit_blas_threads():
                    result = execution.run(None, expected_s > LONG_S)
            else:
                result = execution.run(self._timeout_s, False)
            self._last_n, self._last_s = n, clock.now_s() - started_s
            scheduler.on_parallel(dispatcher, self._last_s, execution.away_s)
            return result
        if self._is_simple:
            result, chunks = rows.compute(self._briefing.body, 0, n, rows.all_read_only(args)), 1
        else:
            result, chunks = self._in_chunks(n, args, report)
        scheduler.on_serial(n, clock.now_s() - started_s, chunks, crew is not None)
        return result

    def _in_chunks(self, n: int, args: tuple[Any, ...], report: _Report) -> tuple[Any, int]:
        args = self._briefing.own_args(args, None)
        limits = self._scheduler.limits
        size = max(n // 100, limits.least(n, 1)) if report else n
        size = min(size, limits.max_chunk or n)
        parts = []
        for start in range(0, n, size):
            parts.append(rows.compute(self._briefing.body, start, min(start + size, n), args))
            if report:
                report(min(start + size, n))
        return parts[0] if len(parts) == 1 else rows.join(parts), len(parts)


def _serial_loop(name: str, limits: ChunkLimits) -> Loop:
    return Loop(PoolRuntime(None), print, name, Autotuner("static", limits, True, Random()))


@contextlib.contextmanager
def _reporter(progress: Progress, name: str, n: int) -> Iterator[Callable[[int], object]]:
    if callable(progress):
        yield lambda done: progress(done, n)
        return
    import rich.console
    import rich.markup
    import rich.progress

    with rich.progress.Progress(console=rich.console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task(rich.markup.escape(name), total=n)
        yield lambda done: bar.update(task, completed=done)
