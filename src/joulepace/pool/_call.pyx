"""Runs one call of a loop, from the choice of its technique to its joined rows.

All of this is on the path of every call, where a microsecond counts. A call goes as follows:

1. `LoopRunner`, the base of `Loop`, takes the pool's lock and gets the workers ready.
2. The autotuner chooses a technique, or a serial run in the caller.
3. `Execution` carries out the dispatcher's assignments: the sender ships chunks to the workers, the
   caller computes its own, and the back end's events go to the dispatcher until it is done.
4. The autotuner learns from the timing, and the observers get the call's record.

`_call.pyi` documents the classes that Python code uses.
"""

cimport cython
from libc.math cimport INFINITY

from joulepace.pool.scheduling._autotuner cimport Autotuner
from joulepace.pool.scheduling._chunker cimport Chunk
from joulepace.pool.scheduling._dispatcher cimport Dispatcher
from joulepace.pool.scheduling._observer cimport CallRecord, LoopObserver
from joulepace.pool.shipping._sender cimport TaskSender
from joulepace.worker.protocol._packets cimport ChunkRequest, ChunkResult, Received
from joulepace.worker._results cimport all_read_only, call_body, join_rows
from joulepace.common.clock cimport monotonic_s
from joulepace.worker.payloads._fast cimport unpack as unpack_fast

import numpy as np

from joulepace.common.errors import JoulepaceError
from joulepace.common.schema import Count, check
from joulepace.pool.backends import base as backends
from joulepace.pool.dispatch_thread import DispatchThread
from joulepace.pool.scheduling import _dispatcher
from joulepace.worker import remote_errors
from joulepace.worker.blas_threads import limit_blas_threads
from joulepace.worker.protocol.messages import Failure
from joulepace.worker.payloads import pickled, safe

# In a call that is expected to take longer, a thread answers the workers while the caller computes.
cdef double MIN_DISPATCH_THREAD_S = 0.05
# In a shorter call, it is not worth the microseconds to hold the caller's BLAS to one thread.
cdef double MIN_BLAS_LIMIT_S = 0.01
# Calls that follow each other closely look for workers that have come or gone only this often.
cdef double WORKER_CHECK_S = 0.25
cdef double MAX_POLL_S = backends.MAX_POLL_S, MIN_POLL_S = 0.001
cdef double WORKER_WAIT_S = backends.WORKER_WAIT_S
cdef long CALLER = _dispatcher.CALLER

cdef enum:
    # A serial call reports its progress this many times.
    PROGRESS_REPORTS = 100
    # The error for a timeout lists at most this many chunks.
    MAX_LISTED_CHUNKS = 5


@cython.final
cdef class PoolState:
    # This is compiled so that no Ctrl-C can land between a call's end and the update of its state.
    cdef readonly long long steps
    cdef bint is_in_call
    cdef object why_unusable
    cdef long long _depth
    cdef double _worker_check_due_s
    cdef object _observer

    def __init__(self, observer):
        self._observer = observer

    cpdef begin_step(self):
        if self._depth == 0 and self._observer is not None:
            self._observer.begin_step(monotonic_s())
        self._depth += 1

    cpdef end_step(self, bint succeeded):
        self._depth -= 1
        if self._depth == 0:
            if succeeded:
                self.steps += 1
            if self._observer is not None:
                self._observer.end_step(monotonic_s(), succeeded)

    def disable(self, reason):
        self.why_unusable = reason
        self._observer = None

    cdef bint is_worker_check_due(self) noexcept:
        """Tell whether to look for changes among the workers, which is true only now and then."""
        cdef double now_s = monotonic_s()
        if now_s < self._worker_check_due_s:
            return False
        self._worker_check_due_s = now_s + WORKER_CHECK_S
        return True

    cdef bint begin_call(self) except -1:
        """Begin a call and its step, and return whether another call is under way already."""
        cdef bint is_nested = self.is_in_call
        self.begin_step()
        self.is_in_call = True
        return is_nested

    cdef end_call(self, bint was_nested, bint succeeded):
        self.is_in_call = was_nested
        self.end_step(succeeded)


