"""The caller's handles on the values that workers store."""

import itertools
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from joulepace.pool.shipping._sender import KeyReleaser
from joulepace.worker.payloads import pickled
from joulepace.worker.protocol._packets import Payload
from joulepace.worker.protocol.frames import Frames
from joulepace.worker.protocol.reusable_files import ReusableFiles

# The pools of one MPI job share their workers, so keys are unique in the process.
_KEYS = itertools.count()


class Stored:
    """A payload that goes to each worker once. They keep it for as long as this object lives."""

    def __init__(self, frames: Frames, released_keys: deque[int], has_code: bool = False) -> None:
        """Put the key into `released_keys` when this object is gone."""
        self.key = next(_KEYS)
        self.payload = Payload(frames)
        # A worker of another Python cannot open a payload with byte code.
        self.has_code = has_code
        # A worker must have these too. None of them needs any others.
        self.needs: Sequence[Stored] = ()
        self._releaser = KeyReleaser(self.key, released_keys)

    def freeze(self) -> None:
        """Make the payload safe from changes that the program makes before it is sent."""


class StoredArray(Stored):
    """A large array. Its payload is a view of the program's own array, unless it is frozen."""

    def __init__(self, released_keys: deque[int], files: ReusableFiles) -> None:
        super().__init__((), released_keys)
        self.array: Any = None
        self._files = files
        self._is_frozen = False

    def lend(self, array: Any) -> None:
        """Let this array, which has the stored content, serve any worker that lacks that."""
        if self.array is None:
            self.array = np.asarray(array)
            self.payload = Payload(pickled.pack(self.array), self._files)

    def take_back(self) -> None:
        """Let go of the program's array, which may change or be freed from now on."""
        self.array = None
        self.payload = Payload()

    def freeze(self) -> None:
        if not self._is_frozen:
            copy = self.array.copy("K")
            self.take_back()
            self.lend(copy)
            self._is_frozen = True
