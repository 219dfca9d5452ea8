"""Keeps every rank's copy of a shared array the same, by passing on what each has written."""

import itertools
import mmap
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from joulepace.common.errors import InputError
from joulepace.pool.shipping.mappings import share
from joulepace.worker.payloads._fast import mapping_of

# One rank's writes to one array are its key, a bit for each of its bytes, and the changed bytes.
Writes = tuple[int, bytes, bytes]


class SharedArrays:
    """All ranks make their arrays in the same order, so an array's number is its key."""

    def __init__(self) -> None:
        self._memories = weakref.WeakValueDictionary[int, mmap.mmap]()
        self._keys = itertools.count()

    def add(self, value: object) -> Any:
        """Return a shared array with this value."""
        if isinstance(value, np.memmap):
            raise InputError(
                "shared: each rank would map the file by itself; give np.array(...) of it"
            )
        array = share(value)
        memory = mapping_of(array)
        assert memory is not None
        self._memories[next(self._keys)] = memory
        return array

    def snapshot(self) -> dict[int, Any]:
        """Return a copy of each array's bytes."""
        return {
            key: np.frombuffer(memory, np.uint8).copy() for key, memory in self._memories.items()
        }

    def writes_since(self, snapshot: dict[int, Any]) -> list[Writes]:
        """Return what this rank has written."""
        writes = []
        for key, present in self._bytes_of(snapshot):
            is_written = present != snapshot[key]
            if is_written.any():
                writes.append(
                    (key, np.packbits(is_written).tobytes(), present[is_written].tobytes())
                )
        return writes

    def apply(self, writes: list[Writes]) -> None:
        """Take in the writes of all ranks, or raise `InputError` if two overlap."""
        for key, present in self._bytes_of({key for key, _, _ in writes}):
            taken = np.zeros(-(-len(present) // 8), np.uint8)
            for _, packed, values in (each for each in writes if each[0] == key):
                bits = np.frombuffer(packed, np.uint8)
                if len(bits) != len(taken):
                    raise InputError(
                        "the ranks' shared arrays differ in size; make the same on each"
                    )
                if (taken & bits).any():
                    raise InputError(
                        "two chunks have written to the same element of a shared array; let each "
                        "write only its own rows, or return what it would add, and use `reduce`"
                    )
                taken |= bits
                present[np.unpackbits(bits, count=len(present)).view(bool)] = np.frombuffer(
                    values, np.uint8
                )

    def _bytes_of(self, keys: Iterable[int]) -> list[tuple[int, Any]]:
        memories = ((key, self._memories.get(key)) for key in sorted(keys))
        return [
            (key, np.frombuffer(memory, np.uint8)) for key, memory in memories if memory is not None
        ]
