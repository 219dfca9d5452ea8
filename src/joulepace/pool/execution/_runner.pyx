"""What the calls of every kind of pool have in common. `_runner.pyi` documents the classes."""

cimport cython
from cpython.pythread cimport PyThread_get_thread_ident
from libc.math cimport INFINITY

from joulepace.common.clock cimport monotonic_s
from joulepace.pool.scheduling._observer cimport LoopObserver
from joulepace.worker.bodies._results cimport call_body, join_rows

import time

from joulepace.worker import blas_threads

# Calls that follow each other closely look for workers that have come or gone only this often.
cdef double WORKER_CHECK_S = 0.25
# A body that has used under this share of a core, for this long, is taken to wait for a thread.
cdef double BLOCKED_SHARE = 0.1, BLOCKED_S = 0.02
cdef double MIN_BLAS_LIMIT_S = blas_threads.MIN_BLAS_LIMIT_S

cdef enum:
    # A serial call reports its progress this many times.
    PROGRESS_REPORTS = 100


@cython.final
cdef class PoolState:
    # This is compiled so that no Ctrl-C can land between a call's end and the update of its state.

    def __init__(self, observer, worker_threads=()):
        self._observer = observer
        self._worker_threads = worker_threads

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

    @property
    def is_in_body(self):
        return self.body_thread != 0

    cpdef bint take_turn(self, lock, double patience_s=0) except -1:
        cdef double blocked_s = 0
        if lock.acquire(False):
            return True
        this_thread = <unsigned long>PyThread_get_thread_ident()
        if this_thread in self._worker_threads:
            return False
        while this_thread not in (self._nested_threads or ()):
            holder = self.body_thread
            clock = time.pthread_getcpuclockid(holder) if holder else None
            cpu_s = time.clock_gettime(clock) if holder else 0
            if lock.acquire(True, BLOCKED_S):
                return True
            blocked_s += BLOCKED_S
            if not holder or holder != self.body_thread:
                blocked_s = 0
            elif time.clock_gettime(clock) - cpu_s > BLOCKED_SHARE * BLOCKED_S:
                blocked_s = 0
            elif blocked_s >= patience_s:
                self._nested_threads = {this_thread, *(self._nested_threads or ())}
        return False

    cpdef bint begin_call(self) except -1:
        cdef bint is_nested = self.is_in_call
        self.begin_step()
        self.is_in_call = True
        return is_nested

    cpdef end_call(self, bint was_nested, bint succeeded):
        self.is_in_call = was_nested
        if not was_nested:
            self._nested_threads = None
        self.end_step(succeeded)

    cdef void enter_body(self) noexcept:
        self.body_thread = PyThread_get_thread_ident()

    cpdef call_body(self, body, start, stop, tuple args):
        cdef unsigned long outer = self.body_thread
        self.enter_body()
        try:
            return call_body(body, start, stop, args)
        finally:
            self.body_thread = outer


cdef class CallRunner:
    def __init__(self, state, workers, body, autotuner, observers):
        self.state = state
        self.workers = workers
        self.body = body
        self.autotuner = autotuner
        self._limits = autotuner.limits
        self.observers = [<LoopObserver?>observer for observer in observers]
        self.warnings = []
        self.is_serial = workers.is_serial and autotuner.may_use_caller
        self.caller_computes = workers.caller_may_compute and autotuner.may_use_caller
        self._last_n = 1
        self._last_s = INFINITY

    cpdef bint prepare_workers(self) except -1:
        # A call from inside a body runs in the caller, since the workers have the outer call.
        return not (self.is_serial or self.state.is_in_call)

    cpdef run(self, n, tuple args, layout, bint has_workers, report):
        cdef CallRecord call
        technique = participants = None
        if has_workers:
            participants = self.participants(n, args)
            technique = self.autotuner.choose(n, participants[1])
        cdef double started_s = monotonic_s()
        for observer in self.observers:
            (<LoopObserver>observer).on_call_began(started_s)
        if technique is None:
            rows, chunks = self.run_serially(n, args, report, True)
            call = self.autotuner.on_serial(n, monotonic_s() - started_s, chunks, has_workers)
        else:
            self.started_s = started_s
            rows, call = self.run_on_workers(technique, participants[0], n, args, layout, report)
            if call is None:
                return self.run(n, args, layout, has_workers, report)
            call.spent_s = monotonic_s() - started_s
        for observer in self.observers:
            (<LoopObserver>observer).on_call_ended(call)
        return rows

    cpdef tuple run_on_workers(self, technique, worker_ids, n, tuple args, layout, report):
        raise NotImplementedError

    cpdef tuple run_serially(self, n, tuple args, report, bint has_turn):
        limits = self._limits
        if report is None and has_turn and limits.max_chunk is None:
            return self.state.call_body(self.body, 0, n, args), 1
        size = n if report is None else max(n // PROGRESS_REPORTS, limits.min_size(n, 1))
        size = min(size, limits.max_chunk or n)
        parts = []
        for start in range(0, n, size):
            stop = min(start + size, n)
            if has_turn:
                parts.append(self.state.call_body(self.body, start, stop, args))
            else:
                parts.append(call_body(self.body, start, stop, args))
            if report is not None:
                report(stop)
        rows = parts[0] if len(parts) == 1 else join_rows(parts)
        return rows, len(parts)

    cpdef on_failed(self):
        for observer in self.observers:
            (<LoopObserver>observer).on_call_failed()

    cpdef CallRecord record(self, FinishedChunks chunks, n, double ended_s, double away_s):
        self._last_n = n
        self._last_s = ended_s - self.started_s
        return self.autotuner.on_parallel(chunks, self._last_s, away_s)

    cpdef double expected_s(self, n) except -1:
        return self._last_s * <double>n / self._last_n

    cpdef bint should_limit_blas(self, n) except -1:
        return self.caller_computes and self.expected_s(n) > MIN_BLAS_LIMIT_S

    cdef participants(self, n, tuple args):
        """Return the ids and the labels of the workers for a call."""
        return self.workers.participants(self.caller_computes)
