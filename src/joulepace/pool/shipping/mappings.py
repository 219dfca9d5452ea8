"""Makes shared arrays, and lets workers reach the memory of those and of memory-mapped files."""

import contextlib
import mmap
import os
import weakref
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from joulepace.common.errors import InputError
from joulepace.pool.shipping.stored import Stored
from joulepace.worker.payloads import mapped, pickled
from joulepace.worker.payloads._fast import mapping_of
from joulepace.worker.protocol._packets import MemoryFile


class Mapping(NamedTuple):
    """One of the caller's memory maps, as workers know it."""

    stored: Stored
    address: int
    size: int


def share(value: Any) -> Any:
    """Return an array with this value, to which the bodies of any pool may write."""
    array = np.asanyarray(value)
    if not pickled.is_plain(array.dtype) or type(array) not in (np.ndarray, np.memmap, np.recarray):
        what = "Python objects" if array.dtype.hasobject else f"a {type(array).__name__}"
        raise InputError(f"shared: {what} cannot be shared; give it a plain array of numbers")
    mapping = mapping_of(array) if isinstance(array, np.memmap) else None
    if mapping is not None and array.flags.writeable and _find_file(_address_of(mapping)):
        mapped.WRITABLE_MAPPINGS.add(mapping)
        return array
    file, size = MemoryFile(), max(array.nbytes, 1)
    os.ftruncate(file.descriptor, size)
    mapping = mmap.mmap(file.descriptor, size)
    mapped.WRITABLE_MAPPINGS.add(mapping)
    shared: Any = np.ndarray(
        array.shape, array.dtype, mapping, order="F" if array.flags.fnc else "C"
    )
    shared[...] = array
    return shared.view(np.recarray) if type(array) is np.recarray else shared


class MappingRegistry:
    """Knows which arrays go to workers by reference.

    On this machine, a worker maps the same file. On another, it has a copy of a writable mapping,
    and `shared_writes.py` brings its writes back.
    """

    def __init__(self, released_keys: deque[int], shares_machine: bool) -> None:
        self._released_keys = released_keys
        self._shares_machine = shares_machine
        self._known: weakref.WeakKeyDictionary[mmap.mmap, Mapping | None] = (
            weakref.WeakKeyDictionary()
        )

    def find(self, array: Any, is_writable: bool) -> Mapping | None:
        """Return the mapping by which an array goes, or None if its contents must be sent."""
        memory = mapping_of(array)
        if memory is None or array.dtype.hasobject or not array.size:
            return None
        if not (self._shares_machine or is_writable or memory in mapped.WRITABLE_MAPPINGS):
            return None
        known = self._known.get(memory)
        if memory not in self._known or (known and known.size != len(memory)):
            known = self._known[memory] = self._register(memory)
        return known

    def find_shared(self, memory: mmap.mmap) -> Mapping | None:
        """Return a mapping of `share`, if this machine's workers have been told of it before."""
        if self._shares_machine and memory in mapped.WRITABLE_MAPPINGS:
            return self._known.get(memory)
        return None

    def _register(self, memory: mmap.mmap) -> Mapping | None:
        address = _address_of(memory)
        found = _find_file(address)
        if found is None:
            return None
        call: tuple[Any, ...] = mapped.new_mapping, (len(memory),)
        if self._shares_machine:
            # The program may close its own descriptor, and move or delete the file.
            descriptor = os.open(found.path, os.O_PATH)
            weakref.finalize(memory, os.close, descriptor)
            path = f"/proc/{os.readlink('/proc/self')}/fd/{descriptor}"  # noqa: PTH115
            call = mapped.open_mapping, (path, found.offset, len(memory), found.is_writable)
        return Mapping(
            Stored(pickled.pack(_Call(*call)), self._released_keys), address, len(memory)
        )


class _Call(NamedTuple):
    """This becomes the result of a call when it is unpickled."""

    function: Any
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


class _MappedFile(NamedTuple):
    path: Path
    offset: int
    is_writable: bool


def _address_of(memory: mmap.mmap) -> int:
    address: int = np.frombuffer(memory, np.uint8).__array_interface__["data"][0]
    return address


def _find_file(address: int) -> _MappedFile | None:
    """Find the file that is mapped at an address, unless the mapping is private or has no file."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, offset, _, inode, *name = os.fsdecode(line).split(maxsplit=5)
        start, stop = (int(bound, 16) for bound in span.split("-"))
        if start <= address < stop and permissions[3] == "s" and name:
            path = _find_descriptor(name[0], int(inode))
            file_offset = int(offset, 16) + address - start
            return _MappedFile(path, file_offset, permissions[1] == "w") if path else None
    return None


def _find_descriptor(name: str, inode: int) -> Path | None:
    """Return the link to a file that this process has open, as it has for each of its mappings."""
    inodes = {}
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if str(link.readlink()) == name:
                inodes[link.stat().st_ino] = link
    # Under overlayfs, a mapping may show the inode of the layer below.
    return inodes.get(inode) or (inodes.popitem()[1] if len(inodes) == 1 else None)
