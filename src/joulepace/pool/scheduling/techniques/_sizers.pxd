cdef struct Asked:
    long long n, workers, seat, remaining, issued


cdef class Sizer:
    cdef long long size_for(self, Asked asked) noexcept
