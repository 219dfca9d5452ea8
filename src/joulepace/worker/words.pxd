cimport cython
from libc.stdint cimport int64_t


@cython.final
cdef class Writer:
    cdef char* _data
    cdef Py_ssize_t _size, _capacity

    cdef void start(self) noexcept
    cdef int whole(self, int64_t value) except -1
    cdef int real(self, double value) except -1
    cdef int block(self, object content) except -1
    cdef bytes written(self)
    cdef int _append(self, const void* source, Py_ssize_t size) except -1


@cython.final
cdef class Reader:
    cdef Py_buffer _view
    cdef Py_ssize_t _at

    cdef bint is_over(self) noexcept
    cdef int64_t whole(self) except? -1
    cdef double real(self) except? -1
    cdef bytes block(self, int64_t size)
    cdef const char* _advance(self, int64_t size) except NULL
