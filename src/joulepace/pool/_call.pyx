"""Runs one call of a loop, from the choice of its technique to its joined rows.

All of this is on the path of every call, where a microsecond counts. A call goes as follows:

1. `LoopRunner`, the base of `Loop`, takes the pool's lock and gets the workers ready.
2. The autotuner chooses a technique, or a serial run in the caller.
3. The sender packs the arguments, and whatever has changed of the program's state.
4. `Execution` carries out the dispatcher's assignments: the sender ships chunks to the workers, the
   caller computes its own, and the back end's events go to the dispatcher until it is done.
5. As far as their budgets allow, checks look for lost writes, and for rows that are not serial ones.
6. The autotuner learns from the timing, and the observers get the call's record.

`_call.pyi` documents the class.
"""

from libc.math cimport INFINITY

from joulepace.pool.execution._execution cimport Checks, Execution, PoolState, new_execution
from joulepace.pool.scheduling._autotuner cimport Autotuner
from joulepace.pool.scheduling._dispatcher cimport Dispatcher
from joulepace.pool.scheduling._observer cimport CallRecord, LoopObserver
from joulepace.pool.shipping._sender cimport Shipment, TaskSender
from joulepace.worker.bodies._results cimport call_body, join_rows
from joulepace.common.clock cimport monotonic_s

from functools import partial

import numpy as np

from joulepace.common.errors import JoulepaceError
from joulepace.common.schema import check
from joulepace.pool.checks.rows import PROCESS_NAMES, difference_message
from joulepace.pool.checks.writes import warn_user
from joulepace.pool.scheduling.chunk_limits import MAX_LOOP_SIZE, LoopSize
from joulepace.pool.unlocking import should_unlock
from joulepace.worker.blas_threads import limit_blas_threads
from joulepace.worker.payloads._fast import Keywords

# In a call that is expected to take longer, a thread answers the workers while the caller computes.
cdef double MIN_DISPATCH_THREAD_S = 0.05
# In a shorter call, it is not worth the microseconds to hold the caller's BLAS to one thread.
cdef double MIN_BLAS_LIMIT_S = 0.01
# A worker that dies this soon before a call is taken to have died in it.
cdef double MAX_UNCHECKED_S = 0.0005

cdef enum:
    # A serial call reports its progress this many times.
    PROGRESS_REPORTS = 100
    # After rows that differ, at most this many calls are serial before the workers get another try.
    MAX_DISTRUSTED_CALLS = 1024

cdef object MAX_N = MAX_LOOP_SIZE


