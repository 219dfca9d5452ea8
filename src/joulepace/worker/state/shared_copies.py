"""Keeps copies of the shared arrays in a worker on another machine, and finds a chunk's writes."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from joulepace.worker.payloads.pickled import Store


class SharedCopies:
    """Each chunk starts from the arrays as they were when the call began.

    So the caller can take a chunk's writes or leave them, and a lost chunk can run again.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        # Both have the key of a mapping, and of its content: for all, and for the present call.
        self._loaded: dict[int, int] = {}
        self._in_use: dict[int, int] = {}

    def load(self, keys: Iterable[tuple[int, int]]) -> None:
        """Fill each mapping with the content that is stored under the second key of its pair."""
        self._in_use = dict(keys)
        for key, content_key in self._in_use.items():
            if self._loaded.get(key) != content_key:
                self._bytes_of(key)[:] = self._store.stored(content_key)
        self._loaded = self._in_use

    def take_writes(self) -> list[tuple[int, int, Any]]:
        """Undo all writes. Return each mapping's key, and the offset and bytes that span them."""
        writes = []
        for key, content_key in self._in_use.items():
            present, original = self._bytes_of(key), self._store.stored(content_key)
            is_changed = present != original
            if is_changed.any():
                start = int(is_changed.argmax())
                stop = is_changed.tobytes().rindex(1) + 1
                writes.append((key, start, present[start:stop].copy()))
                present[start:stop] = original[start:stop]
        return writes

    def _bytes_of(self, key: int) -> Any:
        return np.frombuffer(self._store.stored(key), np.uint8)
