"""The `concurrent.futures.Executor` of a pool."""

import concurrent.futures
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Annotated, Any, ParamSpec, TypeVar

from joulepace.common.errors import InputError
from joulepace.common.schema import check, whole
from joulepace.pool.execution.task_runner import TaskHost, TaskRunner
from joulepace.worker.bodies.items import ItemSlice, Task, apply_to_items
from joulepace.worker.payloads import remote_errors

# A task costs about 0.2 ms, so `map` makes no more than this many for each worker.
TASKS_PER_WORKER = 64

_ChunkSize = Annotated[int, whole(1, 1 << 62)]
P = ParamSpec("P")
R = TypeVar("R")


class AbortableExecutor(concurrent.futures.Executor):
    """An executor with what joblib needs beside the standard methods."""

    # Dask reads this attribute too, which the standard executors have.
    _max_workers: int

    def abort(self) -> None:
        """Give up the unfinished tasks, as far as that can be done."""
        raise NotImplementedError


class PoolExecutor(AbortableExecutor):
    """Runs each submitted call once, on a worker. Shutting it down leaves the pool open."""

    def __init__(self, host: TaskHost, runner: TaskRunner, workers: int) -> None:
        self._host = host
        self._runner = runner
        self._max_workers = workers
        self._lock = threading.Lock()
        self._unfinished: set[Future[object]] = set()
        self._is_shut_down = False

    def submit(self, fn: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Have a worker call `fn`, with the program's variables as they are now."""
        if self._is_shut_down:
            raise RuntimeError("cannot schedule new futures after shutdown")
        try:
            future = self._runner.submit(self._host, Task(fn, args, kwargs))
        except InputError as error:
            # The standard executors report what cannot be pickled in this way too.
            future = Future()
            future.set_exception(error)
        with self._lock:
            self._unfinished.add(future)
        future.add_done_callback(self._on_done)
        return future

    def map(
        self,
        fn: Callable[..., R],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int | None = None,
        **options: Any,
    ) -> Iterator[R]:
        """Yield `fn`'s results in order. By default, each task takes several of many items."""
        if options or chunksize == 1:
            return super().map(fn, *iterables, timeout=timeout, **options)
        items = list(zip(*iterables, strict=False))
        size = check("chunksize", _ChunkSize | None, chunksize)
        size = size or max(len(items) // (TASKS_PER_WORKER * max(self._max_workers, 1)), 1)
        starts = range(0, len(items), size)
        parts = [ItemSlice(0, items[at : at + size], self._runner.allows_pickle) for at in starts]
        counts = [len(part.items) for part in parts]
        arguments = itertools.repeat(0), counts, itertools.repeat(fn), parts
        return self._flattened(super().map(apply_to_items, *arguments, timeout=timeout))

    def _flattened(self, batches: Iterator[tuple[list[Any], list[Any]]]) -> Iterator[Any]:
        for results, errors in batches:
            for result, error in zip(results, errors, strict=True):
                if error is not None:
                    raise remote_errors.unpack(error, self._runner.allows_pickle)
                yield result

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks. Cancel those that have not begun, or wait for all, if asked to."""
        self._is_shut_down = True
        futures = self._unfinished_now()
        if cancel_futures:
            futures = [future for future in futures if not future.cancel()]
        if wait:
            try:
                concurrent.futures.wait(futures)
            except BaseException:
                self.abort()
                raise

    def abort(self) -> None:
        """Cancel all unfinished tasks, and end the workers that are running one."""
        self._runner.abort(self._unfinished_now())

    def __exit__(self, error_type: object, *details: object) -> None:
        # Workers get no Ctrl-C of their own.
        if error_type is KeyboardInterrupt:
            self.abort()
        self.shutdown()

    def _unfinished_now(self) -> list[Future[object]]:
        with self._lock:
            return list(self._unfinished)

    def _on_done(self, future: Future[object]) -> None:
        with self._lock:
            self._unfinished.discard(future)
