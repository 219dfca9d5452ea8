cimport cython

from joulepace.pool.scheduling._autotuner cimport Autotuner
from joulepace.pool.scheduling._observer cimport CallRecord, FinishedChunks


@cython.final
cdef class PoolState:
    cdef readonly long long steps
    cdef readonly bint is_in_call
    cdef readonly object why_unusable
    # This is the thread that holds the pool's lock and is inside a body, or else 0.
    cdef unsigned long body_thread
    cdef long long _depth
    cdef double _worker_check_due_s
    cdef object _observer, _worker_threads
    # These threads were started by a body of the present call.
    cdef set _nested_threads

    cpdef begin_step(self)
    cpdef end_step(self, bint succeeded)
    cpdef bint take_turn(self, lock, double patience_s=*) except -1
    cpdef bint begin_call(self) except -1
    cpdef end_call(self, bint was_nested, bint succeeded)
    cdef bint is_worker_check_due(self) noexcept
    cdef void enter_body(self) noexcept
    cpdef call_body(self, body, start, stop, tuple args)


cdef class CallRunner:
    cdef readonly PoolState state
    cdef readonly Autotuner autotuner
    cdef readonly object workers, body
    cdef readonly list observers, warnings
    cdef readonly bint caller_computes, is_serial
    cdef public double started_s
    cdef object _limits
    # The size and the time of the last call on workers, from which the next one's is predicted.
    cdef double _last_n, _last_s

    cpdef bint prepare_workers(self) except -1
    cpdef run(self, n, tuple args, layout, bint has_workers, report)
    cpdef tuple run_on_workers(self, technique, worker_ids, n, tuple args, layout, report)
    cpdef tuple run_serially(self, n, tuple args, report, bint has_turn)
    cpdef on_failed(self)
    cpdef CallRecord record(self, FinishedChunks chunks, n, double ended_s, double away_s)
    cpdef double expected_s(self, n) except -1
    cpdef bint should_limit_blas(self, n) except -1
    cdef participants(self, n, tuple args)
