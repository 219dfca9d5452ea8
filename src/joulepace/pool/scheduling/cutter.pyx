"""Cuts the iterations of one call into chunks, as a technique says and the limits allow."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport PyObject_TypeCheck, PyTypeObject

from joulepace.pool.scheduling.techniques._sizers cimport Asked

import operator

from joulepace.pool.scheduling.techniques.base import Compiled, Turn
from joulepace.common.errors import InputError

# A named tuple's own constructor is a Python function, and three times as slow.
cdef object new_tuple = tuple.__new__


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Chunk:
    def __cinit__(self, tuple bounds, bint asks_early=False):
        self.bounds, self.asks_early = bounds, asks_early
        self.start, self.stop = bounds[0], bounds[-1]
        self.size = self.stop - self.start

    def __str__(self):
        return f"[{self.start}, {self.stop})"


@cython.final
cdef class Chunker:
    def __cinit__(self, technique, long long n, long long workers, limits):
        if PyObject_TypeCheck(technique, <PyTypeObject*>Compiled):
            self.sizer = technique.sizer
        cdef Py_ssize_t at, count = workers if self.sizer is None and technique.tiled else 1
        self.technique, self.remaining = technique, n
        self._n, self._workers = n, workers
        least = limits.min_chunk
        self._least = min(least if type(least) is int else limits.least(n, workers), max(n, 1))
        self._most = min(limits.max_chunk or n, n)
        self._tiles, self._tile_count = <Tile*>PyMem_Malloc(count * sizeof(Tile)), count
        if not self._tiles:
            raise MemoryError
        for at in range(count):
            self._tiles[at].start = at * (n // count) + min(at, n % count)
            self._tiles[at].length = n // count + (at < n % count)
        if self.sizer is None:
            technique.start()

    def __dealloc__(self):
        PyMem_Free(self._tiles)

    cpdef Chunk cut(self, Py_ssize_t seat):
        cdef Py_ssize_t at = seat % self._tile_count
        cdef Tile* tile = self._tiles + at
        if not tile.length:
            for at in range(self._tile_count):
                if self._tiles[at].length > tile.length:
                    tile = self._tiles + at
        cdef long long start = tile.start, size = tile.length
        if self._workers > 1:
            size = min(size, max(self._ask(seat, size), self._least))
        size = min(size, self._most)
        tile.start += size
        tile.length -= size
        self.remaining -= size
        self.issued += 1
        return self.in_pieces(start, size, self.technique.pieces if self.sizer is None else 1)

    cdef Chunk in_pieces(self, long long start, long long size, long long pieces):
        # The minimum holds for every call of the body, and so for pieces too.
        pieces = min(pieces, size // self._least)
        if pieces <= 1:
            return Chunk.__new__(Chunk, (start, start + size))
        bounds = [start + <object>size * piece // pieces for piece in range(pieces + 1)]
        return Chunk.__new__(Chunk, tuple(bounds))

    cdef Chunk with_tail(self, Chunk chunk, long long size):
        """The chunk, asking early with about `size` iterations left, if the minimum allows."""
        cdef long long last_start = chunk.bounds[-2], cut = chunk.stop - max(size, self._least)
        if cut - last_start >= self._least:
            return Chunk.__new__(Chunk, chunk.bounds[:-1] + (cut, chunk.stop), True)
        return Chunk.__new__(Chunk, chunk.bounds, len(chunk.bounds) > 2)

    cdef long long _ask(self, Py_ssize_t seat, long long left) except? -1:
        if self.sizer is not None:
            return self.sizer.size_for(Asked(self._n, self._workers, seat, left, self.issued))
        turn = new_tuple(Turn, (self._n, self._workers, seat, left, self.issued))
        size = self.technique.size(turn)
        if type(size) is not int:
            try:
                size = operator.index(size)
            except TypeError:
                raise InputError(
                    f"{type(self.technique).__name__}.size returned {size!r}; "
                    "it must be a whole number"
                ) from None
        return 0 if size < 0 else left if size > left else size
