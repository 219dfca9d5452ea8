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
    cdef readonly long long n, remaining, issued
    cdef Sizer sizer
    cdef long long _workers, _min_size, _max_size
    # Unless the technique is tiled, this points to the only tile.
    cdef Tile* _tiles
    cdef Tile _only_tile
    cdef Py_ssize_t _tile_count

    cpdef Chunk cut(self, Py_ssize_t rank)
    cdef Tile take(self, Py_ssize_t rank) noexcept nogil
    cdef long long piece_count(self, long long size, long long wanted) noexcept nogil
    cdef Chunk in_pieces(self, long long start, long long size, long long pieces)
    cdef Chunk with_tail(self, Chunk chunk, long long size)
