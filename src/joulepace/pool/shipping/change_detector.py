"""Takes snapshots that tell whether a value would still pickle as it did, without pickling it."""

import contextlib
import ctypes
import datetime
import decimal
import enum
import functools
import logging
import numbers
import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Container
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import cloudpickle
import numpy as np

from joulepace.pool.shipping._sender import Snapshot
from joulepace.pool.shipping.code_names import scan
from joulepace.worker.payloads import definitions, pickled, reducers
from joulepace.worker.state import variables

# Beyond this many objects that hold others, a snapshot costs more than a pickle.
MAX_OBJECTS = 2000

_IMMUTABLE = frozenset([type(None), bool, int, float, complex, str, bytes, range, object])
# The pickle of one of these never changes, since it is a name or a fixed value.
_FIXED = (
    *(type, enum.Enum, logging.Logger, ctypes.CDLL, np.number, np.bool_, np.dtype, np.ufunc),
    *(numbers.Rational, decimal.Decimal, datetime.date, datetime.timedelta, PurePath, re.Pattern),
)
_DICTS = (dict, OrderedDict, Counter, defaultdict)
_HEAP_TYPE = 1 << 9
_IMMUTABLE_TYPE = 1 << 8


class _UntrackableError(Exception):
    """A value holds something that can change without a snapshot's noticing."""


class SnapshotBuilder:
    """Walks values as the pickler would, and lists what is to be checked later.

    It stops at the user's classes and functions' globals, which are variables of their own.
    """

    def __init__(
        self, own_modules: Container[str], goes_by_reference: Callable[[Any], bool]
    ) -> None:
        """Take the contents of the objects for which `goes_by_reference` is true as unchanging."""
        self._own_modules = own_modules
        self._goes_by_reference = goes_by_reference
        self._snapshot = Snapshot()
        self._seen: dict[int, object] = {}

    def build(self, value: Any, is_inside: bool = False) -> Snapshot | None:
        """Return a snapshot of a value, or of what a function or class holds, if there is one."""
        if cloudpickle.list_registry_pickle_by_value():
            return None
        try:
            if not is_inside:
                self._add(value)
            elif isinstance(value, type):
                self._add_class(value)
            else:
                self._add_function(value)
        except (_UntrackableError, RecursionError):
            return None
        return self._snapshot

    def _add(self, value: Any) -> None:
        kind = type(value)
        if kind in _IMMUTABLE or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if len(self._seen) > MAX_OBJECTS:
            raise _UntrackableError
        if self._goes_by_reference(value) or isinstance(value, ModuleType):
            return
        if reducers.is_dispatcher(value) and value.__module__ in self._own_modules:
            self._snapshot.expect(value.registry.copy, value.registry.copy())
            self._add_all(value.registry.values())
        elif definitions.is_imported(value):
            self._add_binding(value)
        elif isinstance(value, type) and value.__module__ not in self._own_modules:
            if not value.__flags__ & _IMMUTABLE_TYPE:
                self._add_class(value)
        elif isinstance(value, _FIXED) or reducers.is_c_function(value):
            return
        elif kind is FunctionType:
            self._add_function(value)
        elif kind in (np.ndarray, np.memmap, np.recarray) and not value.dtype.hasobject:
            self._snapshot.expect(functools.partial(_array_state, value), _array_state(value))
        elif kind in (list, set, deque, *_DICTS):
            self._add_container(value)
        elif isinstance(value, tuple | frozenset) and not getattr(value, "__dict__", None):
            self._add_all(value)
        else:
            self._add_all(self._parts_of(value))

    def _add_all(self, values: Any) -> None:
        if not _IMMUTABLE.issuperset(map(type, values)):
            for value in values:
                self._add(value)

    def _add_container(self, container: Any) -> None:
        if type(container) in (list, dict):
            self._snapshot.expect_same_items(container)
        else:
            self._snapshot.expect(functools.partial(_ids, container), _ids(container))
            # The ids stand for the items only while those live.
            self._snapshot.keep(container.copy())
        self._add_all(container)
        if isinstance(container, dict):
            self._add_all(container.values())

    def _parts_of(self, value: Any) -> list[object]:
        """Return the objects on which a value's pickle depends."""
        kind = type(value)
        if kind is MethodType:
            return [value.__func__, value.__self__]
        if kind is functools.partial:
            return [value.func, value.args, value.keywords, vars(value)]
        if kind in (staticmethod, classmethod):
            return [value.__func__]
        if kind is functools.cached_property:
            return [value.func]
        if kind is property:
            return [value.fget, value.fset, value.fdel]
        if kind is BuiltinFunctionType:
            return [value.__self__]
        if definitions.is_wrapper(value) and kind.__module__ not in self._own_modules:
            return [value.__wrapped__]
        if _pickles_as_its_attributes(kind):
            return self._attributes_of(value)
        raise _UntrackableError

    def _attributes_of(self, value: Any) -> list[object]:
        parts: list[object] = [type(value), getattr(value, "__dict__", None)]
        for cls in type(value).__mro__:
            for name, member in vars(cls).items():
                if "__slots__" in vars(cls) and isinstance(member, MemberDescriptorType):
                    parts.append(self._expect_attribute(value, name))
        return parts

    def _expect_attribute(self, owner: object, name: str) -> Any:
        value = getattr(owner, name, variables.MISSING)
        self._snapshot.expect_attribute(owner, name, value)
        return value

    def _add_binding(self, definition: Any) -> None:
        """Expect the name under which one of the user's definitions travels to stay its own."""
        if definition.__module__ in self._own_modules:
            owner = sys.modules[definition.__module__]
            for name in definition.__qualname__.split("."):
                self._snapshot.expect_entry(vars(owner), name, variables.attribute(owner, name))
                owner = getattr(owner, name)

    def _add_class(self, cls: type) -> None:
        table = vars(cls)
        self._snapshot.expect(table.__len__, len(table))
        for name, value in variables.class_attributes(cls).items():
            self._snapshot.expect_entry(table, name, value)
            self._add(value)

    def _add_function(self, function: FunctionType) -> None:
        self._expect_attribute(function, "__code__")
        self._add(vars(function))
        for name in ("__defaults__", "__kwdefaults__"):
            self._add(self._expect_attribute(function, name))
        for cell in function.__closure__ or ():
            self._add_cell(cell)
        if not definitions.home_module(function, self._own_modules):
            # Such a function takes its globals along.
            for name in scan(function.__code__).globals:
                value = function.__globals__.get(name, variables.MISSING)
                self._snapshot.expect_entry(function.__globals__, name, value)
                self._add(value)

    def _add_cell(self, cell: CellType) -> None:
        if not definitions.cell_contents(cell):
            raise _UntrackableError
        self._add(self._expect_attribute(cell, "cell_contents"))


def _array_state(array: Any) -> tuple[Any, ...]:
    return array.shape, array.dtype, pickled.array_fingerprint(array)


def _ids(container: Any) -> list[int]:
    values = container.values() if isinstance(container, dict) else ()
    return [*map(id, container), *map(id, values)]


def _pickles_as_its_attributes(kind: type) -> bool:
    if kind is SimpleNamespace:
        return True
    is_python = all(
        cls.__flags__ & _HEAP_TYPE and not cls.__flags__ & _IMMUTABLE_TYPE
        for cls in kind.__mro__[:-1]
    )
    hooks = "__reduce_ex__", "__reduce__", "__getstate__"
    with contextlib.suppress(AttributeError):
        return is_python and all(getattr(kind, name) is getattr(object, name) for name in hooks)
    return False
