"""Empties a worker's `lru_cache` of a function once a variable that it reads has changed."""

import inspect
from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any

from joulepace.worker.state import variables
from joulepace.worker.state.variables import Address


def clear_outdated(addresses: Iterable[Address], changed_names: set[str]) -> None:
    """Clear the caches at these addresses whose functions use one of these names."""
    for address in addresses:
        # A cached function of a module is known by the function inside it.
        path = address.path[:-1] if address.path[-1] == "__wrapped__" else address.path
        cached = variables.read_in_worker(Address(address.module, path)) if address.module else None
        if hasattr(type(cached), "cache_clear") and _names_used_by(cached, set()) & changed_names:
            cached.cache_clear()  # type: ignore[union-attr]


def _names_used_by(value: Any, seen: set[FunctionType]) -> set[str]:
    """Return the names in a function's code, and in that of the global functions that it calls."""
    function = inspect.unwrap(value) if callable(value) else None
    if type(function) is not FunctionType or function in seen:
        return set()
    seen.add(function)
    names = _names_in(function.__code__)
    return names.union(*(_names_used_by(function.__globals__.get(name), seen) for name in names))


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)
