"""Finds what a body has written to in a worker, where the caller will never see it."""

import contextlib
import functools
import inspect
import operator
import pickle
import random
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Container, Iterable, Iterator
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from joulepace.worker.bodies.blocks import BlockBody
from joulepace.worker.bodies.items import Task
from joulepace.worker.payloads import definitions, pickled
from joulepace.worker.payloads._fast import Keywords, mapping_of
from joulepace.worker.payloads.mapped import WRITABLE_MAPPINGS
from joulepace.worker.state import variables

# A record follows at most this many objects from one variable, and no deeper than this.
MAX_OBJECTS = 5000
MAX_DEPTH = 12
# These are the names of the generators that Python and NumPy keep for a whole process.
GLOBAL_GENERATORS = ("random", "numpy.random")

_SCALARS = frozenset([type(None), bool, int, float, complex, str, bytes, variables.Missing])
_GENERATORS = frozenset(["Generator", "RandomState", "BitGenerator", "Random"])


class Record:
    """A record of everything writable that some named values lead to, at one moment.

    Installed packages keep caches in their objects, so there only the contents of arrays count.
    """

    def __init__(
        self,
        values: Iterable[tuple[str, Any]],
        own_modules: Container[str],
        max_objects: int | None = None,
    ) -> None:
        self._own_modules = own_modules
        # Each name has a value that changes when the object of that name does.
        self._marks: dict[str, object] = {}
        self._generators = set(GLOBAL_GENERATORS)
        # This has the shape of each array that is not shared, by its name.
        self.shapes: dict[str, tuple[int, ...]] = {}
        # The marks hold ids, so the objects must stay alive.
        self._alive: list[object] = []
        self._seen: set[int] = set()
        self._objects_left = 0
        for name, value in values:
            self._objects_left = MAX_OBJECTS if max_objects is None else max_objects
            # An object that resists being looked at must not make the loop fail.
            with contextlib.suppress(Exception):
                self._add_variable(name, value, 0)
        self._marks["random"] = random.getstate()
        # Its first use loads it, and then it has no seed.
        if "numpy.random" in sys.modules:
            self._marks["numpy.random"] = pickle.dumps(np.random.get_state())

    def changes_since(self, earlier: "Record") -> dict[str, bool]:
        """Return the name of each object that has changed, and whether it is a random generator."""
        return {
            name.removesuffix(" ="): name in self._generators
            for name, mark in self._marks.items()
            if [earlier._marks.get(name, mark)] != [mark]
        }

    def values(self) -> dict[str, object]:
        """Return each array's fingerprint, number and text, which other processes can compare."""
        scalars = {
            name.removesuffix(" ="): mark
            for name, mark in self._marks.items()
            if name.endswith(" =") and type(mark) in (int, float, str)
        }
        return scalars | {name: self._marks[name] for name in self.shapes}

    def _add_variable(self, name: str, value: Any, depth: int) -> None:
        """Record which object a name stands for, and that object."""
        self._alive.append(value)
        self._marks[f"{name} ="] = _mark(value)
        self._add(name, value, depth, is_strict=True)

    def _add(self, name: str, value: Any, depth: int, is_strict: bool) -> None:
        if type(value) in _SCALARS or id(value) in self._seen or isinstance(value, ModuleType):
            return
        if depth > MAX_DEPTH or self._objects_left <= 0:
            return
        self._objects_left -= 1
        self._seen.add(id(value))
        self._alive.append(value)
        if isinstance(value, np.ndarray):
            self._add_array(name, value, depth)
        elif isinstance(value, dict):
            self._add_items(name, value.items(), depth, is_strict)
        elif isinstance(value, list | tuple | set | deque):
            self._add_items(name, enumerate(value), depth, is_strict)
        elif isinstance(value, FunctionType):
            self._add_function(value, depth)
        elif isinstance(value, MethodType):
            self._add("self", value.__self__, depth + 1, is_strict)
            self._add(name, value.__func__, depth + 1, is_strict)
        elif isinstance(value, functools.partial):
            self._add(name, value.func, depth + 1, is_strict)
            self._add(f"{name}.args", value.args, depth + 1, is_strict)
            self._add(f"{name}.keywords", value.keywords, depth + 1, is_strict)
        else:
            self._add_object(name, value, depth, is_strict)

    def _add_array(self, name: str, array: Any, depth: int) -> None:
        mapping = mapping_of(array)
        if mapping is not None and (mapping in WRITABLE_MAPPINGS or memoryview(mapping).readonly):
            return
        if array.dtype.hasobject:
            self._add_items(name, enumerate(array.flat), depth, array.dtype == object)
        elif array.size:
            self.shapes[name] = array.shape
            self._marks[name] = pickled.array_fingerprint(np.asarray(array))

    def _add_items(
        self, name: str, items: Iterable[tuple[Any, Any]], depth: int, is_strict: bool
    ) -> None:
        pairs = list(items)
        self._alive.append(pairs)
        if is_strict:
            self._marks[name] = [(_mark(key), _mark(item)) for key, item in pairs]
        for key, item in pairs:
            if type(item) not in _SCALARS and self._objects_left > 0:
                self._add(f"{name}[{key!r:.40}]", item, depth + 1, is_strict)

    def _add_function(self, function: FunctionType, depth: int) -> None:
        if function.__module__ not in self._own_modules:
            return
        state = definitions.function_state(function)
        for name, cell in zip(function.__code__.co_freevars, state.cells, strict=True):
            self._add_variable(name, cell[0] if cell else variables.MISSING, depth + 1)
        defaults = state.defaults, state.keyword_defaults
        self._add(f"the defaults of {function.__name__}", defaults, depth + 1, is_strict=True)
        self._add_attributes(function.__name__, state.attributes, depth, is_strict=True)

    def _add_object(self, name: str, value: Any, depth: int, is_strict: bool) -> None:
        kind = type(value)
        if isinstance(value, type):
            if value.__module__ in self._own_modules:
                attributes = variables.class_attributes(value)
                self._add_attributes(value.__name__, attributes, depth, is_strict=True)
        elif _is_generator(value):
            self._generators.add(name)
            with contextlib.suppress(NotImplementedError):
                self._marks[name] = pickle.dumps(value)
        elif hasattr(kind, "has_sorted_indices"):
            # SciPy sorts a sparse matrix's entries in place when it first needs them in order.
            self._marks[name] = pickled.array_fingerprint(np.sort(value.data, axis=None))
        elif kind.__name__ == "builtin_function_or_method":
            self._add(f"{name}.__self__", value.__self__, depth + 1, is_strict)
        elif not definitions.is_wrapper(value):
            is_own = kind.__module__ in self._own_modules or kind in (SimpleNamespace, Namespace)
            if is_strict and not is_own:
                self._marks[name] = _opaque_mark(value)
            self._add_attributes(name, _attributes(value), depth, is_own)

    def _add_attributes(
        self, name: str, attributes: dict[str, Any], depth: int, is_strict: bool
    ) -> None:
        if is_strict:
            self._marks[name] = set(attributes)
        for key, value in attributes.items():
            if is_strict:
                self._add_variable(f"{name}.{key}", value, depth + 1)
            else:
                self._add(f"{name}.{key}", value, depth + 1, is_strict)


