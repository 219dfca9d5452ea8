"""Carries out one call of a loop on workers, and then checks it against the caller.

`_call.pyx` says how a call goes, and `_execution.pyi` documents the classes that Python code uses.
"""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport uint64_t

from joulepace.worker.protocol._packets cimport ChunkRequest, ChunkResult
from joulepace.worker.bodies._results cimport have_same_bytes, join_rows
from joulepace.common.clock cimport monotonic_s
from joulepace.worker.payloads._fast cimport unpack as unpack_fast

from joulepace.pool.backends import base as backends
from joulepace.pool.checks.rows import Sample, Verdict
from joulepace.pool.execution.dispatch_thread import DispatchThread
from joulepace.pool.backends.forwarded import handle_forwarded
from joulepace.pool.backends.replies import unpack_result
from joulepace.pool.scheduling import _dispatcher
from joulepace.worker.payloads import remote_errors
from joulepace.worker.protocol import messages

cdef double MAX_POLL_S = backends.MAX_POLL_S, MIN_POLL_S = 0.001
cdef double WORKER_WAIT_S = backends.WORKER_WAIT_S
cdef long CALLER = _dispatcher.CALLER

# The checks of a loop's first calls may take this long in all.
cdef double FIRST_CHECKS_S = 0.5
# The very first may take this long, or this share of its call.
cdef double FIRST_CHECK_S = 2.0, FIRST_CHECK_SHARE = 0.1
# A check repeats this share of a call's time. A thorough one has several samples of this length.
cdef double SAMPLE_SHARE = 0.003, THOROUGH_SAMPLE_S = 250e-6
# A body that reaches something which no pickle shows gets this many times the budget.
cdef double OPAQUE_FACTOR = 10

cdef enum:
    # The error for a timeout lists at most this many chunks.
    MAX_LISTED_CHUNKS = 5
    THOROUGH_SAMPLES = 8
    MAX_PAUSE_CALLS = 256


class NeedsOneLevelError(Exception):
    """A call on nodes has met a loss, a failure or a delay, which only one level can deal with."""


cdef uint64_t random_state = 1


cdef inline uint64_t random_below(uint64_t limit) noexcept:
    """Draw from a generator of our own, since the program may have seeded Python's."""
    global random_state
    random_state = random_state * 6364136223846793005ULL + 1442695040888963407ULL
    return (random_state >> 16) % limit


@cython.final
cdef class Budget:
    def __init__(self, long long first_calls, double share, double per_call_s, double max_credit_s):
        self._first_calls = first_calls
        self._share = share
        self._per_call_s = per_call_s
        self._max_credit_s = max_credit_s
        self._first_calls_s = FIRST_CHECKS_S
        self._updated_s = monotonic_s()

    cpdef bint allows(self, double cost_s, double now_s, double factor=1) except -1:
        cdef double earned_s = self._share * (now_s - self._updated_s) + self._per_call_s
        self._credit_s = min(self._credit_s + factor * earned_s, max(self._max_credit_s, 2 * cost_s))
        self._updated_s = now_s
        self.calls += 1
        if self.calls < self._resume_call:
            return False
        if self.calls <= factor * self._first_calls and cost_s <= self._first_calls_s:
            self._credit_s = max(self._credit_s, 0)
            return True
        return cost_s <= self._credit_s

    cpdef charge(self, double cost_s):
        self.last_cost_s = cost_s
        # A first check may import or compile, which says nothing about later ones.
        if self.calls > 1:
            self._first_calls_s -= cost_s
            self._credit_s -= cost_s

    cdef void pause(self) noexcept:
        """Allow nothing for twice as many calls as the last time."""
        self._pause_calls = min(max(2 * self._pause_calls, 1), MAX_PAUSE_CALLS)
        self._resume_call = self.calls + self._pause_calls


