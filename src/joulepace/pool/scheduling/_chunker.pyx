# cython: cdivision=True
"""Cuts one call of a loop into chunks: it asks the technique for each size, within the limits.

`_chunker.pyi` documents the classes.
"""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport PyObject_TypeCheck, PyTypeObject

from joulepace.pool.scheduling.techniques._sizers cimport SizeRequest

import operator

from joulepace.common.errors import InputError
from joulepace.pool.scheduling.techniques import base

cdef object Compiled = base.Compiled, Turn = base.Turn
# A named tuple's own constructor is a Python function, and three times as slow.
cdef object new_tuple = tuple.__new__


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class Chunk:
    def __cinit__(self, tuple bounds, bint asks_early=False):
        self.bounds = bounds
        self.asks_early = asks_early
        self.start = bounds[0]
        self.stop = bounds[-1]
        self.size = self.stop - self.start

    def __str__(self):
        return f"[{self.start}, {self.stop})"


@cython.final
cdef class Chunker:
    def __cinit__(self, technique, long long n, long long workers, limits):
        cdef Py_ssize_t index, count = 1
        if PyObject_TypeCheck(technique, <PyTypeObject*>Compiled):
            self.sizer = technique.sizer
        elif technique.tiled:
            count = workers
        self.technique = technique
        self.n = self.remaining = n
        self._workers = workers
        min_size = limits.min_chunk
        if type(min_size) is not int:
            min_size = limits.min_size(n, workers)
        self._min_size = min(min_size, max(n, 1))
        self._max_size = min(limits.max_chunk or n, n)
        self._tile_count = count
        self._tiles = <Tile*>PyMem_Malloc(count * sizeof(Tile))
        if not self._tiles:
            raise MemoryError
        for index in range(count):
            self._tiles[index].start = index * (n // count) + min(index, n % count)
            self._tiles[index].length = n // count + (1 if index < n % count else 0)
        if self.sizer is None:
            technique.start()

    def __dealloc__(self):
        PyMem_Free(self._tiles)

    cpdef Chunk cut(self, Py_ssize_t rank):
        cdef Py_ssize_t index
        cdef Tile* tile = &self._tiles[rank % self._tile_count]
        # A worker that has finished its own tile takes from the fullest.
        if not tile.length:
            for index in range(self._tile_count):
                if self._tiles[index].length > tile.length:
                    tile = &self._tiles[index]
        cdef long long start = tile.start, size = tile.length
        if self._workers > 1:
            size = min(size, max(self._ask_technique(rank, size), self._min_size))
        size = min(size, self._max_size)
        tile.start += size
        tile.length -= size
        self.remaining -= size
        self.issued += 1
        return self.in_pieces(start, size, self.technique.pieces if self.sizer is None else 1)

    cdef Chunk in_pieces(self, long long start, long long size, long long pieces):
        # The minimum holds for every call of the body, and so for pieces too.
        pieces = min(pieces, size // self._min_size)
        if pieces <= 1:
            return Chunk.__new__(Chunk, (start, start + size))
        bounds = [start + <object>size * piece // pieces for piece in range(pieces + 1)]
        return Chunk.__new__(Chunk, tuple(bounds))

    cdef Chunk with_tail(self, Chunk chunk, long long size):
        """Make the chunk ask early with about `size` iterations left, if the minimum allows."""
        cdef long long last_start = chunk.bounds[-2]
        cdef long long tail_start = chunk.stop - max(size, self._min_size)
        if tail_start - last_start >= self._min_size:
            return Chunk.__new__(Chunk, chunk.bounds[:-1] + (tail_start, chunk.stop), True)
        return Chunk.__new__(Chunk, chunk.bounds, len(chunk.bounds) > 2)

    cdef long long _ask_technique(self, Py_ssize_t rank, long long remaining) except? -1:
        if self.sizer is not None:
            return self.sizer.size_for(
                SizeRequest(self.n, self._workers, rank, remaining, self.issued)
            )
        turn = new_tuple(Turn, (self.n, self._workers, rank, remaining, self.issued))
        size = self.technique.size(turn)
        if type(size) is not int:
            try:
                size = operator.index(size)
            except TypeError:
                raise InputError(
                    f"{type(self.technique).__name__}.size returned {size!r}; "
                    "it must be a whole number"
                ) from None
        # It is clamped as a Python int, which may be too large for C.
        if size < 0:
            return 0
        return remaining if size > remaining else size
