"""Data that goes to each worker once. It is known by its identity, wherever it turns up."""

import contextlib
import itertools
import weakref
from collections import deque
from typing import Any

import numpy as np

from joulepace.common.errors import InputError
from joulepace.pool.shipping.change_detector import ChangeDetector, UnwatchableError
from joulepace.pool.shipping.module_globals import GlobalsTracker
from joulepace.worker import _results as rows
from joulepace.worker._packets import Payload
from joulepace.worker.payloads import _fast as plain
from joulepace.worker.payloads import pickled as pickles
from joulepace.worker.payloads.frames import Frames

# Pools of one MPI job share their workers, so keys are unique in the process.
_KEYS = itertools.count()


class Constants:
    def __init__(self) -> None:
        self.parcels: dict[int, Payload] = {}
        # Of the small lists and dicts, which cannot be made read-only.
        self.watches: dict[int, ChangeDetector] = {}
        self.modules = GlobalsTracker(self.holds)
        self.with_code: set[int] = set()
        # Those that the program has let go of, and that workers may still hold.
        self.released: deque[int] = deque()
        self._keys_by_id: dict[int, int] = {}
        self.packer = plain.Packer(self._keys_by_id)
        self._pinned: list[object] = []

    def add(self, value: object) -> Any:
        """Returns a copy, so that no later change can make the caller and the workers differ."""
        if self.holds(value):
            return value
        pickler = pickles.Pickler()
        try:
            frames = pickler.snapshot(value)
            copy = rows.read_only(pickles.unpack_at_home(frames))
        except Exception as error:
            raise cannot_travel("the constant", error) from error
        key = self._keys_by_id[id(copy)] = self.keep(frames, pickler.has_code)
        with contextlib.suppress(TypeError):
            weakref.finalize(copy, self._release, id(copy), key)
            return copy
        # Lists and dicts cannot tell when they are dropped, and their id must not be used again.
        self._pinned.append(copy)
        with contextlib.suppress(UnwatchableError):
            self.watches[key] = ChangeDetector(copy, lambda each: isinstance(each, np.ndarray))
        return copy

    def holds(self, value: object) -> bool:
        return id(value) in self._keys_by_id

    def check_unchanged(self, keys: list[int]) -> None:
        if not all(self.watches[key].holds() for key in keys if key in self.watches):
            raise InputError(
                "a constant has been changed, and the workers have it as it was; "
                "make a new one with pool.constant, or pass the value itself"
            )

    def keep(self, frames: Frames, has_code: bool) -> int:
        key = next(_KEYS)
        self.parcels[key] = Payload(frames)
        if has_code:
            self.with_code.add(key)
        return key

    def drop(self, key: int) -> None:
        del self.parcels[key]
        self.with_code.discard(key)
        self.released.append(key)

    def pickler(self) -> pickles.Pickler:
        return pickles.ConstantsPickler(self._keys_by_id) if self._keys_by_id else pickles.Pickler()

    def _release(self, identity: int, key: int) -> None:
        if self._keys_by_id.get(identity) == key:
            del self._keys_by_id[identity]
        self.drop(key)


def cannot_travel(what: str, error: Exception) -> InputError:
    return InputError(
        f"{what} cannot be sent to workers ({error}); "
        "open files, locks and connections inside the body"
    )
