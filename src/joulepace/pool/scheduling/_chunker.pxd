cimport cython

from joulepace.pool.scheduling.techniques._sizers cimport Sizer

cdef struct Tile:
    long long start, length


@cython.final
cdef class Chunk:
    cdef readonly tuple bounds
    cdef readonly bint asks_early
    cdef readonly long long start, stop, size
    # The rest is the dispatcher's bookkeeping. These two are worker ids, or None.
    cdef object holder, copy_holder
    cdef bint is_finished
    cdef int deaths, losses


@cython.final
cdef class Chunker:
    cdef readonly object technique
    cdef readonly long long n, remaining, issued
    # This is None unless the technique is `Compiled`.
    cdef Sizer sizer
    cdef long long _workers, _min_size, _max_size
    cdef Tile* _tiles
    cdef Py_ssize_t _tile_count

    cpdef Chunk cut(self, Py_ssize_t rank)
    cdef Chunk in_pieces(self, long long start, long long size, long long pieces)
    cdef Chunk with_tail(self, Chunk chunk, long long size)
    cdef long long _ask_technique(self, Py_ssize_t rank, long long remaining) except? -1
