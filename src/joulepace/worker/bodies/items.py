"""The bodies that run the items of `Pool.map` and the tasks of an executor."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from joulepace.worker.payloads import remote_errors


class Task(NamedTuple):
    """One call of a function. Its arguments are not made read-only, as a loop's are."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class ItemSlice(NamedTuple):
    """Some of the items of a map, each of which is a tuple of arguments."""

    first: int
    items: Sequence[tuple[Any, ...]]
    # In a worker, exceptions are packed for the way back, and this says whether with pickles.
    may_pickle: bool | None = None


def run_task(start: int, stop: int, task: Task) -> list[tuple[Any]]:
    """Run a task, as a loop of one iteration."""
    return [(task.function(*task.args, **task.kwargs),)]


def apply_to_items(
    start: int, stop: int, function: Callable[..., Any], part: ItemSlice
) -> tuple[list[Any], list[Any]]:
    """Return the results of one range of a map, and beside them each item's exception or None."""
    results: list[Any] = [None] * (stop - start)
    errors: list[Any] = [None] * (stop - start)
    for index, arguments in enumerate(part.items[start - part.first : stop - part.first]):
        try:
            results[index] = function(*arguments)
        except Exception as error:
            errors[index] = error
            if part.may_pickle is not None:
                errors[index] = list(map(bytes, remote_errors.pack(error, part.may_pickle)))
    return results, errors
