"""Makes the error for a value that cannot be pickled, and names the part of it that is to blame."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any

from joulepace.common.errors import InputError
from joulepace.worker.payloads import definitions

# The search tries at most this many parts of each value.
MAX_PARTS = 1000


def unsendable(
    values: Iterable[tuple[str, Any]], error: Exception, pack: Callable[[Any], object]
) -> InputError:
    """Return the error for named values, of which `pack` has refused at least one."""
    name, kind = "a value", ""
    seen: set[int] = set()
    while culprit := _first_refused(values, pack, seen):
        name, value, error = culprit
        kind = f", a {type(value).__name__},"
        values = _parts(name, value)
    return InputError(
        f"{name}{kind} cannot be sent to workers ({error}); open files, locks and connections "
        "inside the body, or in the pool's initializer"
    )


def _first_refused(
    values: Iterable[tuple[str, Any]], pack: Callable[[Any], object], seen: set[int]
) -> tuple[str, Any, Exception] | None:
    for name, value in itertools.islice(values, MAX_PARTS):
        if id(value) not in seen:
            try:
                pack(value)
            except Exception as error:
                seen.add(id(value))
                return name, value, error
    return None


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        yield from ((f"{name}[{key!r:.40}]", item) for key, item in value.items())
    elif hasattr(value, "_asdict"):
        yield from value._asdict().items()
    elif isinstance(value, list | tuple):
        yield from ((f"{name}[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, FunctionType):
        cells = map(definitions.cell_contents, value.__closure__ or ())
        pairs = zip(value.__code__.co_freevars, cells, strict=True)
        yield from ((variable, cell[0]) for variable, cell in pairs if cell)
        yield f"the defaults of {value.__name__}", value.__defaults__
        names = value.__globals__.keys() & set(value.__code__.co_names)
        yield from ((variable, value.__globals__[variable]) for variable in sorted(names))
    elif isinstance(value, MethodType):
        yield "self", value.__self__
    elif isinstance(value, functools.partial):
        yield from ((name, value.func), (f"{name}.args", value.args), *value.keywords.items())
    elif not hasattr(value, "close"):
        # A file or a connection is to blame as a whole.
        yield from ((f"{name}.{key}", item) for key, item in getattr(value, "__dict__", {}).items())
