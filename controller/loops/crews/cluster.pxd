# The types with which cluster.py is compiled.

cimport cython

cimport joulepace.wire.clock as clock
from joulepace.controller.loops.crews.base cimport Crew, Heard
from joulepace.wire.packets cimport Parcel

cdef class ClusterCrew(Crew):
    cdef readonly object borrower
    cdef object _user_key, _bind, _host, _lent, _warned, _listener, _port, _offer
    cdef list _pending
    cdef dict _contacts, _by_route, _by_token
    cdef double _heard_s, _pinged_s
    cdef bint _is_new

    cpdef send(self, worker, message, Parcel parcel=*)

    @cython.locals(now_s=double)
    cpdef list events(self, double timeout_s)

    cdef _hear(self, route, message, payload)
