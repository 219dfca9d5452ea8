# The types with which local.py is compiled.

cimport cython

cimport joulepace.wire.clock as clock
from joulepace.controller.loops.crews.base cimport Crew, Heard
from joulepace.wire.channel cimport Channel
from joulepace.wire.packets cimport Parcel
from joulepace.wire.rings cimport Inboxes

cdef class _Slot:
    cdef readonly Channel channel
    cdef public object index, process, worker, failed_starts, start_by_s, thaw_by_s


cdef class LocalCrew(Crew):
    cdef object _homes, _count, _poll
    cdef bint _spins, _is_behind
    cdef double _checked_s
    cdef dict _by_fd, _by_worker
    cdef list _slots
    cdef Inboxes _inboxes

    @cython.locals(slot=_Slot)
    cpdef send(self, worker, message, Parcel parcel=*)

    @cython.locals(events=list)
    cpdef list events(self, double timeout_s)

    @cython.locals(mail=tuple)
    cdef _read(self, _Slot slot, list events)
