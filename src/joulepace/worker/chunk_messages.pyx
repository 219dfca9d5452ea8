"""The messages that go with every chunk. The rarer ones are in `loop_messages`."""

cimport cython


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class ChunkTask:
    kind = "work"

    def __cinit__(self, tuple bounds not None, bint asks_early, body, bint is_plain):
        self.bounds, self.asks_early, self.body, self.is_plain = bounds, asks_early, body, is_plain


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class ChunkResult:
    kind = "result"

    def __cinit__(self, list times_s not None, bint is_plain):
        self.times_s, self.is_plain = times_s, is_plain


@cython.final
cdef class ChunkRequest:
    kind = "request"
