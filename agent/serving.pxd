# The types with which serving.py is compiled.

cimport cython

from joulepace.wire.packets cimport Parcel

cdef class Server:
    cdef readonly bint is_ended
    cdef bint _is_local
    cdef object _send, _finder, _packer, _constants, _surroundings, _settings, _unset, _items
    cdef object _run_body
    cdef tuple _task

    cdef _answer(self, work, frames)
    cdef _brief(self, work, frames)

    @cython.locals(started_s=double)
    cdef tuple _compute(self, work)
