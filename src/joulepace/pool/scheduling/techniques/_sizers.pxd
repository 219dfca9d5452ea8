cimport cython

# This holds the fields of a `Turn`, as C numbers.
cdef struct SizeRequest:
    long long n, workers, rank, remaining, issued

# This stands for a `Timing`. Piece i runs from `bounds[i]` to `bounds[i + 1]`.
cdef struct TimedChunk:
    long long rank, pieces
    const long long* bounds
    const double* times_s
    double overhead_s


cdef class Sizer:
    cdef public long long pieces
    cdef readonly bint tiled, uses_timings

    cdef begin(self, Py_ssize_t workers)
    # These two return -1 if a user's technique has raised an exception, which `take_error` gives.
    cdef long long size_for(self, SizeRequest request) noexcept nogil
    cdef int learn_from(self, const TimedChunk* chunk) noexcept nogil
    cdef take_error(self)
    cpdef record(self, timing)


cdef Sizer as_sizer(technique)


@cython.cdivision(True)
cdef inline long long ceil_div(long long numerator, long long denominator) noexcept nogil:
    return numerator // denominator + (numerator % denominator != 0)


cdef inline long long probe_size(SizeRequest request) noexcept nogil:
    return ceil_div(request.n, 10 * request.workers)
