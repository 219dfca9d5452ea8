cimport cython

from joulepace.controller.loops.cutter cimport Chunk, Cutter


@cython.final
cdef class Outlook:
    cdef public double iteration_s, round_trip_s, patience_s


@cython.final
cdef class Hand:
    cdef Py_ssize_t seat
    cdef Chunk running, queued
    cdef double since_s, finished_s, computing_s
    # Whether it had to wait for the running chunk, whose delay then shows a round trip.
    cdef bint waited

    cdef list chunks(self)
    cdef Chunk pop(self)


@cython.final
cdef class Dispatcher:
    cdef readonly Cutter cutter
    cdef readonly list timings
    cdef readonly long long finished
    cdef readonly double computing_s
    cdef readonly bint wants_spare
    cdef Outlook _outlook
    cdef Hand _caller
    cdef Py_ssize_t _seats
    cdef double _started_s, _least_trip_s, _look_s
    # By worker. Those who ask are in the order of their requests.
    cdef dict _hands, _asking, _left_with
    # By the start of an unfinished chunk. Of its holders, the first got it first.
    cdef dict _holders, _deaths, _losses
    cdef list _orphans

    cpdef dict running(self)
    cpdef Chunk running_on(self, worker)
    cpdef list assign(self, double now_s)
    cpdef bint on_result(self, worker, times_s, double now_s) except -1
    cdef Hand _hand(self, worker)
    cdef _adopt_orphans(self, list orders, double now_s)
    cdef _serve_round(self, list orders, double now_s)
    cdef Chunk _asking_early(self, Chunk chunk)
    cdef bint _is_brief(self, Chunk chunk)
    cdef tuple _give(self, worker, Chunk chunk, double now_s)
    cdef _copy_overdue(self, list orders, double now_s)
