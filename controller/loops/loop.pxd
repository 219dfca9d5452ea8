# The types with which loop.py is compiled.

cimport cython

cimport joulepace.agent.rows as rows
cimport joulepace.wire.clock as clock
from joulepace.controller.loops.briefing cimport Briefing
from joulepace.controller.loops.crews.base cimport Crew
from joulepace.controller.loops.dispatcher cimport Dispatcher
from joulepace.controller.loops.execution cimport Execution
from joulepace.controller.loops.scheduler cimport Scheduler
from joulepace.controller.loops.workshop cimport Workshop

cdef class Loop:
    cdef Workshop _workshop
    cdef Briefing _briefing
    cdef Scheduler _scheduler
    cdef object _name, _timeout_s, _progress, __weakref__
    cdef bint _must_isolate, _is_simple
    cdef double _last_n, _last_s

    @cython.locals(
        scheduler=Scheduler,
        dispatcher=Dispatcher,
        execution=Execution,
        started_s=double,
        expected_s=double,
    )
    cdef _run(self, Crew crew, long long n, tuple args, report)
