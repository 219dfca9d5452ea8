"""The runtime of `Pool.threads`, whose workers share the program's memory."""

import concurrent.futures
from collections.abc import Callable, Sequence
from typing import Any

from joulepace.common.errors import InputError
from joulepace.learning.profiles import ProfileStore
from joulepace.pool.energy.local_agent import LocalAgent
from joulepace.pool.energy.objective import Objective
from joulepace.pool.execution._runner import CallRunner
from joulepace.pool.execution.executor import AbortableExecutor
from joulepace.pool.runtime import PoolRuntime
from joulepace.pool.scheduling._autotuner import Autotuner
from joulepace.pool.scheduling._observer import LoopObserver
from joulepace.pool.threads._calls import CFunction
from joulepace.pool.threads._runner import ThreadRunner
from joulepace.pool.threads.c_signature import read_signature, taking_arrays
from joulepace.pool.threads.workers import ThreadWorkers


class _ThreadExecutor(concurrent.futures.ThreadPoolExecutor, AbortableExecutor):
    """Runs tasks on threads of its own, since tasks need neither chunks nor shipping."""

    def abort(self) -> None:
        # A thread cannot be ended, and joblib submits only a few tasks ahead.
        pass


class ThreadRuntime(PoolRuntime):
    """Owns the threads of a pool. Nothing is packed or copied for them."""

    uses_threads = True

    def __init__(
        self,
        workers: int,
        agent: LocalAgent,
        profile_store: ProfileStore | None,
        objective: Objective,
        initializer: Callable[[], object] | None,
    ) -> None:
        self._threads = ThreadWorkers(workers, agent.affinities, initializer)
        self._initializer = initializer
        isolate = not self._threads.caller_may_compute
        super().__init__(
            self._threads, agent, profile_store, objective, isolate, self._threads.thread_ids
        )

    def _start_workers(self) -> None:
        if self._initializer:
            self._initializer()
        self._threads.start_team()

    def create_runner(
        self,
        name: str,
        body: Callable[..., Any],
        autotuner: Autotuner,
        observers: Sequence[LoopObserver],
        timeout_s: float | None,
    ) -> CallRunner:
        if timeout_s is not None:
            raise InputError(
                "timeout_s: a thread cannot be ended; use Pool(), whose workers are processes"
            )
        if isinstance(body, CFunction) and body.has_result:
            raise InputError(
                f"the C function {body.__name__} returns a number, so give the loop `reduce`; "
                "if it returns void, set its restype to None"
            )
        self.check_usable()
        return ThreadRunner(self.state, self._threads, body, autotuner, observers)

    def open_executor(self) -> AbortableExecutor:
        return _ThreadExecutor(self._threads.size, "joulepace", self._initializer)

    def as_body(self, body: object) -> Callable[..., Any]:
        signature = read_signature(body)
        return CFunction(signature) if signature else taking_arrays(super().as_body(body))
