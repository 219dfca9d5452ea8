# The types with which channel.py is compiled.

cimport cython

from joulepace.wire.packets cimport Packets, Parcel
from joulepace.wire.rings cimport Inboxes, Rings

cdef class Channel:
    cdef readonly object socket, backlog
    cdef readonly Rings rings
    cdef Packets _packets
    cdef object _descriptors

    @cython.locals(record=list)
    cpdef send(self, message, Parcel parcel=*)

    @cython.locals(record=list, listed=list, sizes=list)
    cpdef tuple take(self)


cdef class WorkerEnd:
    cdef Channel _channel
    cdef Inboxes _inbox
    cdef double _spin_s
    cdef object _poll
