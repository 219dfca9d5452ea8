"""Runs one call of a loop, from the choice of its technique to its joined rows.

All of this is on the path of every call, where a microsecond counts. A call goes as follows:

1. `LoopRunner`, the base of `Loop`, takes the pool's lock. The loop's `CallRunner`, which depends
   on the kind of pool, gets the workers ready.
2. The autotuner chooses a technique, or a serial run in the caller.
3. For processes, `ShippingRunner` has the sender pack the arguments, and whatever has changed of
   the program's state.
4. `Execution` carries out the dispatcher's assignments: the sender ships chunks to the workers, the
   caller computes its own, and the back end's events go to the dispatcher until it is done.
5. As far as their budgets allow, checks look for lost writes, and for rows that are not serial ones.
6. The autotuner learns from the timing, and the observers get the call's record.

`_call.pyi` documents the classes.
"""

cimport cython

from joulepace.common.clock cimport monotonic_s
from joulepace.pool.execution._execution cimport Checks, Execution, new_execution
from joulepace.pool.execution._runner cimport CallRunner, PoolState
from joulepace.pool.scheduling._autotuner cimport Autotuner
from joulepace.pool.scheduling._dispatcher cimport Dispatcher
from joulepace.pool.shipping._sender cimport Shipment, TaskSender

from functools import partial

import numpy as np

from joulepace.common.errors import JoulepaceError
from joulepace.common.schema import check
from joulepace.pool.checks.rows import PROCESS_NAMES, difference_message
from joulepace.pool.checks.writes import warn_user
from joulepace.pool.execution import dispatch_thread
from joulepace.pool.execution._execution import NeedsOneLevelError
from joulepace.pool.scheduling import levels
from joulepace.pool.scheduling.chunk_limits import MAX_LOOP_SIZE, LoopSize
from joulepace.pool.shipping.unlocking import should_unlock
from joulepace.worker.blas_threads import limit_blas_threads
from joulepace.worker.payloads._fast import Keywords

cdef double MIN_DISPATCH_THREAD_S = dispatch_thread.MIN_DISPATCH_THREAD_S
# A worker that dies this soon before a call is taken to have died in it.
cdef double MAX_UNCHECKED_S = 0.0005

# A call in two levels is given up after this long, and this many times as long as expected.
cdef double MIN_NODES_WAIT_S = 1.0, NODES_WAIT_FACTOR = 3

cdef enum:
    # After rows that differ, at most this many calls are serial before the workers get another try.
    MAX_DISTRUSTED_CALLS = 1024

cdef object MAX_N = MAX_LOOP_SIZE


cdef class LoopRunner:
    cdef object _runtime, _blocking, _open_progress
    cdef double _patience_s
    cdef PoolState _state
    cdef CallRunner _runner

    def __init__(self, runtime, CallRunner runner not None, blocking, timeout_s, open_progress):
        self._runtime = runtime
        self._state = runtime.state
        self._runner = runner
        self._blocking = blocking
        self._patience_s = timeout_s or 0
        self._open_progress = open_progress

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
        if self._state.take_turn(lock, self._patience_s):
            try:
                rows = self._call_in_turn(n, args, layout, open_progress)
            finally:
                lock.release()
        elif n:
            # This thread belongs to a body, whose call holds the lock until the thread is done.
            rows = self._runner.run_serially(n, args, None, False)[0]
        if n == 0:
            return np.empty(0)
        while self._runner.warnings:
            warn_user(self._runner.warnings.pop(0))
        return rows if layout is None else self._blocking.combine(rows)

    cdef _call_in_turn(self, n, tuple args, layout, open_progress):
        if self._state.why_unusable is not None:
            raise JoulepaceError(self._state.why_unusable)
        cdef bint has_workers = self._runner.prepare_workers(), is_nested, succeeded = False
        if n == 0:
            return None
        is_nested = self._state.begin_call()
        try:
            if open_progress is None:
                rows = self._runner.run(n, args, layout, has_workers, None)
            else:
                with open_progress(n if layout is None else layout[0]) as report:
                    if layout is not None:
                        report = partial(report_blocks, report, layout)
                    rows = self._runner.run(n, args, layout, has_workers, report)
            succeeded = True
            return rows
        except BaseException:
            self._runner.on_failed()
            raise
        finally:
            self._state.end_call(is_nested, succeeded)


def report_blocks(report, layout, blocks):
    report(min(blocks * layout[1], layout[0]))


@cython.final
cdef class StepBlock:
    cdef PoolState _state
    cdef object _lock
    cdef bint _has_turn

    def __cinit__(self, runtime):
        self._state = runtime.state
        self._lock = runtime.lock

    def __enter__(self):
        self._has_turn = self._state.take_turn(self._lock)
        if self._has_turn:
            try:
                self._state.begin_step()
            finally:
                self._lock.release()

    def __exit__(self, error_type, error, traceback):
        if self._has_turn:
            with self._lock:
                self._state.end_step(error_type is None)


