"""The fast encoding of a payload, for arrays of numbers, scalars, constants and tuples of those.

The first frame describes the values in 64-bit words, each with a type code first. The bytes of each
array are a further frame. Anything else goes as `pickled` or `safe`.
"""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.long cimport PyLong_FromVoidPtr
from cpython.object cimport PyObject, PyObject_TypeCheck, PyTypeObject
from libc.stdint cimport int64_t

from joulepace.worker.payloads.ndarray cimport (
    C_ORDER, FORTRAN_ORDER, WRITEABLE, ArrayFields, fields, item_count
)
from joulepace.worker.protocol._packets cimport WordReader, WordWriter

import mmap
import re

import numpy as np

from joulepace.worker.protocol import frames as frames_module
from joulepace.wire.codec import MessageError

cdef extern from "Python.h":
    long long PyLong_AsLongLongAndOverflow(object value, int* overflow) except? -1

cdef enum:
    ARRAY, NUMBER, TUPLE, CONSTANT, NONE, BOOLEAN, INTEGER, FLOAT, TEXT, KEYWORDS, SHARED
cdef enum:
    # Longer tuples and texts are faster as pickles.
    MAX_TUPLE_ITEMS = 64
    MAX_TEXT_LENGTH = 1000
    MAX_TUPLE_DEPTH = 4

cdef Py_ssize_t OWN_FRAME_BYTES = frames_module.OWN_FRAME_BYTES
cdef Py_ssize_t STORED_ARRAY_BYTES = frames_module.STORED_ARRAY_BYTES
cdef object mmap_type = mmap.mmap
cdef object ndarray = np.ndarray, numpy_scalars = (np.number, np.bool_)
cdef object DTYPE = re.compile(r"[<>|][biufc][0-9]{1,2}")
# A dtype travels as the letters of its name, such as "<f8", in one word.
cdef dict dtype_by_word = {}, word_and_item_size_by_dtype = {}


class Keywords(dict):
    """Holds the keyword arguments of a call, as the last of its arguments."""


cdef object keywords_type = Keywords


cpdef object mapping_of(array):
    cdef PyObject* base = fields(array).base
    while base != NULL and PyObject_TypeCheck(<object>base, <PyTypeObject*>ndarray):
        base = fields(<object>base).base
    if base == NULL:
        return None
    owner = <object>base
    if type(owner) is memoryview:
        owner = owner.obj
    return owner if PyObject_TypeCheck(owner, <PyTypeObject*>mmap_type) else None


@cython.final
cdef class FastPacker:
    def __init__(self, dict keys_by_id=None, find_shared=None):
        self._writer = WordWriter()
        self._keys_by_id = keys_by_id
        self._find_shared = find_shared

    cpdef list pack(self, values):
        cdef list frames = [None]
        self.constant_keys = []
        self.shared = None
        self._writer.clear()
        for value in values:
            if not self._write_value(value, frames, 0):
                return None
        frames[0] = self._writer.to_bytes()
        return frames

    cdef bint _write_value(self, object value, list frames, int depth) except -1:
        """Write one value, and return whether this encoding can hold it."""
        cdef WordWriter writer = self._writer
        cdef int overflow = 0
        kind = type(value)
        if self._keys_by_id:
            key = self._keys_by_id.get(PyLong_FromVoidPtr(<void*>value))
            if key is not None:
                self.constant_keys.append(key)
                writer.write_int(CONSTANT)
                writer.write_int(key)
                return True
        if kind is ndarray:
            return self._write_array(ARRAY, value, frames)
        if kind is float:
            writer.write_int(FLOAT)
            writer.write_float(value)
        elif kind is int or kind is bool:
            writer.write_int(INTEGER if kind is int else BOOLEAN)
            writer.write_int(PyLong_AsLongLongAndOverflow(value, &overflow))
        elif value is None:
            writer.write_int(NONE)
        elif kind is str and len(value) <= MAX_TEXT_LENGTH and value.isascii():
            writer.write_int(TEXT)
            writer.write_block(value.encode())
        elif kind is tuple and len(value) <= MAX_TUPLE_ITEMS and depth < MAX_TUPLE_DEPTH:
            writer.write_int(TUPLE)
            writer.write_int(len(value))
            for item in <tuple>value:
                if not self._write_value(item, frames, depth + 1):
                    return False
        elif kind is keywords_type:
            writer.write_int(KEYWORDS)
            return self._write_value(tuple(value.items()), frames, depth)
        elif isinstance(value, numpy_scalars):
            return self._write_array(NUMBER, np.asarray(value), frames)
        else:
            return False
        return not overflow

    cdef bint _write_array(self, int code, object array, list frames) except -1:
        cdef ArrayFields* layout = fields(array)
        cdef int axis
        shared = None
        memory = None if self._find_shared is None else mapping_of(array)
        if memory is not None:
            shared = self._find_shared(memory)
            if shared is None or not (layout.flags & WRITEABLE and item_count(layout)):
                return False
            code = SHARED
        # A pickle keeps Fortran order.
        elif layout.flags & (C_ORDER | FORTRAN_ORDER) == FORTRAN_ORDER:
            return False
        dtype = <object>layout.dtype
        cdef tuple known = word_and_item_size_by_dtype.get(dtype)
        if known is None:
            if dtype.kind not in "biufc":
                return False
            known = int.from_bytes(dtype.str.encode(), "little"), dtype.itemsize
            word_and_item_size_by_dtype[dtype] = known
        self._writer.write_int(code)
        self._writer.write_int(known[0])
        self._writer.write_int(layout.ndim)
        for axis in range(layout.ndim):
            self._writer.write_int(layout.shape[axis])
        if shared is not None:
            for axis in range(layout.ndim):
                self._writer.write_int(layout.strides[axis])
            self._writer.write_int(shared.stored.key)
            self._writer.write_int(<size_t>layout.data - <size_t>shared.address)
            self.shared = [*(self.shared or ()), shared.stored]
            return True
        cdef Py_ssize_t size = item_count(layout) * <Py_ssize_t>known[1]
        if size >= STORED_ARRAY_BYTES and self._find_shared is not None:
            return False
        if size >= OWN_FRAME_BYTES:
            frames.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        elif layout.flags & C_ORDER:
            frames.append(PyBytes_FromStringAndSize(layout.data, size))
        else:
            frames.append(array.tobytes())
        return True


