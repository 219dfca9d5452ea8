"""`Pool.map`: a loop over items, which learns for each function and survives failing items."""

import concurrent.futures
import contextlib
import functools
import itertools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from joulepace.pool.loop import Loop
from joulepace.pool.progress import Progress, open_progress
from joulepace.pool.runtime import PoolRuntime
from joulepace.pool.scheduling._dispatcher import DeadlyChunkError
from joulepace.pool.scheduling.chunk_limits import ChunkLimits
from joulepace.pool.shipping_runtime import ShippingRuntime
from joulepace.worker.bodies.items import ItemSlice, Task, apply_to_items
from joulepace.worker.payloads import remote_errors

# A pool remembers the schedules of this many functions.
MAX_LEARNERS = 64
# An item may end this many workers before it counts as failed.
MAX_DEATHS = 3

_Items = Sequence[tuple[Any, ...]]
# This is an item's result, and its exception or None.
_Outcome = tuple[Any, BaseException | None]


class Mapper:
    """Runs the maps of one pool."""

    def __init__(self, runtime: PoolRuntime) -> None:
        self._runtime = runtime
        self._loops: OrderedDict[object, Loop] = OrderedDict()

    def map(
        self, function: Callable[..., Any], items: _Items, progress: Progress, returns_errors: bool
    ) -> list[Any]:
        """Return the function's result for each tuple of arguments."""
        runtime = self._runtime
        if not items:
            runtime.check_usable()
            return []
        with open_progress(progress, "map", len(items)) as report:
            if isinstance(runtime, ShippingRuntime) and runtime.has_room_beside(len(items)):
                outcomes = self._run_as_tasks(function, items, report)
            else:
                outcomes = self._run_as_loop(function, items, report if progress else None)
        results = [result if error is None else error for result, error in outcomes]
        failed = [index for index, (_, error) in enumerate(outcomes) if error is not None]
        if failed and not returns_errors:
            error = results[failed[0]]
            error.add_note(
                f"in item {failed[0]} of a map, in which {len(failed)} of {len(items)} failed; "
                "the attribute `map_results` has each item's result or exception"
            )
            vars(error)["map_results"] = _Results(results)
            raise error
        return results

    def _run_as_loop(
        self, function: Callable[..., Any], items: _Items, report: Callable[[int], object] | None
    ) -> list[_Outcome]:
        opener = (lambda n: contextlib.nullcontext(report)) if report else None
        args = function, ItemSlice(0, items)
        try:
            results, errors = self._loop_for(function)._call_with_progress(len(items), args, opener)
        except DeadlyChunkError as error:
            finished = error.finished
        else:
            return list(zip(results, map(self._unpacked, errors), strict=True))
        outcomes: dict[int, _Outcome] = {}
        for start, pieces in finished.items():
            pairs = (pair for piece in pieces for pair in zip(*piece, strict=True))
            outcomes |= {
                index: (result, self._unpacked(error))
                for index, (result, error) in enumerate(pairs, start)
            }
        # One by one, the item that ends its workers takes no others along.
        left = [index for index in range(len(items)) if index not in outcomes]
        rest = self._run_as_tasks(function, [items[index] for index in left], lambda done: None)
        outcomes.update(zip(left, rest, strict=True))
        return [outcomes[index] for index in range(len(items))]

    def _run_as_tasks(
        self, function: Callable[..., Any], items: _Items, report: Callable[[int], object]
    ) -> list[_Outcome]:
        # Only a worker that is a process can die, or be worth keeping for other threads' maps.
        assert isinstance(self._runtime, ShippingRuntime)
        tasks = self._runtime.tasks
        futures: list[concurrent.futures.Future[Any]] = []
        try:
            for item in items:
                futures.append(tasks.submit(self._runtime, Task(function, item, {}), MAX_DEATHS))
            for done, _ in zip(itertools.count(1), concurrent.futures.as_completed(futures)):
                report(done)
        except BaseException:
            tasks.abort(futures)
            raise
        return [
            (None, each.exception()) if each.exception() else (each.result(), None)
            for each in futures
        ]

    def _loop_for(self, function: Callable[..., Any]) -> Loop:
        key = _kind_of(function)
        loop = self._loops.pop(key, None)
        if loop is None:
            autotuner = self._runtime.create_autotuner("auto", ChunkLimits(), is_map=True)
            loop = Loop(self._runtime, apply_to_items, "map", autotuner)
        self._loops[key] = loop
        if len(self._loops) > MAX_LEARNERS:
            self._loops.popitem(last=False)
        return loop

    def _unpacked(self, error: Any) -> BaseException | None:
        if error is None or isinstance(error, BaseException):
            return error
        return remote_errors.unpack(error, self._runtime.allows_pickle)


class _Results(list[Any]):
    """The results of a map that has failed. They stay behind if the exception is pickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()


def _kind_of(function: Any) -> object:
    """Return what the calls that cost alike have in common, though each may have a new closure."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__code__", None) or (
        type(function),
        getattr(function, "__name__", ""),
    )