cdef class ShippingRunner(CallRunner):
    cdef object _runtime, _name, _timeout_s
    cdef TaskSender _sender
    cdef Checks _checks
    cdef bint _must_isolate, _reaches_shared
    cdef double _ended_s
    # `autotuner` is one of these two: the one that gives chunks to workers, or to whole nodes.
    cdef Autotuner _workers_autotuner, _nodes_autotuner
    # This is None for a loop that is always scheduled in one level.
    cdef object _levels
    # So many calls are to be serial, of so many since the workers' rows last differed.
    cdef long long _distrusted_calls_left, _distrusted_calls

    def __init__(self, runtime, name, body, autotuner, observers, timeout_s):
        CallRunner.__init__(self, runtime.state, runtime.backend, body, autotuner, observers)
        self._runtime = runtime
        self._name = name
        self._timeout_s = timeout_s
        self._must_isolate = not autotuner.may_use_caller
        self._sender, self._checks = runtime.create_sender(body, self._must_isolate)
        self.warnings = self._checks.writes.warnings
        self._workers_autotuner = autotuner
        # A timeout must end single workers, and an objective must know the time of each.
        if not (self.workers.shares_machine or timeout_s or runtime.steers):
            self._nodes_autotuner = autotuner.for_nodes()
            self._levels = None if self._nodes_autotuner is None else levels.LevelChooser()

    cpdef bint prepare_workers(self) except -1:
        if not CallRunner.prepare_workers(self):
            return False
        if self._distrusted_calls_left:
            self._distrusted_calls_left -= 1
            return False
        if self._must_isolate:
            self.workers.start_spare()
        # A chunk that runs only once must not go to a worker that has died since the last call.
        cdef bint is_due = self._reaches_shared and monotonic_s() - self._ended_s > MAX_UNCHECKED_S
        if is_due or self.state.is_worker_check_due() or self.workers.needs_refresh:
            self._runtime.refresh_workers(self._timeout_s)
        return True

    cpdef run(self, n, tuple args, layout, bint has_workers, report):
        try:
            return CallRunner.run(self, n, args, layout, has_workers, report)
        except (TypeError, ValueError) as error:
            body = self.body if layout is None else self.body.body
            if self._sender.is_unlocked or not should_unlock(error, body, args, self._reaches_shared):
                raise
        self._sender.unlock_arguments()
        if has_workers:
            self._runtime.refresh_workers(self._timeout_s)
        return CallRunner.run(self, n, args, layout, has_workers, report)

    cpdef tuple run_on_workers(self, technique, worker_ids, n, tuple args, layout, report):
        cdef Shipment shipment = self._sender.prepare(args)
        if shipment.program is not self._checks.program and self._runtime.replace_outdated():
            self._sender.end_call(shipment)
            return None, None
        self._reaches_shared = shipment.has_writable or self._checks.has_effects
        cdef bint is_on_nodes = self.autotuner is self._nodes_autotuner
        if is_on_nodes and self._reaches_shared:
            self._sender.end_call(shipment)
            return None, None
        cdef Dispatcher dispatcher = self.autotuner.dispatcher(technique, worker_ids, monotonic_s())
        if layout is not None:
            dispatcher.count_in_blocks(layout[1], layout[0])
        cdef Execution execution = new_execution(
            self.workers, self.state, dispatcher, self._sender, shipment, self._checks, args, report
        )
        if is_on_nodes:
            try:
                rows = self._run_on_nodes(execution, dispatcher, n)
            except NeedsOneLevelError:
                self._levels.require_one_level()
                return None, None
        elif self.should_limit_blas(n):
            with limit_blas_threads():
                rows = execution.run(None, self.expected_s(n) > MIN_DISPATCH_THREAD_S)
        else:
            rows = execution.run(self._timeout_s, False)
        self._ended_s = execution.ended_s
        call = self.record(dispatcher, n, execution.ended_s, execution.away_s)
        if self._levels is not None:
            self._levels.on_call(is_on_nodes, n, call.seconds)
        if execution.differing is not None:
            rows = self._on_difference(execution, shipment.program, n, args)
        return rows, call

    cpdef tuple run_serially(self, n, tuple args, report, bint has_turn):
        return CallRunner.run_serially(self, n, self._sender.caller_args(args, None), report, has_turn)

    cpdef on_failed(self):
        CallRunner.on_failed(self)
        self._sender.forget_followed()

    cdef participants(self, n, tuple args):
        """Return the workers for a call, or the nodes if it is to be scheduled in two levels."""
        workers = CallRunner.participants(self, n, args)
        if self._levels is None:
            return workers
        self.autotuner = self._workers_autotuner
        # A call in two levels may have to be repeated as a whole.
        if len(workers[0]) < levels.MIN_WORKERS or self._reaches_shared:
            return workers
        nodes = self.workers.nodes()
        if nodes is None or not self._levels.choose(n, len(workers[0]), self.autotuner.iteration_s):
            return workers
        # A worker without a relay would compute a node's chunk in one piece.
        if self._limits.max_chunk and len(self.workers.node_members) < len(nodes[0]):
            return workers
        self.autotuner = self._nodes_autotuner
        return nodes

    cdef _run_on_nodes(self, Execution execution, Dispatcher dispatcher, n):
        limits = self._limits
        iteration_s = self._workers_autotuner.iteration_s
        self.workers.share_out(iteration_s, limits.min_chunk, min(limits.max_chunk or n, n))
        dispatcher.serve_nodes()
        return execution.run(max(MIN_NODES_WAIT_S, NODES_WAIT_FACTOR * self.expected_s(n)), False)

    cdef _on_difference(self, Execution execution, program, n, tuple args):
        """Warn that the workers' rows are not the caller's, and return the best that there are."""
        cdef bint is_redone = not self._must_isolate and PROCESS_NAMES.isdisjoint(program.names)
        warn_user(difference_message(self._name, execution.differing, program.opaque, is_redone))
        if not is_redone:
            return execution._join()
        self._distrusted_calls = min(max(2 * self._distrusted_calls, 2), MAX_DISTRUSTED_CALLS)
        self._distrusted_calls_left = self._distrusted_calls
        self._checks.is_suspect = True
        return self.run_serially(n, args, None, True)[0]
