"""Tells whether a body would still pickle as it did, far quicker than pickling it again.

A function from `__main__`, a lambda or a closure travels with the values that it names. Workers
must see each change in those, as the caller does.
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

# Beyond these, watching costs about as much as sending.
MOST_VALUES = 500
MOST_ARRAY_BYTES = 1 << 20

_MISSING = object()
_FROZEN = {type(None), bool, int, float, complex, str, bytes, range}


class UnwatchableError(Exception):
    """The body holds something that can change unseen."""


class ChangeDetector:
    def __init__(self, body: object, is_constant: Callable[[object], bool]) -> None:
        self._is_constant = is_constant
        self._entries: list[tuple[dict[Any, Any], object, object]] = []
        self._attributes: list[tuple[object, str, object]] = []
        self._containers: list[tuple[Any, int]] = []
        self._lists: list[tuple[list[Any], list[Any]]] = []
        self._arrays: list[tuple[Any, object]] = []
        self._seen: dict[int, object] = {}
        self._array_bytes = 0
        if cloudpickle.list_registry_pickle_by_value():
            raise UnwatchableError
        self._add(body)

    def holds(self) -> bool:
        for table, key, value in self._entries:
            if table.get(key, _MISSING) is not value:
                return False
        try:
            for owner, name, value in self._attributes:
                if getattr(owner, name) is not value:
                    return False
        except ValueError:
            return False  # A closure's variable has been deleted.
        for container, length in self._containers:
            if len(container) != length:
                return False
        for listed, items in self._lists:
            if not all(map(operator.is_, listed, items)):
                return False
        for array, state in self._arrays:  # noqa: SIM110
            if _state(array) != state:
                return False
        return True

    def _add(self, value: Any) -> None:
        kind = type(value)
        if kind in _FROZEN or id(value) in self._seen or self._is_constant(value):
            return
        self._seen[id(value)] = value
        if len(self._seen) > MOST_VALUES:
            raise UnwatchableError
        if isinstance(value, np.number | np.bool_ | np.dtype | np.ufunc) or _is_imported(value):
            return
        if kind is FunctionType:
            self._add_function(value)
        elif kind is functools.partial:
            for each in (value.func, value.args, value.keywords, vars(value)):
                self._add(each)
        elif kind is np.ndarray and not value.dtype.hasobject:
            self._array_bytes += value.nbytes
            if self._array_bytes > MOST_ARRAY_BYTES:
                raise UnwatchableError
            self._arrays.append((value, _state(value)))
        elif kind in (tuple, frozenset, list, dict) and len(value) <= MOST_VALUES:
            self._add_container(value)
        else:
            raise UnwatchableError

    def _add_container(self, container: Any) -> None:
        if type(container) in (list, dict):
            self._containers.append((container, len(container)))
        if type(container) is list:
            self._lists.append((container, container.copy()))
        for each in container:
            self._add(each)
            if type(container) is dict:
                self._add_entry(container, each)

    def _add_entry(self, table: dict[Any, Any], key: object) -> None:
        value = table.get(key, _MISSING)
        self._entries.append((table, key, value))
        if value is not _MISSING:
            self._add(value)

    def _add_function(self, function: FunctionType) -> None:
        self._attributes.append((function, "__code__", function.__code__))
        self._add(vars(function))
        for name in ("__defaults__", "__kwdefaults__"):
            self._attributes.append((function, name, getattr(function, name)))
            self._add(getattr(function, name))
        for cell in function.__closure__ or ():
            self._add_cell(cell)
        for name in set(global_names(function.__code__)):
            self._add_entry(function.__globals__, name)

    def _add_cell(self, cell: CellType) -> None:
        try:
            self._attributes.append((cell, "cell_contents", cell.cell_contents))
        except ValueError:
            raise UnwatchableError from None
        self._add(cell.cell_contents)


def _state(array: Any) -> object:
    return array.shape, array.dtype, array.tobytes()


def global_names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from global_names(inner)


def _is_imported(value: Any) -> bool:
    """Whether it travels as its name, for the worker to import."""
    if isinstance(value, ModuleType):
        return value.__name__ != "__main__" and sys.modules.get(value.__name__) is value
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        if callable(value) and value.__module__ != "__main__":
            path = value.__qualname__.split(".")
            return functools.reduce(getattr, path, sys.modules[value.__module__]) is value
    return False
