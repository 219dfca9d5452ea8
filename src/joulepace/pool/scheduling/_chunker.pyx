# cython: cdivision=True
"""Cuts one call of a loop into chunks: it asks the technique for each size, within the limits.

`_chunker.pyi` documents the classes.
"""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc

from joulepace.pool.scheduling.techniques._sizers cimport SizeRequest, as_sizer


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
        self.sizer = as_sizer(technique)
        cdef Py_ssize_t index, count = workers if self.sizer.tiled else 1
        self.n = self.remaining = n
        self._workers = workers
        min_size = limits.min_chunk
        if type(min_size) is not int:
            min_size = limits.min_size(n, workers)
        self._min_size = min(min_size, max(n, 1))
        self._max_size = min(limits.max_chunk or n, n)
        self._tile_count = count
        self._tiles = &self._only_tile if count == 1 else <Tile*>PyMem_Malloc(count * sizeof(Tile))
        if not self._tiles:
            raise MemoryError
        for index in range(count):
            self._tiles[index].start = index * (n // count) + min(index, n % count)
            self._tiles[index].length = n // count + (1 if index < n % count else 0)
        self.sizer.begin(workers)

    def __dealloc__(self):
        if self._tile_count > 1:
            PyMem_Free(self._tiles)

    cpdef Chunk cut(self, Py_ssize_t rank):
        cdef Tile taken = self.take(rank)
        if not taken.length:
            raise self.sizer.take_error()
        return self.in_pieces(taken.start, taken.length, self.sizer.pieces)

    cdef Tile take(self, Py_ssize_t rank) noexcept nogil:
        """Return the range of the next chunk, which is empty if the technique has failed."""
        cdef Py_ssize_t index
        cdef Tile* tile = &self._tiles[rank % self._tile_count]
        # A worker that has finished its own tile takes from the fullest.
        if not tile.length:
            for index in range(self._tile_count):
                if self._tiles[index].length > tile.length:
                    tile = &self._tiles[index]
        cdef long long start = tile.start, size = tile.length
        cdef SizeRequest request = [self.n, self._workers, rank, size, self.issued]
        if self._workers > 1:
            size = self.sizer.size_for(request)
            if size < 0:
                return [start, 0]
            size = min(max(size, self._min_size), tile.length)
        size = min(size, self._max_size)
        tile.start += size
        tile.length -= size
        self.remaining -= size
        self.issued += 1
        return [start, size]

    cdef long long piece_count(self, long long size, long long wanted) noexcept nogil:
        # The minimum holds for every call of the body, and so for pieces too.
        return 1 if wanted <= 1 else max(min(wanted, size // self._min_size), 1)

    cdef Chunk in_pieces(self, long long start, long long size, long long pieces):
        pieces = self.piece_count(size, pieces)
        if pieces == 1:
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