@cython.final
cdef class Checks:
    def __init__(self, rows, writes, bint must_fork):
        self.rows = rows
        self.writes = writes
        self.must_fork = must_fork
        self.row_budget = Budget(first_calls=32, share=0.007, per_call_s=0.1e-6, max_credit_s=3e-4)
        self.write_budget = Budget(first_calls=4, share=0.003, per_call_s=0, max_credit_s=0)
        self.newest_worker_id = CALLER

    cdef take_program(self, program):
        self.program = program
        self.program_factor = OPAQUE_FACTOR if program.opaque else 1
        self.is_noisy |= "print" in program.names


@cython.final
cdef class Execution:
    """One call on workers: it carries out the dispatcher's decisions through a back end."""

    cdef run(self, timeout_s, bint needs_dispatch_thread):
        """Return the joined rows. However the call ends, no worker is left with a chunk of it."""
        cdef Budget budget = self._checks.write_budget
        self._shipment.is_audited = budget.allows(budget.last_cost_s, monotonic_s())
        self._may_repeat = True
        if self._checks.program is not self._shipment.program:
            self._checks.take_program(self._shipment.program)
        try:
            try:
                if needs_dispatch_thread:
                    self._dispatch_thread = DispatchThread(self.answer_workers)
                self._dispatch(timeout_s)
            finally:
                if self._dispatch_thread is not None:
                    self._dispatch_thread.close()
                    self._dispatch_thread = None
            self.ended_s = monotonic_s()
            for worker_id in self._dispatcher.running():
                self._backend.cancel(worker_id, self._dispatcher.max_computing_s())
            if self._shipment.audited_workers is not None:
                self._end_audit()
            if self._error is None and self._may_repeat and self._from_workers:
                self._check_rows()
        except BaseException as error:
            # It may have struck in the middle of a message.
            self._backend.reset()
            if isinstance(error, _dispatcher.DeadlyChunkError) and self._shipment._items is not None:
                error.finished = {start: parts for start, (_, parts) in self._results.items()}
            raise
        finally:
            self._sender.end_call(self._shipment)
        if self._error is not None:
            raise self._error
        return None if self.differing is not None else self._join()

    cpdef answer_workers(self):
        """Act on the events that have come, without waiting."""
        cdef list events = self._backend.poll(0.0)
        if events:
            self._on_events(events, monotonic_s())

    cdef _dispatch(self, timeout_s):
        cdef Dispatcher dispatcher = self._dispatcher
        cdef double now_s = monotonic_s(), before_s
        cdef double deadline_s = INFINITY if timeout_s is None else now_s + timeout_s
        cdef double had_workers_s = now_s
        cdef long long reported = 0
        self._assign(now_s)
        while not dispatcher.done and self._error is None:
            if self._callers_chunk is not None:
                self._compute(self._callers_chunk)
            else:
                before_s = monotonic_s()
                events = self._backend.poll(min(MAX_POLL_S, max(MIN_POLL_S, deadline_s - before_s)))
                now_s = monotonic_s()
                self.away_s += now_s - before_s
                self._on_events(events, now_s)
            if self._report is not None and dispatcher.finished > reported:
                reported = dispatcher.finished
                self._report(reported)
            if now_s > deadline_s and not dispatcher.done and self._error is None:
                self._error = self._timeout_error(timeout_s)
            if self._error is not None and dispatcher._serves_nodes:
                self._error = NeedsOneLevelError()
            # The back end replaces a local worker itself, or raises if it cannot.
            if self._shares_machine or self._backend.workers or self._backend.workers_will_return:
                had_workers_s = now_s
            elif now_s - had_workers_s > WORKER_WAIT_S:
                self._error = self._backend.no_workers_error()

    cdef _assign(self, double now_s):
        cdef Chunk chunk
        for worker_id, chunk in self._dispatcher.assign(now_s):
            if <long>worker_id == CALLER:
                self._callers_chunk = chunk
            else:
                self._sender.send_chunk(worker_id, chunk, self._shipment)
        if self._dispatcher.wants_spare:
            self._backend.start_spare()
        self._forbid_repeats()

    cdef _forbid_repeats(self):
        """Let no chunk run twice, if the call has turned out to have effects."""
        if self._may_repeat and (self._shipment.has_writable or self._checks.has_effects):
            self._may_repeat = False
            # Another machine writes only to its copies, so the chunk of a lost worker left no trace.
            self._dispatcher.forbid_copies(self._shipment.shared_writes is None)

    cdef _compute(self, Chunk chunk):
        """Compute the caller's own chunk, and answer the workers after each piece."""
        cdef tuple args = self._sender.caller_args(self._args, chunk)
        cdef list parts = [], times_s = []
        cdef double started_s, ended_s = 0
        cdef Py_ssize_t piece
        for piece in range(len(chunk.bounds) - 1):
            if not self._shares_machine:
                self._backend.flush()
            started_s = monotonic_s()
            try:
                parts.append(self._call_body(chunk.bounds[piece], chunk.bounds[piece + 1], args))
            except Exception as error:
                error.add_note(f"in the caller, on iterations {self._dispatcher.describe(chunk)}")
                self._error = error
                return
            if parts[piece] is None:
                self._checks.has_effects = True
            if self._dispatch_thread is not None:
                self._dispatch_thread.raise_if_failed()
            ended_s = monotonic_s()
            times_s.append(ended_s - started_s)
            self.away_s += ended_s - started_s
            self.answer_workers()
            if self._error is not None:
                return
        self._callers_chunk = None
        self._results[chunk.start] = chunk.stop, parts
        self._dispatcher.on_result(CALLER, times_s, ended_s)
        self._assign(ended_s)

    cdef _call_body(self, start, stop, tuple args):
        if self._dispatch_thread is None:
            return self._state.call_body(self._sender.body, start, stop, args)
        with self._dispatch_thread.dispatching():
            return self._state.call_body(self._sender.body, start, stop, args)

    cdef _on_events(self, list events, double now_s):
        for event in events:
            if type(event) is Received:
                self._on_message(<Received>event, now_s)
            elif isinstance(event, backends.Joined):
                if not self._dispatcher._serves_nodes:
                    self._dispatcher.on_joined(event.worker_id)
            elif self._dispatcher._serves_nodes:
                self._error = NeedsOneLevelError()
            else:
                self._on_lost(event)
        if self._error is None:
            self._assign(now_s)

    cdef _on_lost(self, event):
        self._forbid_repeats()
        if event.exit_reason:
            self._dispatcher.on_died(event.worker_id, event.exit_reason)
        else:
            self._dispatcher.on_lost(event.worker_id, event.is_clean)
        # The workers that were left idle to save energy may be all that remain.
        for worker_id in self._backend.idle_worker_ids():
            self._dispatcher.on_joined(worker_id)

    cdef _on_message(self, Received event, double now_s):
        cdef Chunk chunk = self._dispatcher.running_on(event.worker)
        kind = type(event.message)
        if kind is ChunkResult:
            if chunk is not None and event.worker in self._sender._node_members:
                self._on_nodes_result(event, chunk, now_s)
            elif chunk is not None:
                self._on_result(event, chunk, now_s)
        elif kind is messages.Forwarded:
            self._checks.is_noisy = True
            handle_forwarded(event.frames)
        elif chunk is None:
            return
        elif kind is ChunkRequest:
            self._dispatcher.on_request(event.worker)
        elif kind is messages.SharedWrites:
            self._shared_writes = {**(self._shared_writes or {}), event.worker: event.frames}
        elif kind is messages.Failure and self._dispatcher._serves_nodes:
            self._error = NeedsOneLevelError()
        elif kind is messages.Failure:
            self._on_failure(event, chunk)

    cdef _on_result(self, Received event, Chunk chunk, double now_s):
        cdef ChunkResult result = <ChunkResult>event.message
        cdef list parts
        writes = self._shared_writes.pop(event.worker, None) if self._shared_writes else None
        if not self._dispatcher.on_result(event.worker, result.times_s, now_s):
            return
        if result.is_fast:
            parts = unpack_fast(event.frames)
        else:
            parts = unpack_result(result, event.frames, self._allows_pickle)
        self._results[chunk.start] = chunk.stop, parts
        if parts[0] is None:
            self._checks.has_effects = True
        # A chunk that may have ended a worker, or held one up, must not reach the caller.
        elif not chunk.losses and chunk.copy_holder is None:
            self._from_workers.append((event.worker, chunk, result.times_s))
        if writes is not None:
            self._shipment.shared_writes.apply(writes)

    cdef _on_nodes_result(self, Received event, Chunk chunk, double now_s):
        cdef ChunkResult result = <ChunkResult>event.message
        _, parts = self._results.setdefault(chunk.start, (chunk.stop, []))
        parts += unpack_result(result, event.frames, self._allows_pickle)
        if not result.times_s:
            return
        self._dispatcher.on_result(event.worker, result.times_s, now_s)
        if len(parts) > 1:
            parts[:] = [join_rows(parts)]
        if parts[0] is None:
            self._checks.has_effects = True
        else:
            # For a check, any of its workers stands for the node.
            members = self._sender._node_members[event.worker]
            self._from_workers.append((members[0], chunk, [result.times_s[0] * len(members)]))

    cdef _on_failure(self, Received event, Chunk chunk):
        error = remote_errors.unpack(event.frames, self._allows_pickle)
        worker = self._backend.workers.get(event.worker)
        iterations = self._dispatcher.describe(chunk)
        error.add_note(f"in {worker.description if worker else 'a worker'}, on iterations {iterations}")
        if isinstance(error, ModuleNotFoundError) and not self._shares_machine:
            error.add_note("install it on every machine that has workers")
        self._dispatcher.on_failure(event.worker)
        if self._error is None:
            self._error = error

    cdef _end_audit(self):
        cdef double started_s = monotonic_s()
        writes = self._checks.writes
        names = self._shipment.program.names
        audit_s = writes.end_audit(self._shipment.audited_workers, names, self._error is None)
        self._checks.write_budget.charge(monotonic_s() - started_s + audit_s / 2)
        self._shipment.is_audited = False
        # Repeating rows would repeat the writes that the user is about to be warned of.
        if writes.warnings:
            self._may_repeat = False

    cdef _check_rows(self):
        """Compare a few of the workers' rows with the caller's own, if the budget allows that."""
        cdef Checks checks = self._checks
        cdef Budget budget = checks.row_budget
        cdef double started_s = monotonic_s(), call_s = self.ended_s - self._dispatcher._started_s
        cdef double cost_s = self._dispatcher.chunker._min_size * self._dispatcher._estimate.iteration_s
        cdef long long newest_worker_id = CALLER
        cdef int index
        if checks.rows is None or self._shipment._items is not None:
            return
        for finished in self._from_workers:
            newest_worker_id = max(newest_worker_id, <long long>(<tuple>finished)[0])
        # A new worker lacks whatever the program has set up in the others.
        cdef bint is_new = newest_worker_id > checks.newest_worker_id
        cdef bint is_allowed = budget.allows(cost_s, started_s, checks.program_factor)
        cdef bint is_thorough = checks.is_suspect or (
            is_new and cost_s <= max(FIRST_CHECK_S, FIRST_CHECK_SHARE * call_s)
        )
        if is_thorough:
            checks.newest_worker_id = max(checks.newest_worker_id, newest_worker_id)
            checks.is_suspect = False
            for index in range(1 if checks.must_fork else THOROUGH_SAMPLES):
                if not self._check_sample(THOROUGH_SAMPLE_S, is_new and index == 0):
                    break
                if monotonic_s() - started_s > THOROUGH_SAMPLES * THOROUGH_SAMPLE_S:
                    break
        elif is_allowed:
            self._check_sample(THOROUGH_SAMPLE_S if checks.must_fork else SAMPLE_SHARE * call_s, False)
        else:
            return
        budget.charge(monotonic_s() - started_s)

    cdef bint _check_sample(self, double allowed_s, bint is_newest) except -1:
        """Check iterations that take about so long, and return whether they are the same."""
        cdef Checks checks = self._checks
        cdef tuple chosen = None, finished
        cdef Chunk chunk
        cdef long long seen = 0
        cdef Py_ssize_t piece = 0
        for finished in self._from_workers:
            if not is_newest or finished[0] == checks.newest_worker_id:
                chunk = finished[1]
                seen += chunk.size
                if <long long>random_below(seen) < chunk.size:
                    chosen = finished
        chunk = chosen[1]
        cdef long long start = chunk.start + random_below(chunk.size)
        while start >= <long long>chunk.bounds[piece + 1]:
            piece += 1
        cdef long long piece_start = chunk.bounds[piece], piece_stop = chunk.bounds[piece + 1]
        cdef double piece_s = chosen[2][piece]
        cdef long long size = piece_stop - piece_start
        if piece_s > allowed_s:
            size = <long long>(size * allowed_s / piece_s)
            size = min(max(size, self._dispatcher.chunker._min_size), piece_stop - piece_start)
        start = min(start, piece_stop - size)
        theirs = (<tuple>self._results[chunk.start])[1][piece]
        cdef tuple args = self._sender.caller_args(self._args, None)
        ours = None
        if not (checks.must_fork or checks.is_noisy):
            try:
                ours = self._state.call_body(self._sender.body, start, start + size, args)
            except Exception:
                # The slow way below meets it again, and asks whether the worker does too.
                pass
            if have_same_bytes(ours, theirs, start - piece_start):
                return True
        sample = Sample(chosen[0], start, start + size, theirs, piece_start, piece_s)
        self._state.enter_body()
        try:
            verdict = checks.rows.judge(sample, args, self._shipment, ours)
        finally:
            self._state.body_thread = 0
        if verdict is Verdict.SAME:
            return True
        checks.row_budget.pause()
        if verdict is Verdict.DIFFERENT:
            self.differing = self._dispatcher.describe(Chunk((start, start + size)))
        return False

    cdef _join(self):
        cdef list parts = []
        start = <object>0
        while start in self._results:
            start, pieces = self._results[start]
            parts.extend(pieces)
        return join_rows(parts)

    cdef _timeout_error(self, timeout_s):
        chunks = {chunk.start: chunk for chunk in self._dispatcher.running().values()}
        starts = sorted(chunks)[:MAX_LISTED_CHUNKS]
        listed = [self._dispatcher.describe(chunks[start]) for start in starts]
        if len(chunks) > MAX_LISTED_CHUNKS:
            listed.append("...")
        running = ", ".join(listed)
        state = f"iterations {running} were still running" if chunks else "it had no worker"
        return backends.LoopTimeoutError(
            f"the loop took over {format(timeout_s, 'g')} s, and {state}; "
            "raise timeout_s if that is normal"
        )


cdef Execution new_execution(
    backend,
    PoolState state,
    Dispatcher dispatcher,
    TaskSender sender,
    Shipment shipment,
    Checks checks,
    tuple args,
    report,
):
    """Make an execution without passing the arguments through a Python tuple."""
    cdef Execution execution = Execution.__new__(Execution)
    execution._backend = backend
    execution._shares_machine = sender._shares_machine
    execution._allows_pickle = sender.allows_pickle
    execution._state = state
    execution._dispatcher = dispatcher
    execution._sender = sender
    execution._shipment = shipment
    execution._checks = checks
    execution._args = args
    execution._report = report
    execution._results = {}
    execution._from_workers = []
    return execution
