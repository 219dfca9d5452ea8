# This holds the fields of a `Turn`, as C numbers.
cdef struct SizeRequest:
    long long n, workers, rank, remaining, issued


cdef class Sizer:
    cdef long long size_for(self, SizeRequest request) noexcept
