# The types with which serving.py is compiled.

cimport cython

from joulepace.wire.chunk_messages cimport Request, Result, Work
from joulepace.wire.packets cimport Parcel
from joulepace.wire.plain cimport Packer

cdef class Server:
    cdef readonly bint is_ended
    cdef bint _is_local
    cdef object _send, _finder, _constants, _surroundings, _settings, _unset, _items
    cdef object _run_body
    cdef Packer _packer
    cdef tuple _task

    cdef _answer(self, Work work, frames)
    cdef _brief(self, Work work, frames)

    @cython.locals(started_s=double)
    cdef tuple _compute(self, Work work)
