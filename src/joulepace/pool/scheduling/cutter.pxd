cimport cython

from joulepace.pool.scheduling.techniques._sizers cimport Sizer

cdef struct Tile:
    long long start, length


@cython.final
cdef class Chunk:
    cdef readonly tuple bounds
    cdef readonly bint asks_early
    cdef readonly long long start, stop, size
    # The dispatcher's notes: the worker that got it first and one that runs a copy, or else None.
    cdef object holder, copier
    cdef bint is_finished
    cdef int deaths, losses


@cython.final
cdef class Chunker:
    cdef readonly object technique
    cdef readonly long long remaining, issued
    # None unless the technique is `Compiled`.
    cdef Sizer sizer
    cdef long long _n, _workers, _least, _most
    cdef Tile* _tiles
    cdef Py_ssize_t _tile_count

    cpdef Chunk cut(self, Py_ssize_t seat)
    cdef Chunk in_pieces(self, long long start, long long size, long long pieces)
    cdef Chunk with_tail(self, Chunk chunk, long long size)
    cdef long long _ask(self, Py_ssize_t seat, long long left) except? -1