cdef class LoopRunner:
    cdef object _runtime, _backend, _name, _blocking, _timeout_s, _open_progress
    cdef Autotuner _autotuner
    cdef PoolState _state
    cdef TaskSender _sender
    cdef Checks _checks
    cdef list _observers, _warnings
    cdef bint _must_isolate, _is_serial, _caller_computes, _is_one_range, _reaches_shared
    # The size and the time of the last call on workers, from which the next one's is predicted.
    cdef double _last_n, _last_s, _ended_s
    # So many calls are to be serial, of so many since the workers' rows last differed.
    cdef long long _distrusted_calls_left, _distrusted_calls

    def __init__(
        self, runtime, name, body, blocking, autotuner, observers, timeout_s, open_progress
    ):
        self._runtime = runtime
        self._backend = runtime.backend
        self._state = runtime.state
        self._name = name
        self._blocking = blocking
        self._autotuner = autotuner
        self._timeout_s = timeout_s
        self._open_progress = open_progress
        self._observers = [<LoopObserver?>observer for observer in observers]
        self._must_isolate = not autotuner.may_use_caller
        self._sender, self._checks = runtime.create_sender(body, self._must_isolate)
        self._warnings = self._checks.writes.warnings
        self._is_serial = self._backend.is_serial and not self._must_isolate
        self._caller_computes = self._backend.caller_may_compute and not self._must_isolate
        self._is_one_range = not (open_progress or autotuner.limits.max_chunk)
        self._last_n = 1
        self._last_s = INFINITY

    def __call__(self, n, *args, **kwargs):
        if type(n) is not int or n < 0 or n > MAX_N:
            n = check("n", LoopSize, n)
        if kwargs:
            args += (Keywords(kwargs),)
        return self._call(n, args, self._open_progress)

    def _call_with_progress(self, n, tuple args, open_progress):
        return self._call(n, args, open_progress)

    cdef _call(self, n, tuple args, open_progress):
        layout = None
        if self._blocking is not None:
            n, layout = self._blocking.split(n)
            args = (layout,) + args
        lock = self._runtime.lock
        if self._state.take_turn(lock, self._timeout_s or 0):
            try:
                rows = self._call_in_turn(n, args, layout, open_progress)
            finally:
                lock.release()
        elif n:
            # This thread belongs to a body, whose call holds the lock until the thread is done.
            rows = self._run_serially(n, args, None, False)[0]
        if n == 0:
            return np.empty(0)
        while self._warnings:
            warn_user(self._warnings.pop(0))
        return rows if layout is None else self._blocking.combine(rows)

    cdef _call_in_turn(self, n, tuple args, layout, open_progress):
        cdef bint has_workers = self._prepare_workers(), is_nested, succeeded = False
        if n == 0:
            return None
        is_nested = self._state.begin_call()
        try:
            if open_progress is None:
                rows = self._run_or_unlock(n, args, layout, has_workers, None)
            else:
                with open_progress(n if layout is None else layout[0]) as report:
                    if layout is not None:
                        report = partial(report_blocks, report, layout)
                    rows = self._run_or_unlock(n, args, layout, has_workers, report)
            succeeded = True
            return rows
        except BaseException:
            for observer in self._observers:
                (<LoopObserver>observer).on_call_failed()
            self._sender.forget_followed()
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
        if self._distrusted_calls_left:
            self._distrusted_calls_left -= 1
            return False
        if self._must_isolate:
            self._backend.start_spare()
        # A chunk that runs only once must not go to a worker that has died since the last call.
        cdef bint is_due = self._reaches_shared and monotonic_s() - self._ended_s > MAX_UNCHECKED_S
        if is_due or self._state.is_worker_check_due() or self._backend.needs_refresh:
            self._runtime.refresh_workers(self._timeout_s)
        return True

    cdef _run_or_unlock(self, n, tuple args, layout, bint has_workers, report):
        try:
            return self._run(n, args, layout, has_workers, report)
        except (TypeError, ValueError) as error:
            body = self._sender.body if layout is None else self._sender.body.body
            if self._sender.is_unlocked or not should_unlock(error, body, args, self._reaches_shared):
                raise
        self._sender.unlock_arguments()
        if has_workers:
            self._runtime.refresh_workers(self._timeout_s)
        return self._run(n, args, layout, has_workers, report)

    cdef _run(self, n, tuple args, layout, bint has_workers, report):
        cdef Dispatcher dispatcher
        cdef Execution execution
        cdef Shipment shipment
        cdef CallRecord call
        technique = participants = None
        if has_workers:
            participants = self._backend.participants(self._caller_computes)
            technique = self._autotuner.choose(n, participants[1])
        cdef double started_s = monotonic_s()
        for observer in self._observers:
            (<LoopObserver>observer).on_call_began(started_s)
        if technique is None:
            rows, chunks = self._run_serially(n, args, report, True)
            call = self._autotuner.on_serial(n, monotonic_s() - started_s, chunks, has_workers)
        else:
            shipment = self._sender.prepare(args)
            if shipment.program is not self._checks.program and self._runtime.replace_outdated():
                self._sender.end_call(shipment)
                return self._run(n, args, layout, has_workers, report)
            self._reaches_shared = shipment.has_writable or self._checks.has_effects
            dispatcher = self._autotuner.dispatcher(technique, participants[0], monotonic_s())
            if layout is not None:
                dispatcher.count_in_blocks(layout[1], layout[0])
            execution = new_execution(
                self._backend, self._state, dispatcher, self._sender, shipment, self._checks, args,
                report,
            )
            rows = self._execute(execution, self._last_s * <double>n / self._last_n)
            self._last_n = n
            self._ended_s = execution.ended_s
            self._last_s = execution.ended_s - started_s
            call = self._autotuner.on_parallel(dispatcher, self._last_s, execution.away_s)
            if execution.differing is not None:
                rows = self._on_difference(execution, shipment.program, n, args)
        for observer in self._observers:
            (<LoopObserver>observer).on_call_ended(call)
        return rows

    cdef _execute(self, Execution execution, double expected_s):
        if self._caller_computes and expected_s > MIN_BLAS_LIMIT_S:
            with limit_blas_threads():
                return execution.run(None, expected_s > MIN_DISPATCH_THREAD_S)
        return execution.run(self._timeout_s, False)

    cdef _on_difference(self, Execution execution, program, n, tuple args):
        """Warn that the workers' rows are not the caller's, and return the best that there are."""
        cdef bint is_redone = not self._must_isolate and PROCESS_NAMES.isdisjoint(program.names)
        warn_user(difference_message(self._name, execution.differing, program.opaque, is_redone))
        if not is_redone:
            return execution._join()
        self._distrusted_calls = min(max(2 * self._distrusted_calls, 2), MAX_DISTRUSTED_CALLS)
        self._distrusted_calls_left = self._distrusted_calls
        self._checks.is_suspect = True
        return self._run_serially(n, args, None, True)[0]

    cdef tuple _run_serially(self, n, tuple args, report, bint has_turn):
        """Run all iterations in the caller, and return their rows and the number of chunks."""
        body = self._sender.body
        args = self._sender.caller_args(args, None)
        if self._is_one_range and report is None and has_turn:
            return self._state.call_body(body, 0, n, args), 1
        limits = self._autotuner.limits
        size = n if report is None else max(n // PROGRESS_REPORTS, limits.min_size(n, 1))
        size = min(size, limits.max_chunk or n)
        parts = []
        for start in range(0, n, size):
            stop = min(start + size, n)
            if has_turn:
                parts.append(self._state.call_body(body, start, stop, args))
            else:
                parts.append(call_body(body, start, stop, args))
            if report is not None:
                report(stop)
        rows = parts[0] if len(parts) == 1 else join_rows(parts)
        return rows, len(parts)


def report_blocks(report, layout, blocks):
    report(min(blocks * layout[1], layout[0]))
