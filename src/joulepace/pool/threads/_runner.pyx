"""Runs the calls of one loop on a pool's threads. `_runner.pyi` documents the class."""

cimport cython

from joulepace.common.clock cimport monotonic_s
from joulepace.pool.execution._runner cimport CallRunner
from joulepace.pool.scheduling._chunker cimport Chunker
from joulepace.pool.threads._calls cimport interpreted_call, native_call
from joulepace.pool.threads._team cimport BodyCall, Team

from joulepace.pool.checks.reachable import ThreadAudit
from joulepace.pool.threads.constants import make_immortal
from joulepace.worker.blas_threads import limit_blas_threads

# A call that takes longer than this to reach the threads has been compiling, which it does once.
cdef double MAX_ENTRY_S = 0.002


@cython.final
cdef class ThreadRunner(CallRunner):
    cdef Team _team
    cdef BodyCall _call
    cdef bint _is_audited

    def __init__(self, *args):
        CallRunner.__init__(self, *args)
        self._take_team()

    cdef _take_team(self):
        if self.workers.team.is_closed:
            self.workers.start_team()
        self._team = self.workers.team
        cdef Py_ssize_t slots = self._team.size + 1
        # A thread of the former team may still be using the former call.
        self._call = native_call(self.body, slots) or interpreted_call(self.body, slots)

    cpdef tuple run_on_workers(self, technique, worker_ids, n, tuple args, layout, report):
        if self._team.is_closed:
            self._take_team()
        cdef Team team = self._team
        audit = None
        if self._call.uses_interpreter and not self._is_audited:
            audit = ThreadAudit(self.body, args)
            make_immortal(audit.functions)
            self.started_s = monotonic_s()
        limits = self.autotuner.limits
        team.chunker = Chunker.__new__(Chunker, technique, n, len(worker_ids), limits)
        team.set_participants(worker_ids)
        team.report = report
        # A trial must show what the threads can do once they are awake.
        team.may_steal = self.autotuner.learns and not self.autotuner.is_trial
        # Waiting for the GIL is no work, and a serial run would not have to do it.
        team.counts_cpu_time = self.autotuner.learns and self._call.uses_interpreter
        self.state.enter_body()
        try:
            if self._call.uses_interpreter and self.should_limit_blas(n):
                with limit_blas_threads():
                    rows = self._call.execute(team, args, layout)
            else:
                rows = self._call.execute(team, args, layout)
        finally:
            self.state.body_thread = 0
            team.report = None
        if team.started_s - self.started_s > MAX_ENTRY_S:
            self.started_s = team.started_s
        call = self.record(team, n, monotonic_s(), team.away_s)
        if self._call.why_interpreted is not None:
            self.warnings.append(
                f"threads cannot enter this Numba function directly ({self._call.why_interpreted}), "
                "so it runs in parallel only if it has nogil=True"
            )
            self._call.why_interpreted = None
        if audit is not None:
            self._is_audited = True
            user_n = n if layout is None else layout[0]
            self.warnings += audit.warnings(user_n, rows, self.workers.has_initializer)
        return rows, call
