cimport cython


cdef class FinishedChunks:
    cdef readonly double computing_s
    # If this is true, some of `timings` stand for several chunks, and so their starts mean nothing.
    cdef readonly bint is_abridged

    cpdef long long count(self) except -1
    cpdef double imbalance(self) except -1


@cython.final
cdef class CallRecord:
    cdef readonly object technique, labels, finished_chunks
    cdef readonly long long n, chunks
    cdef readonly double seconds, spent_s, imbalance
    cdef readonly bint is_trial


cdef CallRecord new_record(technique, long long n, labels, double seconds, long long chunks)


cdef class LoopObserver:
    cpdef on_call_began(self, double now_s)
    cpdef on_call_ended(self, CallRecord call)
    cpdef on_call_failed(self)