cdef class LoopRunner:
    cdef object _runtime, _backend, _timeout_s, _open_progress
    cdef Autotuner _autotuner
    cdef PoolState _state
    cdef TaskSender _sender
    cdef list _observers
    cdef bint _must_isolate, _is_serial, _caller_computes, _is_one_range
    # The size and the time of the last call on workers, from which the next one's is predicted.
    cdef double _last_n, _last_s

    def __init__(self, runtime, body, items, autotuner, observers, timeout_s, open_progress):
        self._runtime = runtime
        self._backend = runtime.backend
        self._state = runtime.state
        self._sender = runtime.create_sender(body, items)
        self._autotuner = autotuner
        self._timeout_s = timeout_s
        self._open_progress = open_progress
        self._observers = [<LoopObserver?>observer for observer in observers]
        self._must_isolate = not autotuner.may_use_caller
        self._is_serial = self._backend.is_serial and not self._must_isolate
        self._caller_computes = self._backend.caller_may_compute and not self._must_isolate
        self._is_one_range = not (open_progress or autotuner.limits.max_chunk) and items is None
        self._last_n = 1
        self._last_s = INFINITY

    def __call__(self, n, *args):
        cdef bint has_workers, is_nested, succeeded = False
        if type(n) is not int or n < 0:
            n = check("n", Count, n)
        with self._runtime.lock:
            has_workers = self._prepare_workers()
            if n == 0:
                return np.empty(0)
            is_nested = self._state.begin_call()
            try:
                if self._open_progress is None:
                    rows = self._run(n, args, has_workers, None)
                else:
                    with self._open_progress(n) as report:
                        rows = self._run(n, args, has_workers, report)
                succeeded = True
                return rows
            except BaseException:
                for observer in self._observers:
                    (<LoopObserver>observer).on_call_failed()
                raise
            finally:
                self._state.end_call(is_nested, succeeded)

    cdef bint _prepare_workers(self) except -1:
        """Get the workers ready for a call, and return False if it is to run without them."""
        if self._state.why_unusable is not None:
            raise JoulepaceError(self._state.why_unusable)
        # A call from inside a body runs in the caller, since the workers have the outer call.
        if self._is_serial or self._state.is_in_call:
            return False
        if self._must_isolate:
            self._backend.start_spare()
        if self._state.is_worker_check_due() or self._backend.needs_refresh:
            self._runtime.refresh_workers(self._timeout_s)
        return True

    cdef _run(self, n, tuple args, bint has_workers, report):
        cdef Dispatcher dispatcher
        cdef Execution execution
        cdef CallRecord call
        technique = worker_ids = None
        if has_workers:
            participants = self._backend.participants(self._caller_computes)
            worker_ids = participants[0]
            technique = self._autotuner.choose(n, participants[1])
        cdef double started_s = monotonic_s()
        for observer in self._observers:
            (<LoopObserver>observer).on_call_began(started_s)
        if technique is None:
            rows, chunks = self._run_serially(n, args, report)
            call = self._autotuner.on_serial(n, monotonic_s() - started_s, chunks, has_workers)
        else:
            self._sender.begin_call(args)
            dispatcher = self._autotuner.dispatcher(technique, worker_ids, monotonic_s())
            execution = Execution.__new__(Execution)
            execution.prepare(self._backend, dispatcher, self._sender, args, report)
            rows = self._execute(execution, self._last_s * <double>n / self._last_n)
            self._last_n = n
            self._last_s = monotonic_s() - started_s
            call = self._autotuner.on_parallel(dispatcher, self._last_s, execution.away_s)
        for observer in self._observers:
            (<LoopObserver>observer).on_call_ended(call)
        return rows

    cdef _execute(self, Execution execution, double expected_s):
        if self._caller_computes and expected_s > MIN_BLAS_LIMIT_S:
            with limit_blas_threads():
                return execution.run(None, expected_s > MIN_DISPATCH_THREAD_S)
        return execution.run(self._timeout_s, False)

    cdef tuple _run_serially(self, n, tuple args, report):
        """Run all iterations in the caller, and return their rows and the number of chunks."""
        body = self._sender.body
        if self._is_one_range:
            return call_body(body, 0, n, all_read_only(args)), 1
        args = self._sender.caller_args(args, None)
        limits = self._autotuner.limits
        size = n if report is None else max(n // PROGRESS_REPORTS, limits.min_size(n, 1))
        size = min(size, limits.max_chunk or n)
        parts = []
        for start in range(0, n, size):
            stop = min(start + size, n)
            parts.append(call_body(body, start, stop, args))
            if report is not None:
                report(stop)
        rows = parts[0] if len(parts) == 1 else join_rows(parts)
        return rows, len(parts)


@cython.final
cdef class Execution:
    """One call on workers: it carries out the dispatcher's decisions through a back end."""

    # The time in which the caller was not dispatching, because it waited or computed.
    cdef double away_s
    cdef object _backend, _report, _error, _dispatch_thread
    cdef bint _shares_machine
    cdef Dispatcher _dispatcher
    cdef TaskSender _sender
    cdef tuple _args
    cdef Chunk _callers_chunk
    # The stop of each finished chunk and the rows of its pieces, by the chunk's start.
    cdef dict _results

    cdef prepare(self, backend, Dispatcher dispatcher, TaskSender sender, tuple args, report):
        # This stands in for `__init__`, whose arguments would go through a Python tuple.
        self._backend = backend
        self._shares_machine = backend.shares_machine
        self._dispatcher = dispatcher
        self._sender = sender
        self._args = args
        self._report = report
        self._results = {}

    cdef run(self, timeout_s, bint needs_dispatch_thread):
        """Return the joined rows. However the call ends, no worker is left with a chunk of it."""
        try:
            try:
                if needs_dispatch_thread:
                    self._dispatch_thread = DispatchThread(self.answer_workers)
                self._dispatch(timeout_s)
            finally:
                if self._dispatch_thread is not None:
                    self._dispatch_thread.close()
                    self._dispatch_thread = None
            for worker_id in self._dispatcher.running():
                self._backend.cancel(worker_id, self._dispatcher.max_computing_s())
        except BaseException:
            # It may have struck in the middle of a message.
            self._backend.reset()
            raise
        finally:
            self._sender.end_call()
        if self._error is not None:
            raise self._error
        return self._join()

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
            # The back end replaces a local worker itself, or raises if it cannot.
            if self._shares_machine or self._backend.workers:
                had_workers_s = now_s
            elif now_s - had_workers_s > WORKER_WAIT_S:
                self._error = self._backend.no_workers_error()

    cdef _assign(self, double now_s):
        cdef Chunk chunk
        for worker_id, chunk in self._dispatcher.assign(now_s):
            if <long>worker_id == CALLER:
                self._callers_chunk = chunk
            else:
                self._sender.send_chunk(worker_id, chunk)
        if self._dispatcher.wants_spare:
            self._backend.start_spare()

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
                error.add_note(f"in the caller, on iterations {chunk}")
                self._error = error
                return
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
            return call_body(self._sender.body, start, stop, args)
        with self._dispatch_thread.dispatching():
            return call_body(self._sender.body, start, stop, args)

    cdef _on_events(self, list events, double now_s):
        for event in events:
            if type(event) is Received:
                self._on_message(<Received>event, now_s)
            elif isinstance(event, backends.Joined):
                self._dispatcher.on_joined(event.worker_id)
            else:
                self._on_lost(event)
        if self._error is None:
            self._assign(now_s)

    cdef _on_lost(self, event):
        if event.exit_reason:
            self._dispatcher.on_died(event.worker_id, event.exit_reason)
        else:
            self._dispatcher.on_lost(event.worker_id)
        # The workers that were left idle to save energy may be all that remain.
        for worker_id in self._backend.idle_worker_ids():
            self._dispatcher.on_joined(worker_id)

    cdef _on_message(self, Received event, double now_s):
        cdef Chunk chunk = self._dispatcher.running_on(event.worker)
        cdef ChunkResult result
        if chunk is None:
            return
        if type(event.message) is ChunkResult:
            result = <ChunkResult>event.message
            if self._dispatcher.on_result(event.worker, result.times_s, now_s):
                self._results[chunk.start] = chunk.stop, self._unpack(result, event.frames)
        elif type(event.message) is ChunkRequest:
            self._dispatcher.on_request(event.worker)
        elif isinstance(event.message, Failure):
            self._on_failure(event, chunk)

    cdef _unpack(self, ChunkResult result, frames):
        if result.is_fast:
            return unpack_fast(frames)
        # A pickle from another machine is never opened, since that could run code.
        return pickled.unpack_in_caller(frames) if self._shares_machine else safe.unpack(frames)

    cdef _on_failure(self, Received event, Chunk chunk):
        error = remote_errors.unpack(event.frames, self._shares_machine)
        worker = self._backend.workers.get(event.worker)
        error.add_note(f"in {worker.description if worker else 'a worker'}, on iterations {chunk}")
        if isinstance(error, ModuleNotFoundError) and not self._shares_machine:
            error.add_note("install it on every machine that has workers")
        self._dispatcher.on_failure(event.worker)
        if self._error is None:
            self._error = error

    cdef _join(self):
        cdef list parts = []
        start = <object>0
        while start in self._results:
            start, pieces = self._results[start]
            parts.extend(pieces)
        return join_rows(parts)

    cdef _timeout_error(self, timeout_s):
        chunks = {chunk.start: chunk for chunk in self._dispatcher.running().values()}
        listed = [str(chunks[start]) for start in sorted(chunks)[:MAX_LISTED_CHUNKS]]
        if len(chunks) > MAX_LISTED_CHUNKS:
            listed.append("...")
        running = ", ".join(listed)
        state = f"iterations {running} were still running" if chunks else "it had no worker"
        return backends.LoopTimeoutError(
            f"the loop took over {format(timeout_s, 'g')} s, and {state}; "
            "raise timeout_s if that is normal"
        )
