"""The runtime of a pool whose workers are other processes, to which code and data are sent."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from joulepace.common.errors import JoulepaceError
from joulepace.learning.profiles import ProfileStore
from joulepace.pool import initializer as initializers
from joulepace.pool._call import ShippingRunner
from joulepace.pool.backends.base import (
    WORKER_WAIT_S,
    Backend,
    BackendOptions,
    LoopTimeoutError,
    NoWorkersError,
)
from joulepace.pool.backends.table import open_backend
from joulepace.pool.checks.rows import RowChecker
from joulepace.pool.checks.writes import WriteChecker
from joulepace.pool.energy.node_link import NodeLink, NoReadings
from joulepace.pool.energy.objective import Objective
from joulepace.pool.execution._execution import Checks
from joulepace.pool.execution._runner import CallRunner
from joulepace.pool.execution.executor import AbortableExecutor, PoolExecutor
from joulepace.pool.execution.task_runner import TaskRunner
from joulepace.pool.runtime import PoolRuntime
from joulepace.pool.scheduling._autotuner import Autotuner
from joulepace.pool.scheduling._observer import LoopObserver
from joulepace.pool.shipping._sender import TaskSender
from joulepace.pool.shipping.call_packer import CallPacker
from joulepace.pool.shipping.settings import SettingsTracker
from joulepace.pool.shipping.shipper import Shipper
from joulepace.worker.bodies.items import run_task


class ShippingRuntime(PoolRuntime):
    """Owns a back end, the shipper that keeps its workers up to date, and the pool's tasks."""

    def __init__(
        self,
        backend: Backend,
        node_link: NodeLink,
        profile_store: ProfileStore | None,
        objective: Objective,
        isolate: bool,
        initializer: Callable[[], object] | None = None,
        allow_pickle: bool = False,
    ) -> None:
        self.backend = backend
        self.steers = objective.steers
        self.shipper = Shipper(backend.shares_machine, allow_pickle)
        self.allows_pickle = self.shipper.allows_pickle
        self._initializer = initializer
        self._settings = SettingsTracker(backend.shares_machine)
        packer = CallPacker(self.shipper, run_task, is_for_tasks=True)
        self._task_sender = TaskSender(backend, self.shipper, self._settings, packer)
        writes = WriteChecker(backend, self.shipper.modules, packer.send_arrays_anew)
        self.tasks = TaskRunner(self._task_sender, writes, self.shipper.lock)
        super().__init__(backend, node_link, profile_store, objective, isolate)

    @classmethod
    def serial(cls) -> Self:
        """Make the runtime of a pickled copy of a pool or a loop, which computes in the caller."""
        no_readings = NoReadings("energy is unknown in a copy of a pool; ask the original")
        backend = open_backend("processes", BackendOptions(workers=1))
        return cls(backend, no_readings, None, Objective(), isolate=False)

    def _start_workers(self) -> None:
        if self._initializer:
            initializers.register(self._initializer, self.shipper, runs_in_caller=not self._isolate)
        self.refresh_workers(timeout_s=None)

    def create_runner(
        self,
        name: str,
        body: Callable[..., Any],
        autotuner: Autotuner,
        observers: Sequence[LoopObserver],
        timeout_s: float | None,
    ) -> CallRunner:
        return ShippingRunner(self, name, body, autotuner, observers, timeout_s)

    def open_executor(self) -> AbortableExecutor:
        return PoolExecutor(self, self.tasks, self.backend.size)

    def add_constant(self, value: object) -> Any:
        return self.shipper.add_constant(value)

    def close(self) -> None:
        self.tasks.stop()
        super().close()

    def on_fork(self) -> None:
        self.shipper.on_fork()
        super().on_fork()

    def create_sender(self, body: Callable[..., Any], must_fork: bool) -> tuple[TaskSender, Checks]:
        """Make the sender of a new loop, and the checks of what its workers do."""
        shipper = self.shipper
        packer = CallPacker(shipper, body, is_for_tasks=False)
        sender = TaskSender(self.backend, shipper, self._settings, packer)
        writes = WriteChecker(self.backend, shipper.modules, packer.send_arrays_anew)
        rows = RowChecker(self.backend, sender, shipper.allows_pickle, must_fork)
        # A caller that has not run the initializer is not meant to give the workers' rows.
        is_comparable = not (self._isolate and shipper.initializer)
        return sender, Checks(rows if is_comparable else None, writes, must_fork)

    def has_room_beside(self, items: int) -> bool:
        """Tell whether so many items would leave workers idle, which other threads could use."""
        if self.backend.is_serial or self.state.is_in_body or self.tasks.is_its_thread:
            return False
        return items < self.backend.size

    def replace_outdated(self) -> bool:
        """Replace the workers if the program has reloaded a module, and tell whether it had."""
        if not self.shipper.take_reload():
            return False
        self.backend.reset()
        self.refresh_workers(timeout_s=None)
        return True

    def refresh_workers(self, timeout_s: float | None) -> None:
        """Catch up with the workers that have come or gone, and wait if there is none."""
        for _ in range(initializers.MAX_DEADLY_ROUNDS):
            self._refresh_backend(timeout_s)
            if not self.shipper.initializer or self._initialize_workers(timeout_s):
                return
        raise initializers.deadly_error()

    def _initialize_workers(self, timeout_s: float | None) -> bool:
        try:
            with self.shipper.lock:
                return initializers.run_in_new_workers(
                    self.backend, self.shipper, self._task_sender, timeout_s
                )
        except BaseException:
            self.backend.reset()
            raise

    def _wait_for_workers(self, timeout_s: float | None) -> None:
        while True:
            try:
                self.backend.refresh(min(timeout_s or WORKER_WAIT_S, WORKER_WAIT_S))
            except NoWorkersError:
                if timeout_s or not self.backend.workers_will_return:
                    raise
            else:
                return

    def _refresh_backend(self, timeout_s: float | None) -> None:
        try:
            self._wait_for_workers(timeout_s)
        except NoWorkersError as error:
            if timeout_s:
                raise LoopTimeoutError(str(error)) from None
            raise
        except JoulepaceError:
            raise
        except BaseException:
            self.backend.reset()
            raise
