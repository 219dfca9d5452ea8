# The types with which execution.py is compiled.

cimport cython

cimport joulepace.agent.rows as rows
cimport joulepace.wire.clock as clock
cimport joulepace.wire.plain as plain
from joulepace.controller.loops.briefing cimport Briefing
from joulepace.controller.loops.crews.base cimport Crew, Heard
from joulepace.controller.loops.cutter cimport Chunk
from joulepace.controller.loops.dispatcher cimport Dispatcher
from joulepace.wire.chunk_messages cimport Request, Result

@cython.final
cdef class Execution:
    cdef readonly double away_s
    cdef object _progress, _failure, _stand_in
    cdef long long _shown
    cdef Crew _crew
    cdef Dispatcher _dispatcher
    cdef Briefing _briefing
    cdef Chunk _own
    cdef tuple _args
    cdef dict _parts

    @cython.locals(parts=list, pieces=list)
    cdef _joined(self)

    cpdef run(self, timeout_s, bint needs_stand_in)

    @cython.locals(started_s=double, staffed_s=double, now_s=double, before_s=double, left_s=double)
    cdef _dispatch(self, timeout_s)

    cdef _assign(self, double now_s)

    @cython.locals(at=Py_ssize_t, started_s=double, ended_s=double)
    cdef _compute(self, Chunk chunk)

    cpdef _look(self)
    cdef _hear(self, list events, double now_s)

    @cython.locals(chunk=Chunk, result=Result)
    cdef _on_message(self, Heard event, double now_s)
