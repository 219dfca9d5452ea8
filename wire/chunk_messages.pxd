cimport cython


@cython.final
cdef class Work:
    cdef readonly tuple bounds
    cdef readonly object body
    cdef readonly bint asks_early, is_plain


@cython.final
cdef class Result:
    cdef readonly list times_s
    cdef readonly bint is_plain


@cython.final
cdef class Request:
    pass
