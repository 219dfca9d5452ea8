# The types with which recorder.py is compiled.

cimport cython


@cython.final
cdef class Recorder:
    cdef long long _calls, _uses, _stride, _due
    # A double cannot overflow, however large the loops.
    cdef double _iterations, _seconds, _cost_s
    cdef object _technique
    cdef dict _counts, _timelines
    cdef list _marks, _opening

    cpdef bint add(self, technique, long long n, long long workers, double seconds) except -1
