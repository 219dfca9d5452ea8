cimport cython

from joulepace.pool.scheduling._chunker cimport Chunk, Chunker
from joulepace.pool.scheduling._observer cimport FinishedChunks


@cython.final
cdef class CostEstimate:
    cdef readonly double iteration_s, round_trip_s, patience_s

    cdef void update(self, double iteration_s, double round_trip_s, double patience_s) noexcept


@cython.final
cdef class WorkerQueue:
    cdef object worker
    cdef Py_ssize_t rank
    cdef Chunk running, queued
    cdef double running_since_s, finished_s, computing_s
    # Whether the worker was idle when it got its running chunk, whose delay is then a round trip.
    cdef bint was_idle
    cdef bint is_waiting

    cdef list chunks(self)
    cdef Chunk pop(self)


@cython.final
cdef class FinishedChunk:
    cdef Chunk chunk
    cdef Py_ssize_t rank
    cdef double overhead_s, ended_s
    cdef object times_s

    cdef object timing(self)


@cython.final
cdef class Dispatcher(FinishedChunks):
    cdef readonly Chunker chunker
    cdef readonly long long finished
    cdef readonly bint wants_spare, done
    cdef bint _forbids_copies, _forbids_losses, _serves_nodes
    # Each iteration stands for a block of this many of the user's, who has this many in all.
    cdef object _block_size, _user_n
    cdef CostEstimate _estimate
    cdef WorkerQueue _caller
    cdef Py_ssize_t _rank_count
    cdef double _started_s, _min_round_trip_s, _overdue_check_s
    # Both are keyed by worker id. The second has the chunk that each lost worker was running.
    cdef dict _queues, _lost_with
    # The workers that wait for a chunk are in the order of their requests.
    cdef list _waiting, _orphans, _finished_chunks

    cpdef dict running(self)
    cpdef Chunk running_on(self, worker)
    cpdef list assign(self, double now_s)
    cpdef bint on_result(self, worker, times_s, double now_s) except -1
    cdef _add_worker(self, worker, Py_ssize_t rank)
    cdef _start_waiting(self, WorkerQueue queue)
    cdef _stop_waiting(self, WorkerQueue queue)
    cdef _reassign_orphans(self, list assignments, double now_s)
    cdef _serve_round(self, list assignments, double now_s)
    cdef Chunk _asking_early(self, Chunk chunk)
    cdef bint _is_brief(self, Chunk chunk) noexcept
    cdef tuple _give(self, WorkerQueue queue, Chunk chunk, double now_s)
    cdef _copy_overdue(self, list assignments, double now_s)
