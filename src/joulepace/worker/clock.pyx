"""The clock of `time.perf_counter`, which compiled code can read without making an object."""

from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec


cpdef double now_s() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec + 1e-9 * now.tv_nsec
