cimport cython

from joulepace.pool.scheduling.cutter cimport Chunk, Chunker


@cython.final
cdef class CostEstimate:
    cdef public double iteration_s, round_trip_s, patience_s


@cython.final
cdef class WorkerQueue:
    cdef object worker
    cdef Py_ssize_t seat
    cdef Chunk running, queued
    cdef double since_s, finished_s, computing_s
    # Whether it had to wait for the running chunk, whose delay then shows a round trip.
    cdef bint waited
    cdef bint is_asking

    cdef list chunks(self)
    cdef Chunk pop(self)


@cython.final
cdef class FinishedChunk:
    cdef Chunk chunk
    cdef Py_ssize_t seat
    cdef double overhead_s, ended_s
    cdef object times_s

    cdef object timing(self)


@cython.final
cdef class Dispatcher:
    cdef readonly Chunker cutter
    cdef readonly long long finished
    cdef readonly double computing_s
    cdef readonly bint wants_spare, done
    cdef CostEstimate _outlook
    cdef WorkerQueue _caller
    cdef Py_ssize_t _seats
    cdef double _started_s, _least_trip_s, _look_s
    # By worker.
    cdef dict _hands, _left_with
    # Those who ask are in the order of their requests.
    cdef list _asking, _orphans, _outcomes

    cpdef double imbalance(self) except -1
    cpdef dict running(self)
    cpdef Chunk running_on(self, worker)
    cpdef list assign(self, double now_s)
    cpdef bint on_result(self, worker, times_s, double now_s) except -1
    cdef _seat(self, worker, Py_ssize_t seat)
    cdef _enqueue(self, WorkerQueue hand)
    cdef _dequeue(self, WorkerQueue hand)
    cdef _adopt_orphans(self, list orders, double now_s)
    cdef _serve_round(self, list orders, double now_s)
    cdef Chunk _asking_early(self, Chunk chunk)
    cdef bint _is_brief(self, Chunk chunk) noexcept
    cdef tuple _give(self, WorkerQueue hand, Chunk chunk, double now_s)
    cdef _copy_overdue(self, list orders, double now_s)
