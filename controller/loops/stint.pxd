# The types with which stint.py is compiled.

cdef class Stint:
    cdef double _most_calls, _most_s, _first_s, _later_s
    cdef readonly double spent_s
    cdef readonly long long calls

    cpdef bint add(self, double iteration_s, double seconds) except -1
