# The types with which scheduler.py is compiled.

cimport cython

from joulepace.controller.loops.cutter cimport Cutter
from joulepace.controller.loops.dispatcher cimport Dispatcher
from joulepace.controller.loops.recorder cimport Recorder
from joulepace.controller.loops.stint cimport Stint

@cython.final
cdef class Scheduler:
    cdef readonly object limits
    cdef public object recalled, bill, on_work
    cdef public double since_s
    cdef public bint has_deadline
    cdef readonly double seconds
    cdef readonly bint may_use_caller, learns
    cdef object _rng, _selector, _schedule, _outlook, _costs, _team, _technique
    cdef object _pending, _chosen, _counts
    cdef dict _learners, _techniques
    cdef long long _n, _workers, _chunks
    cdef double _imbalances
    cdef Stint _stint
    cdef readonly Recorder recorder

    cpdef choose(self, long long n, team)
    cpdef Dispatcher dispatcher(self, technique, workers, double now_s)

    @cython.locals(chunks=cython.longlong, imbalance=double, handling_s=double)
    cpdef on_parallel(self, Dispatcher dispatcher, double seconds, double away_s)

    cpdef on_serial(self, long long n, double seconds, long long chunks, bint was_chosen=*)
    cdef _count(self, technique, double seconds, long long chunks)
