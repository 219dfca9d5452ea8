"""The quick form of a payload: arrays of numbers, scalars, constants and tuples of those.

The first frame describes the values in `words`, each with one of the codes first. Each array's
bytes are a further frame.
"""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.long cimport PyLong_FromVoidPtr
from libc.stdint cimport int64_t

from joulepace.worker.payloads.ndarray cimport C_ORDER, FORTRAN_ORDER, ArrayFields, fields, item_count
from joulepace.worker.words cimport Reader, Writer

import re

import numpy as np

from joulepace.worker.payloads import frames as framing
from joulepace.wire.codec import MessageError

cdef extern from "Python.h":
    long long PyLong_AsLongLongAndOverflow(object value, int* overflow) except? -1

cdef enum:
    ARRAY, NUMBER, TUPLE, CONSTANT, NONE, BOOLEAN, WHOLE, REAL, TEXT
cdef enum:
    # Longer tuples and texts are quicker as pickles.
    MOST_ITEMS = 64
    MOST_LETTERS = 1000
    MOST_DEPTH = 4

cdef Py_ssize_t OWN_FRAME_BYTES = framing.OWN_FRAME_BYTES
cdef object ndarray = np.ndarray, number = (np.number, np.bool_)
cdef object DTYPE = re.compile(r"[<>|][biufc][0-9]{1,2}")
# A type of number travels as the letters of its name, such as "<f8", in one word.
cdef dict dtypes = {}, words_and_sizes = {}


@cython.final
cdef class Packer:
    def __init__(self, dict keys_by_id=None):
        self._writer, self._keys_by_id = Writer(), keys_by_id

    cpdef list pack(self, values):
        cdef list frames = [None]
        self.keys = []
        self._writer.start()
        for value in values:
            if not self._describe(value, frames, 0):
                return None
        frames[0] = self._writer.written()
        return frames

    cdef bint _describe(self, object value, list frames, int depth) except -1:
        """Returns whether it fits this form."""
        cdef Writer writer = self._writer
        cdef int overflow = 0
        kind = type(value)
        if self._keys_by_id:
            key = self._keys_by_id.get(PyLong_FromVoidPtr(<void*>value))
            if key is not None:
                self.keys.append(key)
                writer.whole(CONSTANT)
                writer.whole(key)
                return True
        if kind is ndarray:
            return self._array(ARRAY, value, frames)
        if kind is float:
            writer.whole(REAL)
            writer.real(value)
        elif kind is int or kind is bool:
            writer.whole(WHOLE if kind is int else BOOLEAN)
            writer.whole(PyLong_AsLongLongAndOverflow(value, &overflow))
        elif value is None:
            writer.whole(NONE)
        elif kind is str and len(value) <= MOST_LETTERS and value.isascii():
            writer.whole(TEXT)
            writer.block(value.encode())
        elif kind is tuple and len(value) <= MOST_ITEMS and depth < MOST_DEPTH:
            writer.whole(TUPLE)
            writer.whole(len(value))
            for each in <tuple>value:
                if not self._describe(each, frames, depth + 1):
                    return False
        else:
            return isinstance(value, number) and self._array(NUMBER, np.asarray(value), frames)
        return not overflow

    cdef bint _array(self, int code, object array, list frames) except -1:
        cdef ArrayFields* own = fields(array)
        cdef int axis
        # A pickle keeps Fortran order.
        if own.flags & (C_ORDER | FORTRAN_ORDER) == FORTRAN_ORDER:
            return False
        dtype = <object>own.dtype
        cdef tuple known = words_and_sizes.get(dtype)
        if known is None:
            if dtype.kind not in "biufc":
                return False
            known = int.from_bytes(dtype.str.encode(), "little"), dtype.itemsize
            words_and_sizes[dtype] = known
        self._writer.whole(code)
        self._writer.whole(known[0])
        self._writer.whole(own.ndim)
        for axis in range(own.ndim):
            self._writer.whole(own.shape[axis])
        cdef Py_ssize_t size = item_count(own) * <Py_ssize_t>known[1]
        if size >= OWN_FRAME_BYTES:
            frames.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        elif own.flags & C_ORDER:
            frames.append(PyBytes_FromStringAndSize(own.data, size))
        else:
            frames.append(array.tobytes())
        return True


cpdef list unpack(frames, constants=None):
    cdef list values = []
    cdef Reader reader
    rest = iter(frames)
    try:
        reader = Reader.__new__(Reader, next(rest))
        while not reader.is_over():
            values.append(rebuilt(reader, rest, constants, 0))
        return values
    except Exception as error:
        # A dispatcher's payload is sound, but a constant in it may not open here.
        if constants is not None:
            raise
        raise MessageError(f"a worker's result cannot be read ({repr(error)[:200]})") from None


cdef object rebuilt(Reader reader, object rest, object constants, int depth):
    cdef int64_t code = reader.whole()
    if code == ARRAY:
        return rebuilt_array(reader, next(rest))
    if code == WHOLE:
        return reader.whole()
    if code == REAL:
        return reader.real()
    if code == CONSTANT:
        return constants[reader.whole()]
    if code == TUPLE and depth < MOST_DEPTH:
        return tuple([rebuilt(reader, rest, constants, depth + 1) for _ in range(reader.whole())])
    if code == NUMBER:
        return rebuilt_array(reader, next(rest))[()]
    if code == BOOLEAN:
        return reader.whole() != 0
    if code == TEXT:
        return reader.block(reader.whole()).decode("ascii")
    if code == NONE:
        return None
    raise ValueError("not a value")


cdef object rebuilt_array(Reader reader, object frame):
    cdef object word = reader.whole()
    cdef int64_t axis
    dtype = dtypes.get(word)
    if dtype is None:
        name = word.to_bytes(8, "little").rstrip(b"\0").decode()
        if not DTYPE.fullmatch(name):
            raise ValueError("not a type of number")
        dtype = dtypes[word] = np.dtype(name)
    cdef int64_t axes = reader.whole()
    if axes == 1:
        return ndarray(reader.whole(), dtype, frame)
    return ndarray(tuple([reader.whole() for axis in range(axes)]), dtype, frame)
