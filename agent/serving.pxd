# The types with which serving.py is compiled.

cimport cython

cimport joulepace.agent.rows as rows
cimport joulepace.wire.clock as clock
cimport joulepace.wire.plain as plain
from joulepace.wire.chunk_messages cimport Request, Result, Work
from joulepace.wire.packets cimport Parcel
from joulepace.wire.plain cimport Packer

@cython.final
cdef class Server:
    cdef readonly bint is_ended
    cdef bint _is_local
    cdef object _send, _finder, _constants, _surroundings, _settings, _unset, _items
    cdef object _run_body
    cdef Packer _packer
    cdef tuple _task

    cdef _answer(self, Work work, frames)
    cdef _brief(self, Work work, frames)

    @cython.locals(at=Py_ssize_t, args=tuple, is_last=bint, started_s=double)
    cdef tuple _compute(self, Work work)
