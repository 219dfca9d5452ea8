"""Keeps the global variables of the user's own modules in workers as they are in the caller.

A worker imports such a module afresh. After `settings.GRAVITY = 1.6` in the program, the rows that
the caller computes would otherwise follow one value, and those of the workers another.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from joulepace.common.errors import InputError
from joulepace.pool.shipping._sender import MISSING, Snapshot
from joulepace.pool.shipping.change_detector import global_names, take_snapshot
from joulepace.worker.payloads import pickled
from joulepace.worker.protocol._packets import NO_PAYLOAD, Payload
from joulepace.worker.user_modules import GlobalVariable, ModuleSources, UserModuleCollector


class GlobalsTracker:
    """Tracks the global variables that a pool's bodies name, directly or through functions."""

    def __init__(self, is_constant: Callable[[object], bool]) -> None:
        # Whether the variables, as last packed, hold byte code.
        self.has_code = False
        self._is_constant = is_constant
        self._modules = UserModuleCollector()
        self._module_count = 0
        # The value that each variable had when it was last seen, by module and name.
        self._values: dict[tuple[str, str], object] = {}
        self._payload = NO_PAYLOAD
        # This is None while the payload is out of date.
        self._snapshot: Snapshot | None = None

    def follow(self, body: object) -> None:
        """Start to track the variables that this body can reach."""
        self._modules.refresh()
        count = len(self._values)
        self._visit(body, (), set())
        if len(self._values) > count:
            self._snapshot = None

    def capture(self) -> tuple[ModuleSources, Payload, Snapshot]:
        """Return the user's modules and their variables, each the same object until it changes.

        For as long as the snapshot that comes with them is current, the answer stays the same.
        """
        if len(sys.modules) != self._module_count:
            self._module_count = len(sys.modules)
            self._modules.refresh()
        if self._snapshot is None or not self._snapshot.is_current():
            # It stays None if packing fails, so that the next call fails too.
            self._snapshot = None
            self._payload, self._snapshot = self._pack()
        sources = self._modules.sources
        own_state = [(self._modules, "sources", sources), (self, "_snapshot", self._snapshot)]
        lengths = [(sys.modules, self._module_count)]
        return sources, self._payload, self._snapshot.extended(own_state, lengths)

    def _pack(self) -> tuple[Payload, Snapshot]:
        variables: list[GlobalVariable] = []
        entries: list[tuple[dict[Any, Any], object, object]] = []
        checks: list[Callable[[], bool]] = []
        for (module, name), last_seen in list(self._values.items()):
            table = vars(sys.modules[module]) if module in sys.modules else {}
            value = table.get(name, MISSING)
            if _is_defined_as(value, module, name):
                if value is not last_seen:
                    raise InputError(
                        f"{module}.{name} has been defined anew, and the workers have the old one; "
                        "make a new pool after a reload"
                    )
            elif name in table and not isinstance(value, ModuleType):
                snapshot = take_snapshot(value, self._is_constant)
                if snapshot is not None:
                    checks.append(snapshot.is_current)
                    variables.append((module, name, value))
            self._values[module, name] = value
            entries.append((table, name, value))
        pickler = pickled.Pickler()
        frames = pickler.snapshot(variables)
        self.has_code = pickler.has_code
        return Payload(frames) if variables else NO_PAYLOAD, Snapshot(entries, [], [], checks)

    def _is_own(self, module: object) -> bool:
        return module == "__main__" or module in self._modules.sources

    def _visit(self, value: Any, attributes: tuple[str, ...], seen: set[object]) -> None:
        """Track what `value` reaches. `attributes` are the names in the code that leads here."""
        is_module = isinstance(value, ModuleType)
        # A module is visited again from other code, which may name other attributes of it.
        key = (id(value), attributes) if is_module else id(value)
        if key in seen:
            return
        seen.add(key)
        if is_module:
            if self._is_own(value.__name__):
                self._visit_globals(vars(value), attributes, attributes, seen)
        elif isinstance(value, FunctionType) and self._is_own(value.__module__):
            attributes = tuple(_all_names(value.__code__))
            self._visit_globals(value.__globals__, global_names(value.__code__), attributes, seen)
        for reachable in _reachable_from(value, self._is_own):
            self._visit(reachable, attributes, seen)

    def _visit_globals(
        self,
        table: dict[str, Any],
        names: Iterable[str],
        attributes: tuple[str, ...],
        seen: set[object],
    ) -> None:
        for name in table.keys() & set(names):
            if table.get("__name__") in self._modules.sources and not name.startswith("__"):
                self._values.setdefault((table["__name__"], name), table[name])
            self._visit(table[name], attributes, seen)


def _reachable_from(value: Any, is_own: Callable[[object], bool]) -> Iterator[object]:
    """Yield the other functions, classes and values that may come into play with `value`."""
    if isinstance(value, FunctionType):
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):
                yield cell.cell_contents
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, functools.partial):
        yield from (value.func, *value.args)
    elif isinstance(value, type):
        for cls in value.__mro__:
            if is_own(cls.__module__):
                yield from vars(cls).values()
    elif isinstance(value, staticmethod | classmethod | property):
        yield value.fget if isinstance(value, property) else value.__func__
    elif is_own(type(value).__module__):
        yield type(value)


def _all_names(code: CodeType) -> Iterator[str]:
    """Yield every name in some code, since any of them may be an attribute of a module."""
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _all_names(inner)


def _is_defined_as(value: object, module: str, name: str) -> bool:
    """Tell whether a value is a function or class that was defined under this very name."""
    found = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    return callable(value) and found == (module, name)
