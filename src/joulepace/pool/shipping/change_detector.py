"""Takes snapshots that tell whether a value would still pickle as it did, without pickling it.

A function from `__main__`, a lambda or a closure travels with the values that it names. Workers
must see each change in those values, as the caller does.
"""

import contextlib
import dis
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np

from joulepace.pool.shipping._sender import MISSING, Snapshot

# Beyond these limits, checking a snapshot costs about as much as sending the value.
MAX_VALUES = 500
MAX_ARRAY_BYTES = 1 << 20

_IMMUTABLE = {type(None), bool, int, float, complex, str, bytes, range}


class _UntrackableError(Exception):
    """A value holds something that can change without a snapshot's noticing."""


def take_snapshot(value: object, is_constant: Callable[[object], bool]) -> Snapshot | None:
    """Record all that a pickle of `value` depends on, or return None if that is not possible.

    The objects for which `is_constant` is true are taken never to change.
    """
    if cloudpickle.list_registry_pickle_by_value():
        return None
    builder = _SnapshotBuilder(is_constant)
    try:
        builder.add(value)
    except _UntrackableError:
        return None
    return builder.build()


def global_names(code: CodeType) -> Iterator[str]:
    """Yield the global variables that some code uses, with those of the functions inside it."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from global_names(inner)


class _SnapshotBuilder:
    """Walks a value as the pickler would, and lists what is to be checked later."""

    def __init__(self, is_constant: Callable[[object], bool]) -> None:
        self._is_constant = is_constant
        self._entries: list[tuple[dict[Any, Any], object, object]] = []
        self._attributes: list[tuple[object, str, object]] = []
        self._lengths: list[tuple[Any, int]] = []
        self._checks: list[Callable[[], bool]] = []
        self._seen: dict[int, object] = {}
        self._array_bytes = 0

    def build(self) -> Snapshot:
        return Snapshot(self._entries, self._attributes, self._lengths, self._checks)

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind in _IMMUTABLE or id(value) in self._seen or self._is_constant(value):
            return
        self._seen[id(value)] = value
        if len(self._seen) > MAX_VALUES:
            raise _UntrackableError
        if isinstance(value, np.number | np.bool_ | np.dtype | np.ufunc) or _is_imported(value):
            return
        if kind is FunctionType:
            self._add_function(value)
        elif kind is functools.partial:
            for part in (value.func, value.args, value.keywords, vars(value)):
                self.add(part)
        elif kind is np.ndarray and not value.dtype.hasobject:
            self._add_array(value)
        elif kind in (tuple, frozenset, list, dict) and len(value) <= MAX_VALUES:
            self._add_container(value)
        else:
            raise _UntrackableError

    def _add_array(self, array: Any) -> None:
        self._array_bytes += array.nbytes
        if self._array_bytes > MAX_ARRAY_BYTES:
            raise _UntrackableError
        recorded = array.shape, array.dtype, array.tobytes()
        self._checks.append(lambda: (array.shape, array.dtype, array.tobytes()) == recorded)

    def _add_container(self, container: Any) -> None:
        if type(container) in (list, dict):
            self._lengths.append((container, len(container)))
        if type(container) is list:
            recorded = container.copy()
            self._checks.append(lambda: all(map(operator.is_, container, recorded)))
        for item in container:
            self.add(item)
            if type(container) is dict:
                self._add_entry(container, item)

    def _add_entry(self, table: dict[Any, Any], key: object) -> None:
        value = table.get(key, MISSING)
        self._entries.append((table, key, value))
        if value is not MISSING:
            self.add(value)

    def _add_function(self, function: FunctionType) -> None:
        self._attributes.append((function, "__code__", function.__code__))
        self.add(vars(function))
        for name in ("__defaults__", "__kwdefaults__"):
            self._attributes.append((function, name, getattr(function, name)))
            self.add(getattr(function, name))
        for cell in function.__closure__ or ():
            self._add_cell(cell)
        for name in set(global_names(function.__code__)):
            self._add_entry(function.__globals__, name)

    def _add_cell(self, cell: CellType) -> None:
        try:
            self._attributes.append((cell, "cell_contents", cell.cell_contents))
        except ValueError:
            raise _UntrackableError from None
        self.add(cell.cell_contents)


def _is_imported(value: Any) -> bool:
    """Tell whether a value travels as its name alone, for the worker to import."""
    if isinstance(value, ModuleType):
        return value.__name__ != "__main__" and sys.modules.get(value.__name__) is value
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        if callable(value) and value.__module__ != "__main__":
            path = value.__qualname__.split(".")
            return functools.reduce(getattr, path, sys.modules[value.__module__]) is value
    return False
