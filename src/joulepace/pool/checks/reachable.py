"""Watches what a body changes in this very process, for pools that send it nowhere."""

import contextlib
import functools
import threading
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from joulepace.pool.checks.writes import listed
from joulepace.pool.shipping.code_names import scan
from joulepace.worker.bodies.blocks import BlockBody
from joulepace.worker.bodies.items import apply_to_items
from joulepace.worker.payloads.pickled import array_fingerprint
from joulepace.worker.state.audit import GLOBAL_GENERATORS, Record, named_arguments

_PLAIN = (str, bytes, int, float, np.generic, PurePath)


class LocalAudit:
    """Records what a body can reach by its arguments and its module's variables, before a call."""

    def __init__(self, body: Any, args: tuple[Any, ...]) -> None:
        if body is apply_to_items:
            body, args = args[0], ()
        self._arguments = dict(named_arguments(body, args))
        function = _function_of(body)
        self._own_modules = {"__main__", getattr(function, "__module__", "")}
        self._names: set[str] = set()
        # These are the body, and the functions of its module that it can call.
        self.functions: list[FunctionType] = []
        self._follow(function)
        self._body = body.body if type(body) is BlockBody else body
        self._before = self._record()

    def changes(self) -> tuple[list[str], list[str]]:
        """Return the names of what has been written to since, and of the generators drawn from."""
        changes = self._record().changes_since(self._before)
        # Another thread of the program may have drawn from those of the whole process.
        unused = () if "random" in self._names else GLOBAL_GENERATORS
        return (
            sorted(name for name, is_generator in changes.items() if not is_generator),
            sorted(name for name in changes if changes[name] and name not in unused),
        )

    def _follow(self, function: object) -> None:
        if type(function) is not FunctionType or function in self.functions:
            return
        if function.__module__ in self._own_modules:
            self.functions.append(function)
            self._names |= scan(function.__code__).names
            for _, value in _variables_of(function):
                self._follow(_function_of(value))

    def _variables(self) -> dict[str, Any]:
        return dict(pair for function in self.functions for pair in _variables_of(function))

    def _record(self) -> Record:
        values = {**self._variables(), **self._arguments, "the body": self._body}
        return Record(values.items(), self._own_modules)


class ThreadAudit(LocalAudit):
    """Warns of state that makes a body's rows on several threads differ from serial ones."""

    def __init__(self, body: Any, args: tuple[Any, ...]) -> None:
        super().__init__(body, args)
        self._thread_locals = sorted(
            name
            for name, value in (self._variables() | self._arguments).items()
            if isinstance(value, threading.local) and vars(value)
        )

    def warnings(self, n: int, rows: object, has_initializer: bool) -> list[str]:
        """Return what there is to say after a call of `n` iterations."""
        written, drawn = self.changes()
        shapes = self._before.shapes
        # An array with about n rows is output, as is all that a body without rows writes.
        scratch = [
            name
            for name in written
            if name in shapes and not any(n <= size <= 2 * n for size in shapes[name])
        ]
        found = []
        if scratch and rows is not None:
            found.append(
                f"the body writes to {listed(scratch)}, which all threads share; if that is "
                "scratch space, they overwrite each other's values, so make it inside the body"
            )
        if drawn:
            found.append(
                f"the body draws from the random generator {listed(drawn)}, which gives the "
                "threads other numbers in every run; give the loop `seed`, and use `rng`"
            )
        if self._thread_locals and not has_initializer:
            found.append(
                f"the body uses {listed(self._thread_locals)}, whose attributes only the calling "
                "thread has; set them in the pool's initializer, or pass them as arguments"
            )
        return found


class RankAudit(LocalAudit):
    """Finds what would make the ranks' rows a mixture. `rank_warnings` judges the findings."""

    def __init__(self, body: Any, args: tuple[Any, ...], shared: Mapping[int, Any]) -> None:
        """`shared` has the bytes of each shared array."""
        super().__init__(body, args)
        self._values = self._before.values() | {
            f"shared array {key + 1}": array_fingerprint(content) for key, content in shared.items()
        }
        if body is apply_to_items:
            # Other objects would show their addresses.
            plain = [part for item in args[-1].items for part in item if isinstance(part, _PLAIN)]
            self._values["the map's items"] = zlib.crc32(ascii(plain).encode())

    def findings(self, own_ranks: Iterable[int]) -> dict[str, Any]:
        """Return, as plain data, the values before the call, and what the call has changed."""
        written, drawn = self.changes()
        values = {name: repr(value) for name, value in self._values.items()}
        return {
            "ranks": list(map(repr, own_ranks)),
            "values": values,
            "written": written,
            "drawn": drawn,
        }


def rank_warnings(findings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return what there is to say about one call, given the findings of each rank."""
    first = findings[0]["values"]
    written, drawn = (
        {name for own in findings for name in own[key]} for key in ("written", "drawn")
    )
    differing = {
        name
        for own in findings
        for name, value in own["values"].items()
        if first.get(name, value) != value
    }
    # A program that passes each rank its own number knows what it is doing.
    differing = {
        name
        for name in differing
        if any(own["values"].get(name) not in own["ranks"] for own in findings)
    }
    found = []
    if differing - written:
        found.append(
            f"the ranks have different values of {listed(sorted(differing - written))}, so the "
            "result is a mixture; give all the same data, as by comm.bcast or one seed"
        )
    if written:
        found.append(
            f"the body changes {listed(sorted(written))}, of which each rank sees only its own "
            "chunks' changes; return the values, or write to an array from pool.shared"
        )
    if drawn:
        found.append(
            f"the body draws from the random generator {listed(sorted(drawn))}, of which each rank "
            "has its own; give the loop `seed`, and use the argument `rng`"
        )
    return found


def _function_of(value: Any) -> Any:
    """Return the function inside a wrapper, or else the value itself."""
    if type(value) is BlockBody:
        return _function_of(value.body)
    if isinstance(value, functools.partial):
        return _function_of(value.func)
    return value.__func__ if isinstance(value, MethodType) else value


def _variables_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name in scan(function.__code__).globals & function.__globals__.keys():
        yield name, function.__globals__[name]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            yield name, cell.cell_contents
