cimport cython
from libc.stdint cimport uint32_t

from joulepace.pool.scheduling._chunker cimport Chunker, Tile
from joulepace.pool.scheduling._observer cimport FinishedChunks

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_mutex_t:
        pass

cdef extern from "<semaphore.h>" nogil:
    ctypedef struct sem_t:
        pass

cdef enum:
    # A thread logs this many chunks of one call. Further ones are added to the last.
    MAX_LOGGED_CHUNKS = 1024
    # Data that different threads write is this far apart, since processors fetch lines in pairs.
    LINE_PAIR_BYTES = 128

cdef struct LoggedChunk:
    long long start, size
    double computing_s, overhead_s, ended_s

# Each thread has a slot, and the caller has the last.
cdef struct Slot:
    # The caller writes these to start the thread, which looks at nothing else while it waits.
    uint32_t state, sleeps
    Tile first_chunk
    int rank, pieces
    double started_s
    void* call
    char before_log[LINE_PAIR_BYTES]
    # The thread writes these.
    long long logged, iterations
    double computing_s, cpu_s, finished_s
    LoggedChunk log[MAX_LOGGED_CHUNKS]
    sem_t wake
    unsigned long thread_id
    char after[LINE_PAIR_BYTES]

# The threads share these in a call. All but `is_drained` need the lock.
cdef struct Shared:
    char before[LINE_PAIR_BYTES]
    pthread_mutex_t lock
    uint32_t is_drained
    bint is_stopped
    char after[LINE_PAIR_BYTES]


cdef class BodyCall:
    # Each of these has the start of a range, and the exception that it has raised.
    cdef list errors
    cdef bint uses_interpreter, may_be_abandoned
    # This is set once, if compiled code has turned out to need the interpreter.
    cdef object why_interpreted

    cdef execute(self, Team team, tuple args, layout)
    cdef bint run(self, Py_ssize_t slot, long long start, long long stop) noexcept nogil
    cdef raise_first_error(self)


@cython.final
cdef class Team(FinishedChunks):
    cdef readonly Py_ssize_t size
    cdef readonly bint is_closed
    # These are set before each `run`.
    cdef Chunker chunker
    cdef object report
    cdef bint may_steal, counts_cpu_time
    # When the last `run` began, and for how long in it the caller computed or waited.
    cdef double started_s, away_s

    cdef BodyCall _call
    cdef void* _memory
    cdef Slot* _slots
    cdef Shared _shared
    cdef double _spin_s, _attend_due_s, _interrupted_s
    cdef long long _reported
    # The slot at each rank is that of the worker with the same place in `_worker_ids`.
    cdef Py_ssize_t* _slot_of_rank
    cdef Py_ssize_t _rank_count
    cdef object _worker_ids, _interruption

    cdef set_participants(self, list worker_ids)
    cdef run(self, BodyCall call)
    cdef _cut_first_chunks(self)
    cdef void _start_threads(self) noexcept nogil
    cdef void _work(self, Py_ssize_t index, Tile chunk, long long rank, double now_s) noexcept nogil
    cdef void _stop(self) noexcept nogil
    cdef bint _await_threads(self) noexcept nogil
    cdef bint _await_post(self, Slot* slot) noexcept nogil
    cdef void _attend(self) noexcept with gil
    cdef _interrupt(self, error)
    cdef _raise_in_threads(self, error_type)
