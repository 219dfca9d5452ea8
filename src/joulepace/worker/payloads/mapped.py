"""Arrays whose memory several processes map: those of `Pool.shared`, and memory-mapped files."""

import mmap
import os
import weakref
from typing import Any

import numpy as np

from joulepace.common.errors import WorkerError

# A body may write to the arrays in these mappings, even if they are its arguments.
WRITABLE_MAPPINGS: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()


def open_mapping(path: str, offset: int, size: int, is_writable: bool) -> mmap.mmap:
    """Map the part of a file that the caller has mapped."""
    try:
        descriptor = os.open(path, os.O_RDWR if is_writable else os.O_RDONLY)
    except OSError as error:
        raise WorkerError(
            f"a worker cannot open the memory of a shared array as {path} ({error.strerror}); "
            "it needs /proc, and a program that has not changed its user"
        ) from None
    try:
        access = mmap.ACCESS_WRITE if is_writable else mmap.ACCESS_READ
        mapping = mmap.mmap(descriptor, size, access=access, offset=offset)
    finally:
        os.close(descriptor)
    if is_writable:
        WRITABLE_MAPPINGS.add(mapping)
    return mapping


def new_mapping(size: int) -> mmap.mmap:
    """Make the memory in which a worker on another machine keeps its copy of a mapping."""
    mapping = mmap.mmap(-1, size)
    WRITABLE_MAPPINGS.add(mapping)
    return mapping


def view(
    mapping: mmap.mmap, offset: int, layout: tuple[Any, ...], kind: type, is_writable: bool
) -> Any:
    """Return an array in a mapping. `layout` has its shape, dtype and strides."""
    shape, dtype, strides = layout
    array: Any = np.ndarray(shape, dtype, mapping, offset, strides)
    if kind is not np.ndarray:
        array = array.view(kind)
    if not is_writable:
        array.flags.writeable = False
    return array
