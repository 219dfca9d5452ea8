# The types with which module_state.py is compiled.

cimport cython

from joulepace.controller.loops.watch cimport Watch
from joulepace.wire.packets cimport Parcel

cdef class ModuleState:
    cdef readonly object sources
    cdef readonly bint has_code
    cdef object _is_constant, _values
    cdef list _tables, _watches
    cdef Parcel _parcel
    cdef Py_ssize_t _module_count

    cpdef Parcel capture(self)

    @cython.locals(table=dict, watch=Watch)
    cdef bint _holds(self) except -1
