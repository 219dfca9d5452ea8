# The types with which workshop.py is compiled.

cimport cython

cimport joulepace.wire.clock as clock
from joulepace.controller.loops.crews.base cimport Crew

cdef class Workshop:
    cdef readonly object constants, keeper, cleanup
    cdef public object lock, refusal, pilot
    cdef readonly long long steps
    cdef long long _depth
    cdef public bint is_engaged
    cdef bint _is_serial
    cdef list _crews
    cdef double _muster_due_s
    cdef object _finalizer, __weakref__

    @cython.locals(crew=Crew, now_s=double)
    cpdef Crew crew_for(self, bint must_isolate=*, timeout_s=*)

    cpdef begin_step(self)
    cpdef end_step(self, bint is_whole)
