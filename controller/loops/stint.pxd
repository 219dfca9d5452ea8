# The types with which stint.py is compiled.

cdef class Stint:
    cdef double _most_calls, _most_s
    cdef list _iterations_s
    cdef readonly double spent_s
    cdef readonly long long calls

    cpdef bint add(self, double iteration_s, double seconds) except -1
