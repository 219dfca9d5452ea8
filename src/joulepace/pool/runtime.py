"""What the loops of one pool share, and how those parts are wired together."""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from random import Random
from typing import Any, Self

from joulepace.common.errors import JoulepaceError
from joulepace.learning.profiles import ProfileStore
from joulepace.pool import initializer as initializers
from joulepace.pool.backends.base import (
    WORKER_WAIT_S,
    Backend,
    BackendOptions,
    LoopTimeoutError,
    NoWorkersError,
)
from joulepace.pool.backends.table import open_backend
from joulepace.pool.checks.forked import is_forked_for_check
from joulepace.pool.checks.rows import RowChecker
from joulepace.pool.checks.writes import WriteChecker
from joulepace.pool.energy.manager import EnergyManager
from joulepace.pool.energy.node_link import NodeLink, NoReadings
from joulepace.pool.energy.objective import Objective
from joulepace.pool.execution._execution import Checks, PoolState
from joulepace.pool.execution.task_runner import TaskRunner
from joulepace.pool.profile_store import ProfileSaver
from joulepace.pool.scheduling._autotuner import Autotuner
from joulepace.pool.scheduling._observer import LoopObserver
from joulepace.pool.scheduling.chunk_limits import ChunkLimits
from joulepace.pool.shipping._sender import TaskSender
from joulepace.pool.shipping.call_packer import CallPacker
from joulepace.pool.shipping.settings import SettingsTracker
from joulepace.pool.shipping.shipper import Shipper
from joulepace.pool.stats import PoolStats, StatsArchive, StatsRecorder
from joulepace.worker.bodies.items import run_task

_RUNTIMES: "weakref.WeakSet[PoolRuntime]" = weakref.WeakSet()


