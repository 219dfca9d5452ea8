cimport cython

from joulepace.pool.execution._runner cimport PoolState
from joulepace.pool.scheduling._chunker cimport Chunk
from joulepace.pool.scheduling._dispatcher cimport Dispatcher
from joulepace.pool.shipping._sender cimport Shipment, TaskSender
from joulepace.worker.protocol._packets cimport Received


@cython.final
cdef class Budget:
    cdef readonly long long calls
    cdef readonly double last_cost_s
    cdef double _share, _per_call_s, _max_credit_s, _credit_s, _first_calls_s, _updated_s
    cdef long long _first_calls, _resume_call, _pause_calls

    cpdef bint allows(self, double cost_s, double now_s, double factor=*) except -1
    cpdef charge(self, double cost_s)
    cdef void pause(self) noexcept


@cython.final
cdef class Checks:
    cdef object rows, writes
    cdef Budget row_budget, write_budget
    # The body has logged, warned or printed, and so must be silenced when it is repeated.
    cdef bint is_noisy
    # The body has returned nothing, so it is called for its effects, and must not be repeated.
    cdef bint has_effects
    # The next check of rows is to be made whatever it costs, and on several samples.
    cdef bint is_suspect
    cdef bint must_fork
    cdef long long newest_worker_id
    cdef object program
    cdef double program_factor

    cdef take_program(self, program)


@cython.final
cdef class Execution:
    # The time in which the caller was not dispatching, because it waited or computed.
    cdef double away_s
    # When the last row came in. The checks follow.
    cdef double ended_s
    # This names the iterations for which a worker's rows are not the caller's, if there are any.
    cdef object differing
    cdef object _backend, _report, _error, _dispatch_thread
    cdef bint _shares_machine, _allows_pickle, _may_repeat
    cdef PoolState _state
    cdef Dispatcher _dispatcher
    cdef TaskSender _sender
    cdef Shipment _shipment
    cdef Checks _checks
    cdef tuple _args
    cdef Chunk _callers_chunk
    # The stop of each finished chunk and the rows of its pieces, by the chunk's start.
    cdef dict _results
    # Each of these has a worker's id, a chunk that it has finished, and the times of the pieces.
    cdef list _from_workers
    # By worker, the writes to shared arrays that count if the result that follows them does.
    cdef dict _shared_writes

    cdef run(self, timeout_s, bint needs_dispatch_thread)
    cpdef answer_workers(self)
    cdef _dispatch(self, timeout_s)
    cdef _assign(self, double now_s)
    cdef _forbid_repeats(self)
    cdef _compute(self, Chunk chunk)
    cdef _call_body(self, start, stop, tuple args)
    cdef _on_events(self, list events, double now_s)
    cdef _on_lost(self, event)
    cdef _on_message(self, Received event, double now_s)
    cdef _on_result(self, Received event, Chunk chunk, double now_s)
    cdef _on_nodes_result(self, Received event, Chunk chunk, double now_s)
    cdef _on_failure(self, Received event, Chunk chunk)
    cdef _end_audit(self)
    cdef _check_rows(self)
    cdef bint _check_sample(self, double allowed_s, bint is_newest) except -1
    cdef _join(self)
    cdef _timeout_error(self, timeout_s)


cdef Execution new_execution(
    backend,
    PoolState state,
    Dispatcher dispatcher,
    TaskSender sender,
    Shipment shipment,
    Checks checks,
    tuple args,
    report,
)
