# The types with which surroundings.py is compiled.

cdef class Watcher:
    cdef bint _is_local
    cdef tuple _seen
    cdef bytes _captured

    cpdef bytes capture(self)