def named_arguments(body: Any, args: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Yield the arguments that follow a body's start and stop, each with its parameter's name."""
    names: list[str] = []
    if type(body) is BlockBody:
        body, args = body.body, list(args)[1:]
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(body).parameters.values()
        names = [each.name for each in parameters if each.kind < each.VAR_POSITIONAL][2:]
    for index, value in enumerate(args):
        if type(value) is Keywords:
            yield from value.items()
        elif type(value) is Task:
            # Under every executor of processes, a task may change its copies of its arguments.
            given = {f"args[{at}]": arg for at, arg in enumerate(value.args)} | value.kwargs
            for name, part in {"the function": value.function, **given}.items():
                if type(part) is FunctionType or _is_generator(part):
                    yield name, part
        else:
            yield names[index] if index < len(names) else f"args[{index}]", value


def _mark(value: object) -> object:
    return value if type(value) in _SCALARS else ("id", id(value))


def _is_generator(value: object) -> bool:
    return any(
        cls.__name__ in _GENERATORS and cls.__module__.startswith(GLOBAL_GENERATORS)
        for cls in type(value).__mro__
    )


def _attributes(value: Any) -> dict[str, Any]:
    """Return an object's attributes, but for those that only cache what a property computes."""
    kind = type(value)
    attributes = dict(getattr(value, "__dict__", {}))
    for cls in kind.__mro__:
        for name, member in vars(cls).items():
            if isinstance(member, functools.cached_property):
                attributes.pop(name, None)
            elif "__slots__" in vars(cls) and inspect.ismemberdescriptor(member):
                attributes[name] = getattr(value, name, variables.MISSING)
    return attributes


def _opaque_mark(value: Any) -> object:
    """Return what shows of the state of a buffer, an iterator or a file in memory."""
    with contextlib.suppress(TypeError, ValueError, BufferError):
        return pickled.fingerprint([memoryview(value).tobytes()])
    if type(value).__module__ == "_io":
        return value.getvalue() if hasattr(value, "getvalue") and not value.closed else None
    return (repr(value), operator.length_hint(value)) if isinstance(value, Iterator) else None
