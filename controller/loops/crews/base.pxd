# The types with which base.py is compiled.

from joulepace.wire.packets cimport Parcel

cdef class Heard:
    cdef readonly object worker, message, payload


cdef class Member:
    cdef readonly object label, where, python
    cdef readonly set constants
    cdef public object sources, settings, surroundings
    cdef public long long call


cdef class Crew:
    cdef public bint is_local, has_seat_for_caller, is_changed
    cdef public double longest_s
    cdef public long long calls
    cdef readonly dict members
    cdef readonly object _seats
    cdef object _resting, _ids, __weakref__
    cdef dict _lineups, _teams

    cpdef tuple lineup(self, with_caller)
    cpdef send(self, worker, message, Parcel parcel=*)
    cpdef list events(self, double timeout_s)