class PoolRuntime:
    """Owns a pool's back end, shipper, tasks, energy manager and saved learning.

    It is apart from `Pool` because a program may keep a loop and drop the pool. Both refer to the
    runtime, which closes itself when the last of them is gone, or when the program ends.
    """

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
        """Take over the three collaborators, and wait for the first workers."""
        self.backend = backend
        self.profile_store = profile_store
        # Threads may share a pool. Their calls take turns under this lock.
        self.lock = threading.RLock()
        self._isolate = isolate
        self._objective = objective
        self.shipper = Shipper(backend.shares_machine, allow_pickle)
        self._settings = SettingsTracker(backend.shares_machine)
        packer = CallPacker(self.shipper, run_task, is_for_tasks=True)
        self._task_sender = TaskSender(backend, self.shipper, self._settings, packer)
        writes = WriteChecker(backend, self.shipper.modules, packer.send_arrays_anew)
        self.tasks = TaskRunner(self._task_sender, writes, self.shipper.lock)
        self._archive = StatsArchive()
        self._saver = ProfileSaver(profile_store, time.monotonic) if profile_store else None
        cleanup = contextlib.ExitStack()
        self._finalizer = weakref.finalize(self, _close_if_owner, os.getpid(), cleanup)
        # They close in the opposite order, so that the workers end last.
        cleanup.callback(backend.close)
        cleanup.callback(node_link.close)
        if self._saver:
            cleanup.callback(self._saver.close)
        try:
            self._energy = EnergyManager(objective, backend, time.monotonic, node_link.wake)
            cleanup.callback(self._energy.close)
            self.state = PoolState(self._energy.frequency_controller)
            node_link.start(self._energy)
            if initializer:
                initializers.register(initializer, self.shipper, runs_in_caller=not isolate)
            self.refresh_workers(timeout_s=None)
        except BaseException:
            self._finalizer()
            raise
        _RUNTIMES.add(self)

    @classmethod
    def serial(cls) -> Self:
        """Make the runtime of a pickled copy of a pool or a loop, which computes in the caller."""
        no_readings = NoReadings("energy is unknown in a copy of a pool; ask the original")
        backend = open_backend("processes", BackendOptions(workers=1))
        return cls(backend, no_readings, None, Objective(), isolate=False)

    def create_autotuner(
        self,
        schedule: object,
        limits: ChunkLimits,
        *,
        name: str | None = None,
        has_timeout: bool = False,
        is_map: bool = False,
    ) -> Autotuner:
        """Make the autotuner of a new loop. With a name, what it learns is loaded and saved."""
        saver = self._saver
        with self.turn():
            autotuner = Autotuner(
                schedule,
                limits,
                # A chunk that hangs in the caller could not be ended.
                may_use_caller=not (self._isolate or has_timeout),
                rng=Random(),
                is_map=is_map,
                has_deadline=self._energy.has_deadline,
                load_profiles=partial(saver.load, name) if saver and name else tuple,
            )
            if saver and name:
                if autotuner.learns:
                    saver.track_loop(name, autotuner)
                if self._energy.frequency_controller:
                    saver.track_program(name, self._energy.frequency_controller)
        return autotuner

    def create_observers(
        self, loop: object, name: str, autotuner: Autotuner
    ) -> tuple[StatsRecorder, list[LoopObserver]]:
        """Return all observers of a new loop, and apart the one that keeps its statistics."""
        energy = self._energy.observe_loop(autotuner.rescale)
        recorder = StatsRecorder(name, autotuner.schedule_name, energy.usage)
        self._archive.add(recorder, loop)
        observers = [recorder.observer, *energy.observers]
        if self._saver:
            observers.append(self._saver)
        return recorder, observers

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

    @contextlib.contextmanager
    def turn(self) -> Iterator[bool]:
        """Hold the pool's lock for a block. Give False in a thread that a body is waiting for."""
        lock = self.lock
        has_turn = self.state.take_turn(lock)
        try:
            yield has_turn
        finally:
            if has_turn:
                lock.release()

    def check_usable(self) -> None:
        """Raise `JoulepaceError` if the pool is closed, or belongs to another process."""
        if self.state.why_unusable:
            raise JoulepaceError(self.state.why_unusable)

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

    def _refresh_backend(self, timeout_s: float | None) -> None:
        try:
            self.backend.refresh(min(timeout_s or WORKER_WAIT_S, WORKER_WAIT_S))
        except NoWorkersError as error:
            if timeout_s:
                raise LoopTimeoutError(str(error)) from None
            raise
        except JoulepaceError:
            raise
        except BaseException:
            self.backend.reset()
            raise

    def stats(self) -> PoolStats:
        """Return the steps and the energy of the whole pool."""
        return PoolStats(
            objective=self._objective.name,
            steps=self.state.steps,
            late_steps=self._energy.late_steps(),
            **vars(self._energy.usage()),
        )

    def loops_to_json(self) -> dict[str, Any]:
        """Return the statistics and the history of each loop, as JSON values."""
        with self.lock:
            return self._archive.to_json()

    def close(self) -> None:
        """Save what was learned, and end the workers."""
        self.tasks.stop()
        with self.lock:
            self.state.disable("the pool is closed; call the loop inside its `with` block")
            self._finalizer()

    def on_fork(self) -> None:
        """Keep a forked child from using the workers, which are its parent's."""
        # Another thread may have held the lock, and does not exist here to release it.
        self.lock = threading.RLock()
        self.shipper.on_fork()
        if is_forked_for_check() and self.state.is_in_call:
            # The child is inside a body, whose own loops run serially.
            self.lock.acquire()
        else:
            self.state.disable("a pool cannot be used after a fork; make a new one in the child")


def _on_fork_in_child() -> None:
    for runtime in _RUNTIMES:
        runtime.on_fork()


os.register_at_fork(after_in_child=_on_fork_in_child)


def _close_if_owner(owner_pid: int, cleanup: contextlib.ExitStack) -> None:
    # A forked copy must leave its parent's workers and sockets alone.
    if os.getpid() == owner_pid:
        cleanup.close()
