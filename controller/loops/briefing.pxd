# The types with which briefing.py is compiled.

cimport cython

cimport joulepace.agent.rows as rows
from joulepace.agent.surroundings cimport Watcher
from joulepace.controller.loops.constants cimport Constants
from joulepace.controller.loops.crews.base cimport Crew, Member
from joulepace.controller.loops.cutter cimport Chunk
from joulepace.controller.loops.watch cimport Watch
from joulepace.wire.chunk_messages cimport Work
from joulepace.wire.packets cimport Parcel

cdef class _KeptBody:
    cdef Watch watch
    cdef object key, __weakref__
    cdef list keys


@cython.final
cdef class Briefing:
    cdef public object body
    cdef Constants _constants
    cdef object _items, _surroundings, _settings
    cdef _KeptBody _kept
    cdef long long _calls, _look_at, _changes
    cdef Parcel _task
    cdef bint _is_plain, _has_code
    cdef list _keys

    @cython.locals(kept=_KeptBody, watcher=Watcher)
    cpdef begin(self, Crew crew, tuple args)

    cpdef tuple own_args(self, tuple args, Chunk chunk)

    @cython.locals(member=Member)
    cpdef send(self, Crew crew, worker, Chunk chunk)

    @cython.locals(task=Parcel)
    cpdef end(self, Crew crew)

    cdef _KeptBody _look_at_body(self)
    cdef _equip(self, Crew crew, worker, Member member)
