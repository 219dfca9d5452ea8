"""Recognises the large arrays that workers have been sent already, by place and content."""

import weakref
from collections import OrderedDict, deque
from typing import Any

import numpy as np

from joulepace.pool.shipping.stored import StoredArray
from joulepace.worker.payloads import pickled
from joulepace.worker.protocol.reusable_files import ReusableFiles

# Between calls, workers keep at most this many arrays that are no longer in use.
MAX_RECENT = 16


class LargeArrays:
    """Gives the same `StoredArray` for as long as an array stays unchanged.

    Equal arrays in different places stay apart, since a body may use each as scratch space.
    """

    def __init__(self, released_keys: deque[int], keeps_recent: bool) -> None:
        """Keep the latest arrays if `keeps_recent`, and otherwise only those that others hold."""
        self._released_keys = released_keys
        self._keeps_recent = keeps_recent
        self._files = ReusableFiles()
        self._by_content: weakref.WeakValueDictionary[Any, StoredArray] = (
            weakref.WeakValueDictionary()
        )
        # Each entry is the latest content of one place, and goes when that memory is freed.
        self._recent: OrderedDict[Any, tuple[StoredArray, object]] = OrderedDict()

    def store(self, array: Any) -> StoredArray:
        """Return the handle of an array's present content."""
        place = array.__array_interface__["data"][0], array.shape, array.strides, array.dtype
        content = place, pickled.array_fingerprint(array)
        stored = self._by_content.get(content)
        if stored is None:
            stored = self._by_content[content] = StoredArray(self._released_keys, self._files)
        stored.lend(array)
        if self._keeps_recent:
            recent, owner = (
                self._recent,
                array.base if isinstance(array.base, np.ndarray) else array,
            )
            recent.pop(place, None)
            recent[place] = stored, weakref.ref(owner, lambda _: recent.pop(place, None))
            if len(recent) > MAX_RECENT:
                recent.popitem(last=False)
        return stored
