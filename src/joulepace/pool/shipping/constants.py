"""Constants: data that goes to each worker once, and is recognised by its identity."""

import contextlib
import itertools
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from joulepace.common.errors import InputError
from joulepace.pool.shipping._sender import Snapshot
from joulepace.pool.shipping.change_detector import take_snapshot
from joulepace.worker._results import read_only
from joulepace.worker.payloads import pickled
from joulepace.worker.payloads._fast import FastPacker
from joulepace.worker.protocol._packets import Payload
from joulepace.worker.protocol.frames import Frames

# The pools of one MPI job share their workers, so keys are unique in the process.
_KEYS = itertools.count()


@dataclass(frozen=True)
class StoredBody:
    """A body that the workers hold as a constant, for as long as this object lives."""

    key: int
    # The constants that a worker needs in order to run it, itself included.
    needed_keys: list[int]
    snapshot: Snapshot


class ConstantRegistry:
    """The constants of one pool, each packed once and known to the workers by a key."""

    def __init__(self) -> None:
        self._payloads: dict[int, Payload] = {}
        self._keys_with_code: set[int] = set()
        self._keys_by_id: dict[int, int] = {}
        self._pinned: list[object] = []
        self.packer = FastPacker(self._keys_by_id)
        # Small lists and dicts cannot be made read-only, so they are checked for changes instead.
        self.snapshots: dict[int, Snapshot] = {}
        # The program has let go of these constants, and workers may still hold them.
        self.released_keys: deque[int] = deque()

    def add(self, value: object) -> Any:
        """Register and return a copy, so that no later change makes caller and workers differ."""
        if self.is_constant(value):
            return value
        pickler = pickled.Pickler()
        try:
            frames = pickler.snapshot(value)
            copy = read_only(pickled.unpack_in_caller(frames))
        except Exception as error:
            raise pickled.unsendable("the constant", error) from error
        key = self._keys_by_id[id(copy)] = self._store(frames, pickler.has_code)
        with contextlib.suppress(TypeError):
            weakref.finalize(copy, self._on_collected, id(copy), key)
            return copy
        # Lists and dicts cannot tell when they are dropped, and their id must not be used again.
        self._pinned.append(copy)
        if snapshot := take_snapshot(copy, lambda part: isinstance(part, np.ndarray)):
            self.snapshots[key] = snapshot
        return copy

    def store_body(self, body: object) -> StoredBody | None:
        """Make a body a constant, or return None if a change in it could go unnoticed."""
        snapshot = take_snapshot(body, self.is_constant)
        if snapshot is None:
            return None
        pickler = self.pickler()
        key = self._store(pickler.snapshot(body), pickler.has_code)
        stored = StoredBody(key, [*pickler.constant_keys, key], snapshot)
        weakref.finalize(stored, self._release, key)
        return stored

    def is_constant(self, value: object) -> bool:
        return id(value) in self._keys_by_id

    def payload(self, key: int) -> Payload:
        return self._payloads[key]

    def any_has_code(self, keys: Iterable[int]) -> bool:
        """Tell whether one of these constants holds byte code."""
        return not self._keys_with_code.isdisjoint(keys)

    def check_unchanged(self, keys: Iterable[int]) -> None:
        """Raise `InputError` if the program has changed one of these constants."""
        if not all(self.snapshots[key].is_current() for key in keys if key in self.snapshots):
            raise InputError(
                "a constant has been changed, and the workers have it as it was; "
                "make a new one with pool.constant, or pass the value itself"
            )

    def take_released_keys(self) -> Iterator[int]:
        """Yield, once each, the keys of the constants that workers may free."""
        while self.released_keys:
            yield self.released_keys.popleft()

    def pickler(self) -> pickled.Pickler:
        """Return a new pickler that writes the constants as their keys."""
        return pickled.ConstantsPickler(self._keys_by_id) if self._keys_by_id else pickled.Pickler()

    def _store(self, frames: Frames, has_code: bool) -> int:
        key = next(_KEYS)
        self._payloads[key] = Payload(frames)
        if has_code:
            self._keys_with_code.add(key)
        return key

    def _on_collected(self, identity: int, key: int) -> None:
        if self._keys_by_id.get(identity) == key:
            del self._keys_by_id[identity]
        self._release(key)

    def _release(self, key: int) -> None:
        del self._payloads[key]
        self._keys_with_code.discard(key)
        self.released_keys.append(key)
