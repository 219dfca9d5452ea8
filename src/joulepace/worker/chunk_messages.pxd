cimport cython


@cython.final
cdef class ChunkTask:
    cdef readonly tuple bounds
    cdef readonly object body
    cdef readonly bint asks_early, is_plain


@cython.final
cdef class ChunkResult:
    cdef readonly list times_s
    cdef readonly bint is_plain


@cython.final
cdef class ChunkRequest:
    pass
