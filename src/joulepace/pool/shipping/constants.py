"""Constants: data that goes to each worker once, and is recognised by its identity."""

import contextlib
import weakref
from collections import deque
from collections.abc import Container, Iterable
from typing import Any

import numpy as np

from joulepace.common.errors import InputError
from joulepace.pool.shipping._sender import Snapshot
from joulepace.pool.shipping.change_detector import SnapshotBuilder
from joulepace.pool.shipping.stored import Stored
from joulepace.pool.shipping.unsendable import unsendable
from joulepace.worker.bodies._results import read_only
from joulepace.worker.payloads import pickled


class Constant(Stored):
    """The workers' copy of one constant."""

    # This is the user's code that it leads to.
    definitions: list[Any]
    # Only arrays can be made read-only, so anything else is checked for changes, if it can be.
    snapshot: Snapshot | None = None


class ConstantRegistry:
    """The constants of one pool, each packed once and known to the workers by a key."""

    def __init__(self, own_modules: Container[str], released_keys: deque[int]) -> None:
        # These two are keyed by the id of the copy that stands for a constant.
        self.by_id: dict[int, Constant] = {}
        self.keys_by_id: dict[int, int] = {}
        self.by_key: dict[int, Constant] = {}
        self._own_modules = own_modules
        self._released_keys = released_keys
        self._pinned: list[object] = []

    def add(self, value: object) -> Any:
        """Register and return a copy, so that no later change makes caller and workers differ."""
        if id(value) in self.by_id:
            return value
        pickler = self._pickler()
        try:
            frames = pickler.snapshot(value)
            copy = read_only(pickled.unpack_in_caller(frames))
        except Exception as error:
            named = [("the constant", value)]
            raise unsendable(named, error, lambda part: self._pickler().pack(part)) from error
        constant = Constant(frames, self._released_keys, pickler.has_code)
        constant.definitions = pickler.definitions
        constant.snapshot = SnapshotBuilder(self._own_modules, _is_read_only).build(copy)
        self.by_id[id(copy)] = self.by_key[constant.key] = constant
        self.keys_by_id[id(copy)] = constant.key
        with contextlib.suppress(TypeError):
            weakref.finalize(copy, self._on_collected, id(copy), constant.key)
            return copy
        # Lists and dicts cannot tell when they are dropped, and their id must not be used again.
        self._pinned.append(copy)
        return copy

    def _pickler(self) -> pickled.StatePickler:
        return pickled.StatePickler(self._own_modules)

    def _on_collected(self, identity: int, key: int) -> None:
        if self.keys_by_id.get(identity) == key:
            del self.keys_by_id[identity], self.by_id[identity]
        del self.by_key[key]


def constants_among(needs: Iterable[Stored]) -> list[Constant]:
    """Return those of some stored values that are the program's constants."""
    return [stored for stored in needs if isinstance(stored, Constant)]


def check_unchanged(constants: Iterable[Constant]) -> None:
    """Raise `InputError` if the program has changed one of these constants."""
    for constant in constants:
        if constant.snapshot is not None and not constant.snapshot.is_current():
            raise InputError(
                "a constant has been changed, and the workers have it as it was; "
                "make a new one with pool.constant, or pass the value itself"
            )


def _is_read_only(value: Any) -> bool:
    return isinstance(value, np.ndarray) and not value.flags.writeable
