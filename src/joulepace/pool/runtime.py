"""What the loops of one pool share, and how those parts are wired together."""

import abc
import contextlib
import copy
import os
import threading
import time
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from random import Random
from typing import Any

from joulepace.common.errors import InputError, JoulepaceError
from joulepace.learning.profiles import ProfileStore
from joulepace.pool.backends.workers import WorkerSet
from joulepace.pool.checks.forked import is_forked_for_check
from joulepace.pool.energy.manager import EnergyManager
from joulepace.pool.energy.node_link import NodeLink
from joulepace.pool.energy.objective import Objective
from joulepace.pool.execution._runner import CallRunner, PoolState
from joulepace.pool.execution.executor import AbortableExecutor
from joulepace.pool.profile_store import ProfileSaver
from joulepace.pool.scheduling._autotuner import Autotuner
from joulepace.pool.scheduling._observer import LoopObserver
from joulepace.pool.scheduling.chunk_limits import ChunkLimits
from joulepace.pool.shipping.mappings import share
from joulepace.pool.stats import PoolStats, StatsArchive, StatsRecorder
from joulepace.pool.threads.c_signature import is_capsule
from joulepace.worker.bodies._results import read_only

_RUNTIMES: "weakref.WeakSet[PoolRuntime]" = weakref.WeakSet()


class PoolRuntime(abc.ABC):
    """Owns a pool's workers, its energy manager, its statistics and its saved learning.

    It is apart from `Pool` because a program may keep a loop and drop the pool. Both refer to the
    runtime, which closes itself when the last of them is gone, or when the program ends. Each kind
    of pool has a subclass, which says how calls and tasks reach its workers.
    """

    # Whether results and exceptions may come back from the workers as pickles.
    allows_pickle = True
    uses_threads = False

    def __init__(
        self,
        workers: WorkerSet,
        node_link: NodeLink,
        profile_store: ProfileStore | None,
        objective: Objective,
        isolate: bool,
        worker_threads: Container[int] = (),
    ) -> None:
        """Take over the three collaborators, and call `_start_workers`."""
        self.profile_store = profile_store
        # Threads may share a pool. Their calls take turns under this lock.
        self.lock = threading.RLock()
        self._isolate = isolate
        self._objective = objective
        self._archive = StatsArchive()
        self._saver = ProfileSaver(profile_store, time.monotonic) if profile_store else None
        cleanup = contextlib.ExitStack()
        self._finalizer = weakref.finalize(self, _close_if_owner, os.getpid(), cleanup)
        # They close in the opposite order, so that the workers end last.
        cleanup.callback(workers.close)
        cleanup.callback(node_link.close)
        if self._saver:
            cleanup.callback(self._saver.close)
        try:
            self._energy = EnergyManager(objective, workers, time.monotonic, node_link.wake)
            cleanup.callback(self._energy.close)
            self.state = PoolState(self._energy.frequency_controller, worker_threads)
            node_link.start(self._energy)
            self._start_workers()
        except BaseException:
            self._finalizer()
            raise
        _RUNTIMES.add(self)

    @abc.abstractmethod
    def _start_workers(self) -> None:
        """Run the initializer wherever bodies will run, and wait for the first workers."""

    @abc.abstractmethod
    def create_runner(
        self,
        name: str,
        body: Callable[..., Any],
        autotuner: Autotuner,
        observers: Sequence[LoopObserver],
        timeout_s: float | None,
    ) -> CallRunner:
        """Make what runs the calls of a new loop."""

    @abc.abstractmethod
    def open_executor(self) -> AbortableExecutor:
        """Return a new executor for the pool's workers."""

    def as_body(self, body: object) -> Callable[..., Any]:
        """Return what a loop is to call for a user's body, or raise `InputError`."""
        if is_capsule(body):
            raise InputError("a pointer to a C function cannot be sent; use Pool.threads for it")
        if not callable(body):
            raise InputError("the body must be a function: body(start, stop, *args)")
        return body

    def share(self, array: object) -> Any:
        """Return the array of `Pool.shared`."""
        return share(array)

    def add_constant(self, value: object) -> Any:
        """Return the copy of `Pool.constant`."""
        return read_only(copy.deepcopy(value))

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
                uses_threads=self.uses_threads,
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
        with self.lock:
            self.state.disable("the pool is closed; call the loop inside its `with` block")
            self._finalizer()

    def on_fork(self) -> None:
        """Keep a forked child from using the workers, which are its parent's."""
        # Another thread may have held the lock, and does not exist here to release it.
        self.lock = threading.RLock()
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
