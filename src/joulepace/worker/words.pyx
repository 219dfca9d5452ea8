"""Little-endian words of 64 bits, and blocks of bytes: the form of what travels with every chunk.

msgpack would make a Python object of each number, which costs more than a small chunk does.
"""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

cdef extern from "<endian.h>":
    uint64_t htole64(uint64_t value)
    uint64_t le64toh(uint64_t value)


@cython.final
cdef class Writer:
    """It keeps its memory from one use to the next."""

    def __dealloc__(self):
        PyMem_Free(self._data)

    cdef void start(self) noexcept:
        self._size = 0

    cdef int whole(self, int64_t value) except -1:
        cdef uint64_t word = htole64(<uint64_t>value)
        return self._append(&word, 8)

    cdef int real(self, double value) except -1:
        cdef int64_t bits = 0
        memcpy(&bits, &value, 8)
        return self.whole(bits)

    cdef int block(self, object content) except -1:
        """Its size, and its bytes."""
        cdef Py_buffer view
        PyObject_GetBuffer(content, &view, PyBUF_SIMPLE)
        try:
            self.whole(view.len)
            return self._append(view.buf, view.len)
        finally:
            PyBuffer_Release(&view)

    cdef bytes written(self):
        return PyBytes_FromStringAndSize(self._data, self._size)

    cdef int _append(self, const void* source, Py_ssize_t size) except -1:
        cdef void* grown
        if self._size + size > self._capacity:
            grown = PyMem_Realloc(self._data, 2 * (self._size + size))
            if not grown:
                raise MemoryError
            self._data, self._capacity = <char*>grown, 2 * (self._size + size)
        memcpy(self._data + self._size, source, size)
        self._size += size
        return 0


@cython.final
cdef class Reader:
    """Raises `ValueError` rather than read past the end."""

    def __cinit__(self, content):
        PyObject_GetBuffer(content, &self._view, PyBUF_SIMPLE)

    def __dealloc__(self):
        PyBuffer_Release(&self._view)

    cdef bint is_over(self) noexcept:
        return self._at == self._view.len

    cdef int64_t whole(self) except? -1:
        cdef uint64_t word = 0
        memcpy(&word, self._advance(8), 8)
        return <int64_t>le64toh(word)

    cdef double real(self) except? -1:
        cdef int64_t bits = self.whole()
        cdef double value = 0
        memcpy(&value, &bits, 8)
        return value

    cdef bytes block(self, int64_t size):
        return PyBytes_FromStringAndSize(self._advance(size), size)

    cdef const char* _advance(self, int64_t size) except NULL:
        if not 0 <= size <= self._view.len - self._at:
            raise ValueError("it is cut short")
        self._at += size
        return <char*>self._view.buf + self._at - size
