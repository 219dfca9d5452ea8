cimport cython
from libc.stdint cimport uint32_t

cdef enum:
    CAPACITY = 2097152

cdef struct Ring:
    # Each on a cache line of its own.
    uint32_t written[32]
    uint32_t taken[32]
    uint32_t asleep[32]
    char data[CAPACITY]


@cython.final
cdef class Rings:
    cdef Ring* _memory
    cdef Ring* _out
    cdef Ring* _in

    cpdef bint put(self, list frames) except -1
    cpdef bint reader_sleeps(self) except -1
    cpdef list take(self)


@cython.final
cdef class Inboxes:
    cdef list _owners
    cdef Ring** _rings
    cdef int _count

    cpdef list with_mail(self, double spin_s)
    cdef bint _has_mail(self, int at) noexcept nogil
    cdef bint _any_has_mail(self) noexcept nogil
