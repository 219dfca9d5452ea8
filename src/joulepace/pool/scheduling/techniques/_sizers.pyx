"""Chunk sizes in C, for the techniques that run the quickest loops."""


cdef class Sizer:
    def size(self, turn):
        n, workers, seat, remaining, issued = turn
        return self.size_for(Asked(n, workers, seat, remaining, issued))

    cdef long long size_for(self, Asked asked) noexcept:
        return asked.remaining


cdef class EqualShares(Sizer):
    cdef long long size_for(self, Asked asked) noexcept:
        return asked.n // asked.workers + (asked.issued < asked.n % asked.workers)
