"""Takes shared arrays to workers on other machines, and applies the writes that come back."""

import mmap
from collections.abc import Mapping
from typing import Any

import numpy as np

from joulepace.common.errors import InputError
from joulepace.pool.shipping.large_arrays import LargeArrays
from joulepace.pool.shipping.stored import StoredArray
from joulepace.worker.payloads import safe
from joulepace.worker.protocol._packets import Payload
from joulepace.worker.protocol.frames import Frames


class SharedWrites:
    """Holds the shared arrays of one call as they were when it began."""

    def __init__(self, copies: LargeArrays) -> None:
        self._copies = copies
        # Each of these is keyed by a mapping's key.
        self.originals: dict[int, StoredArray] = {}
        self._memories: dict[int, Any] = {}
        # This is the payload of `SharedContents`, and a new object whenever it changes.
        self.contents = Payload()

    def add(self, memories: Mapping[int, mmap.mmap]) -> None:
        """Add the mappings with these keys to the call, unless they are in it."""
        for key in memories.keys() - self.originals.keys():
            self._memories[key] = np.frombuffer(memories[key], np.uint8)
            self.originals[key] = self._copies.store(self._memories[key])
            self.originals[key].freeze()
            pairs = [(key, original.key) for key, original in self.originals.items()]
            self.contents = Payload(safe.pack(pairs))

    def apply(self, frames: Frames) -> None:
        """Write to the caller's arrays what one chunk has written to a worker's copies."""
        for key, start, written in safe.unpack(frames):
            span = slice(start, start + len(written))
            present, original = self._memories[key][span], self.originals[key].array[span]
            is_written = written != original
            if (is_written & (present != original)).any():
                raise InputError(
                    "two chunks have written to the same element of a shared array; let each "
                    "write only its own rows, or return what it would add, and use `reduce`"
                )
            np.copyto(present, written, where=is_written)