cpdef list unpack(frames, constants=None):
    cdef list values = []
    cdef WordReader reader
    frames_left = iter(frames)
    try:
        reader = WordReader.__new__(WordReader, next(frames_left))
        while not reader.at_end():
            values.append(read_value(reader, frames_left, constants, 0))
        return values
    except Exception as error:
        # A pool's payload is well formed, but a constant in it may not open here.
        if constants is not None:
            raise
        raise MessageError(f"a worker's result cannot be read ({repr(error)[:200]})") from None


cdef object read_value(WordReader reader, object frames_left, object constants, int depth):
    cdef int64_t code = reader.read_int()
    if code == ARRAY:
        return read_array(reader, next(frames_left))
    if code == INTEGER:
        return reader.read_int()
    if code == FLOAT:
        return reader.read_float()
    if code == CONSTANT:
        return constants[reader.read_int()]
    if code == TUPLE and depth < MAX_TUPLE_DEPTH:
        count = reader.read_int()
        return tuple([read_value(reader, frames_left, constants, depth + 1) for _ in range(count)])
    if code == NUMBER:
        return read_array(reader, next(frames_left))[()]
    if code == BOOLEAN:
        return reader.read_int() != 0
    if code == TEXT:
        return reader.read_bytes(reader.read_int()).decode("ascii")
    if code == NONE:
        return None
    if code == SHARED and constants is not None:
        return read_shared(reader, constants)
    if code == KEYWORDS and constants is not None:
        return keywords_type(read_value(reader, frames_left, constants, depth))
    raise ValueError("not a value")


cdef object read_dtype(WordReader reader):
    cdef object word = reader.read_int()
    dtype = dtype_by_word.get(word)
    if dtype is None:
        name = word.to_bytes(8, "little").rstrip(b"\0").decode()
        if not DTYPE.fullmatch(name):
            raise ValueError("not a type of number")
        dtype = dtype_by_word[word] = np.dtype(name)
    return dtype


cdef object read_shared(WordReader reader, constants):
    dtype = read_dtype(reader)
    cdef int64_t axis, ndim = reader.read_int()
    shape = [reader.read_int() for axis in range(ndim)]
    strides = [reader.read_int() for axis in range(ndim)]
    memory = constants[reader.read_int()]
    return ndarray(shape, dtype, memory, reader.read_int(), strides)


cdef object read_array(WordReader reader, object frame):
    dtype = read_dtype(reader)
    cdef int64_t axis, ndim = reader.read_int()
    if ndim == 1:
        return ndarray(reader.read_int(), dtype, frame)
    return ndarray(tuple([reader.read_int() for axis in range(ndim)]), dtype, frame)
