"""Keeps the variables of the user's own modules in workers as they are in the caller.

A worker imports such a module afresh. After `settings.GRAVITY = 1.6` in the program, the rows that
the caller computes would otherwise follow one value, and those of the workers another.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from joulepace.common.errors import InputError
from joulepace.pool.shipping.change_detector import ChangeDetector, UnwatchableError, global_names
from joulepace.worker._packets import NO_PAYLOAD, Payload
from joulepace.worker.payloads import pickled as pickles
from joulepace.worker.user_modules import Collector


class GlobalsTracker:
    """Of the variables that the bodies of one pool name, directly or through their functions."""

    def __init__(self, is_constant: Callable[[object], bool]) -> None:
        self.sources = Collector()
        self.has_code = False
        self._is_constant = is_constant
        # By module and name, as last seen.
        self._values: dict[tuple[str, str], object] = {}
        self._tables: list[tuple[dict[str, object], str, object]] = []
        self._watches: list[ChangeDetector] = []
        self._parcel: Payload | None = NO_PAYLOAD
        self._module_count = 0

    def follow(self, body: object) -> None:
        self.sources.refresh()
        count = len(self._values)
        self._visit(body, (), set())
        if len(self._values) > count:
            self._parcel = None

    def capture(self) -> Payload:
        """The same object for as long as nothing changes."""
        if len(sys.modules) != self._module_count:
            self._module_count = len(sys.modules)
            self.sources.refresh()
        if self._parcel is None or not self._holds():
            # None for as long as packing fails.
            self._parcel = None
            self._parcel = self._pack()
        return self._parcel

    def _holds(self) -> bool:
        for table, name, value in self._tables:
            if table.get(name) is not value:
                return False
        for watch in self._watches:  # noqa: SIM110
            if not watch.holds():
                return False
        return True

    def _pack(self) -> Payload:
        sent, self._tables, self._watches = [], [], []
        for (module, name), before in list(self._values.items()):
            table = vars(sys.modules[module]) if module in sys.modules else {}
            value = table.get(name)
            if _is_defined_as(value, module, name):
                if value is not before:
                    raise InputError(
                        f"{module}.{name} has been defined anew, and the workers have the old one; "
                        "make a new pool after a reload"
                    )
            elif name in table and not isinstance(value, ModuleType):
                with contextlib.suppress(UnwatchableError):
                    self._watches.append(ChangeDetector(value, self._is_constant))
                    sent.append((module, name, value))
            self._values[module, name] = value
            self._tables.append((table, name, value))
        pickler = pickles.Pickler()
        frames = pickler.snapshot(sent)
        self.has_code = pickler.has_code
        return Payload(frames) if sent else NO_PAYLOAD

    def _is_own(self, module: object) -> bool:
        return module == "__main__" or module in self.sources.texts

    def _visit(self, value: Any, attributes: tuple[str, ...], seen: set[object]) -> None:
        """`attributes` are the names in the code that leads here."""
        is_module = isinstance(value, ModuleType)
        if (key := (id(value), attributes * is_module)) in seen:
            return
        seen.add(key)
        if is_module:
            if self._is_own(value.__name__):
                self._visit_table(vars(value), attributes, attributes, seen)
        elif isinstance(value, FunctionType) and self._is_own(value.__module__):
            attributes = tuple(_all_names(value.__code__))
            self._visit_table(value.__globals__, global_names(value.__code__), attributes, seen)
        for each in _leads(value, self._is_own):
            self._visit(each, attributes, seen)

    def _visit_table(
        self, table: dict[str, Any], names: Any, attributes: tuple[str, ...], seen: set[object]
    ) -> None:
        for name in table.keys() & set(names):
            if table.get("__name__") in self.sources.texts and not name.startswith("__"):
                self._values.setdefault((table["__name__"], name), table[name])
            self._visit(table[name], attributes, seen)


def _leads(value: Any, is_own: Callable[[object], bool]) -> Iterator[object]:
    """What else may run when `value` is used."""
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
            yield from vars(cls).values() if is_own(cls.__module__) else ()
    elif isinstance(value, staticmethod | classmethod | property):
        yield value.fget if isinstance(value, property) else value.__func__
    elif is_own(type(value).__module__):
        yield type(value)


def _all_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _all_names(inner)


def _is_defined_as(value: object, module: str, name: str) -> bool:
    found = getattr(value, "__module__", None), getattr(value, "__qualname__", None)
    return callable(value) and found == (module, name)
