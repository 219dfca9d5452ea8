"""`Pool` and its loops: the public face of job 2."""

import os
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from random import Random
from typing import Annotated, Any, Literal, Self, TypeVar

import numpy as np

from joulepace.agent import rows
from joulepace.controller.loops.dispatcher import Dispatcher, Limits
from joulepace.controller.loops.execution import execute
from joulepace.controller.loops.local import LocalWorkers
from joulepace.controller.loops.selectors import SELECTORS, Fixed, Selector
from joulepace.controller.loops.techniques import TECHNIQUES, THESIS_TECHNIQUES
from joulepace.wire.errors import InputError, JoulepaceError
from joulepace.wire.schema import OneOf, Rule, check, whole

T = TypeVar("T")
R = TypeVar("R")

Schedule = Annotated[str, OneOf((*SELECTORS, *TECHNIQUES))]
WorkerCount = Annotated[int, whole(1, 1024)]
_Length = Annotated[int, Rule("a whole number, 0 or more", lambda value: value >= 0)]


@dataclass(frozen=True)
class LoopStats:
    """What a loop has done so far."""

    name: str
    schedule: str
    calls: int = 0
    seconds: float = 0.0
    chunks: int = 0
    # The mean over the calls of 1 - (mean finishing time of the workers) / (the latest).
    imbalance: float = 0.0
    # How often each was used. A call that ran in the caller alone counts as "serial".
    techniques: dict[str, int] = field(default_factory=dict)
    last_technique: str | None = None


class Pool:
    """Processes that run the iterations of loops.

    `workers` counts every process that computes, and defaults to the CPUs that this process may
    use. A single worker is the caller itself, unless `isolate` is set.
    """

    def __init__(self, workers: int | None = None, *, isolate: bool = False) -> None:
        if workers is None:
            workers = len(os.sched_getaffinity(0))
        self._count: int = check("workers", WorkerCount, workers)
        self._local = LocalWorkers(self._count) if isolate or self._count > 1 else None
        self._finalizer = weakref.finalize(self, _close, self._local)
        # Threads may share a pool. Their loops take turns.
        self._lock = threading.RLock()
        self._pid = os.getpid()
        try:
            if self._local:
                self._local.wait_until_ready()
        except BaseException:
            self.close()
            raise

    def loop(
        self,
        body: rows.Body,
        *,
        name: str | None = None,
        schedule: str = "auto",
        min_chunk: int | Literal["expert"] | None = None,
        max_chunk: int | None = None,
    ) -> "Loop":
        """Make a loop with a learner of its own. Call it as `loop(n, *args)`.

        `body(start, stop, *args)` returns one row for each index in [start, stop). It must be safe
        to repeat, since the chunk of a worker that dies is run again.
        """
        if not callable(body):
            raise InputError("the body must be a function: body(start, stop, *args)")
        limits = Limits.checked(min_chunk, max_chunk)
        name = name or str(getattr(body, "__name__", "loop"))
        return Loop(self, body, name, check("schedule", Schedule, schedule), limits)

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """`[function(item) for item in items]`, in parallel."""
        listed = list(items)
        if not listed:
            return []
        # One call teaches a selector nothing, so take a technique that adapts within the call.
        loop = self.loop(partial(_apply, function, listed), schedule="awf-c")
        results: list[R] = loop(len(listed))
        return results

    def close(self) -> None:
        """End the workers. Closing twice is harmless."""
        with self._lock:
            self._finalizer()

    def __reduce__(self) -> tuple[type["Pool"], tuple[int]]:
        """A body that is a method takes along an object, which may well hold the pool."""
        return Pool, (1,)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Loop:
    """One loop of a program, made by `Pool.loop`."""

    def __init__(self, pool: Pool, body: rows.Body, name: str, schedule: str, limits: Limits):
        self._pool = pool
        self._body = body
        self._limits = limits
        self._stats = LoopStats(name, schedule)
        self._techniques = {
            each: TECHNIQUES[each]()
            for each in (THESIS_TECHNIQUES if schedule in SELECTORS else [schedule])
        }
        self._selector: Selector = (
            SELECTORS[schedule](THESIS_TECHNIQUES, Random())
            if schedule in SELECTORS
            else Fixed(schedule)
        )

    @property
    def stats(self) -> LoopStats:
        return self._stats

    def __call__(self, n: int, *args: Any) -> Any:
        """Run iterations 0 to n - 1, and return their rows in order."""
        n = check("n", _Length, n)
        pool = self._pool
        if os.getpid() != pool._pid:
            raise JoulepaceError("a pool cannot be used after a fork; make a new one in the child")
        with pool._lock:
            if not pool._finalizer.alive:
                raise JoulepaceError("the pool is closed; call the loop inside its `with` block")
            if n == 0:
                return np.empty(0)
            return self._on_workers(pool._local, n, args) if pool._local else self._here(n, args)

    def _here(self, n: int, args: Sequence[Any]) -> Any:
        started_s = time.perf_counter()
        args = [rows.read_only(each) for each in args]
        size = self._limits.max_chunk or n
        parts = [rows.compute(self._body, at, min(at + size, n), args) for at in range(0, n, size)]
        result = parts[0] if len(parts) == 1 else rows.join(parts)
        self._count("serial", time.perf_counter() - started_s, len(parts), imbalance=0.0)
        return result

    def _on_workers(self, workers: LocalWorkers, n: int, args: Sequence[Any]) -> Any:
        name = self._selector.choose()
        with workers.engaged():
            started_s = time.perf_counter()
            technique = self._techniques[name]
            dispatcher = Dispatcher(technique, n, workers.count, self._limits, started_s)
            result = execute(workers, dispatcher, self._body, args)
            seconds = time.perf_counter() - started_s
        self._selector.learn(workers.count * seconds / n)
        self._count(name, seconds, dispatcher.issued, dispatcher.imbalance)
        return result

    def _count(self, technique: str, seconds: float, chunks: int, imbalance: float) -> None:
        old = self._stats
        self._stats = replace(
            old,
            calls=old.calls + 1,
            seconds=old.seconds + seconds,
            chunks=old.chunks + chunks,
            imbalance=old.imbalance + (imbalance - old.imbalance) / (old.calls + 1),
            techniques=dict(Counter(old.techniques) + Counter([technique])),
            last_technique=technique,
        )


def _apply(function: Callable[[T], R], items: Sequence[T], start: int, stop: int) -> list[R]:
    return [function(item) for item in items[start:stop]]


def _close(local: LocalWorkers | None) -> None:
    if local:
        local.close()
