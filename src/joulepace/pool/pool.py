"""`Pool`, the public entry point for parallel loops."""

import contextlib
import json
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from numpy.typing import ArrayLike, NDArray

from joulepace.common.cpu_quota import usable_cpus
from joulepace.common.errors import InputError
from joulepace.common.files import check_writable_folder, replace_file
from joulepace.common.public import public
from joulepace.common.schema import Positive, check
from joulepace.pool import history
from joulepace.pool._call import StepBlock
from joulepace.pool.backends.base import BackendOptions
from joulepace.pool.backends.table import open_backend
from joulepace.pool.blocking import Blocking
from joulepace.pool.energy.local_agent import LocalAgent
from joulepace.pool.energy.objective import Objective
from joulepace.pool.execution.executor import AbortableExecutor
from joulepace.pool.initializer import bind
from joulepace.pool.loop import Body, Loop
from joulepace.pool.mapping import Mapper
from joulepace.pool.profile_store import FileProfileStore
from joulepace.pool.progress import Progress, check_progress
from joulepace.pool.runtime import PoolRuntime
from joulepace.pool.scheduling.chunk_limits import ChunkLimits
from joulepace.pool.scheduling.selectors.base import Selector
from joulepace.pool.scheduling.techniques.base import Technique
from joulepace.pool.shipping_runtime import ShippingRuntime
from joulepace.pool.stats import PoolStats
from joulepace.pool.thread_runtime import ThreadRuntime
from joulepace.wire.pool_messages import LoopName, WorkerCount

T = TypeVar("T")
R = TypeVar("R")

_Path = str | os.PathLike[str]


@public
class Pool:
    """A set of workers that run the iterations of a program's loops.

    `Pool()` starts processes on this machine, and `Pool.threads` threads. `Pool.connect` borrows
    processes from a controller's agents, and `Pool.mpi` uses the ranks of an MPI job. Use it in a
    `with` block, which ends the workers.

    `workers` counts every process that computes, and defaults to the CPUs that this process may
    use. With `isolate` the caller never computes, so a body that crashes cannot take it along.
    Named loops keep what they learn in the file `state`. `initializer(*initargs)` runs in every
    process that computes, before its first chunk.

    `objective` is "time", which touches no frequency, "energy" or "edp". With `deadline_s`, each
    step is to take no longer than that, on the least energy.
    """

    def __init__(
        self,
        workers: int | None = None,
        *,
        objective: str | None = None,
        deadline_s: float | None = None,
        isolate: bool = False,
        state: _Path | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
    ) -> None:
        set_up = bind(initializer, initargs)
        checked_objective = Objective.checked(objective, deadline_s)
        workers = _local_workers(workers)
        store = None if state is None else FileProfileStore(state)
        agent = LocalAgent(workers, checked_objective.steers)
        # If workers are pinned to kinds of core, the caller is left out: it is not ours to pin.
        isolate = isolate or bool(agent.affinities)
        options = BackendOptions(workers=workers, isolate=isolate, affinities=agent.affinities)
        backend = open_backend("processes", options)
        self._attach(ShippingRuntime(backend, agent, store, checked_objective, isolate, set_up))

    @classmethod
    def threads(
        cls,
        workers: int | None = None,
        *,
        objective: str | None = None,
        deadline_s: float | None = None,
        state: _Path | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
    ) -> Self:
        """Use threads, for bodies that are compiled or release the GIL, or free-threaded Python.

        Nothing is copied, and a body may write to any array. A body that hangs or crashes takes
        the program along. The arguments are those of `Pool()`.
        """
        set_up = bind(initializer, initargs)
        checked_objective = Objective.checked(objective, deadline_s)
        workers = _local_workers(workers)
        store = None if state is None else FileProfileStore(state)
        agent = LocalAgent(workers, checked_objective.steers)
        return cls._from_runtime(ThreadRuntime(workers, agent, store, checked_objective, set_up))

    @classmethod
    def connect(
        cls,
        controller: str = "tcp://127.0.0.1:5570",
        *,
        keys: _Path | None = None,
        insecure: bool = False,
        workers: int | None = None,
        objective: str | None = None,
        deadline_s: float | None = None,
        isolate: bool = False,
        listen: str | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        allow_pickle: bool = False,
    ) -> Self:
        """Borrow up to `workers` from a controller's agents. It keeps what named loops learn.

        The workers connect to this program, on any free port unless `listen` is "HOST:PORT".
        With `allow_pickle`, results may be any objects, and so workers can run code here.
        """
        set_up = bind(initializer, initargs)
        checked_objective = Objective.checked(objective, deadline_s)
        options = BackendOptions(
            workers=None if workers is None else check("workers", WorkerCount, workers),
            controller=controller,
            keys=None if keys is None else Path(keys),
            insecure=insecure,
            listen=listen,
        )
        backend = open_backend("cluster", options)
        node_link = backend.open_node_link()
        assert node_link
        # What the caller's machine uses is not known, so under an objective it does not compute.
        isolate = isolate or checked_objective.steers
        return cls._from_runtime(
            ShippingRuntime(
                backend,
                node_link,
                backend.profile_store,
                checked_objective,
                isolate,
                set_up,
                allow_pickle,
            )
        )

    @classmethod
    def mpi(
        cls,
        *,
        comm: Any = None,
        isolate: bool = False,
        state: _Path | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        allow_pickle: bool = False,
    ) -> Self:
        """Use the ranks of an MPI job as workers. Every rank calls this.

        With an mpi4py communicator as `comm`, each of its ranks returns, calls every loop together
        with the others, on its own copy of the data, and gets the whole result. Without one, this
        returns only on rank 0. The others compute what that sends them, and then exit.
        """
        set_up = bind(initializer, initargs)
        if comm is not None:
            # It is imported here, so that other pools load nothing for MPI.
            from joulepace.pool.spmd_runtime import SpmdRuntime

            return cls._from_runtime(SpmdRuntime(comm, isolate, state, set_up, allow_pickle))
        backend = open_backend("mpi", BackendOptions(isolate=isolate))
        store = None if state is None else FileProfileStore(state)
        node_link = backend.open_node_link() or LocalAgent(1, steers=False)
        return cls._from_runtime(
            ShippingRuntime(backend, node_link, store, Objective(), isolate, set_up, allow_pickle)
        )

    @classmethod
    def _from_runtime(cls, runtime: PoolRuntime) -> Self:
        # `__init__` is the public way to make a local pool, so it cannot take a runtime.
        pool = cls.__new__(cls)
        pool._attach(runtime)
        return pool

    def _attach(self, runtime: PoolRuntime) -> None:
        self._runtime = runtime
        self._mapper = Mapper(runtime)

    @property
    def uses_threads(self) -> bool:
        """Whether this is a pool of threads, whose bodies may be C, and may write to any array."""
        return self._runtime.uses_threads

    @property
    def stats(self) -> PoolStats:
        """The steps of this pool so far, and the energy of its nodes."""
        return self._runtime.stats()

    def save_stats(self, path: _Path) -> None:
        """Write the `stats` of the pool and its loops, with their history, for `joulepace report`.

        The pool may be open or closed.
        """
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"path: {path!r} is not valid; it must be a path")
        real = Path(os.path.realpath(path))
        check_writable_folder(real.parent, "path")
        store = self._runtime.profile_store
        if isinstance(store, FileProfileStore) and store.is_at(real):
            raise InputError(f"path: {path} is the pool's state file; choose another name")
        if real.exists() and not real.is_file():
            raise InputError(f"path: {path} is no ordinary file; choose another name")
        heading = {"format": history.FORMAT, "kind": "loops"}
        content = {**heading, **asdict(self.stats), **recorded_loops(self)}
        replace_file(real, lambda file: file.write(json.dumps(content).encode() + b"\n"))

    def step(self) -> contextlib.AbstractContextManager[None]:
        """Mark a `with` block as one time step. Outside of any, each call of a loop is a step."""
        return StepBlock(self._runtime)

    def loop(
        self,
        body: Body,
        *,
        name: str | None = None,
        schedule: str | Technique | Selector = "auto",
        min_chunk: int | Literal["expert"] | None = None,
        max_chunk: int | None = None,
        timeout_s: float | None = None,
        progress: Progress = None,
        reduce: Callable[[Any, Any], Any] | None = None,
        seed: int | None = None,
    ) -> Loop:
        """Make a loop with a learner of its own. Call it as `loop(n, *args)`.

        `body(start, stop, *args)` returns one row for each index in [start, stop). Unless it writes
        to shared arrays, it must be safe to repeat. `timeout_s` bounds each call. `progress` is
        True for a bar, or else is called as `progress(done, n)`.

        With `reduce`, the body returns one value for its range, and `reduce(a, b)` combines two.
        With `seed`, it gets a random generator as `rng`. Neither depends on the schedule.
        """
        body = self._runtime.as_body(body)
        check_progress(progress)
        timeout_s = check("timeout_s", Positive | None, timeout_s)
        limits = ChunkLimits.checked(min_chunk, max_chunk)
        blocking = None if reduce is None and seed is None else Blocking(body, limits, reduce, seed)
        autotuner = self._runtime.create_autotuner(
            schedule,
            ChunkLimits() if blocking else limits,
            name=None if name is None else check("name", LoopName, name),
            has_timeout=timeout_s is not None,
        )
        name = name or str(getattr(body, "__name__", "loop"))
        return Loop(self._runtime, body, name, autotuner, timeout_s, progress, blocking)

    def map(
        self,
        function: Callable[..., R],
        items: Iterable[Any],
        *more_items: Iterable[Any],
        progress: Progress = None,
        return_exceptions: bool = False,
    ) -> list[R]:
        """Return `list(map(function, items, *more_items))`, computed in parallel.

        Every item runs, even if others fail. The first exception is then raised, with all results
        as its attribute `map_results`. With `return_exceptions`, those are returned instead.
        """
        if not callable(function):
            raise InputError("map needs a function first: map(function, items)")
        check_progress(progress)
        listed = list(zip(items, *more_items, strict=False))
        return self._mapper.map(function, listed, progress, return_exceptions)

    def executor(self) -> Executor:
        """Return an executor, whose tasks run on this pool's workers as they are submitted."""
        return open_executor(self)

    def shared(self, array: ArrayLike) -> NDArray[Any]:
        """Return a copy of `array` that bodies may write to, and that is never sent."""
        self._runtime.check_usable()
        copy: NDArray[Any] = self._runtime.share(array)
        return copy

    def constant(self, value: T) -> T:
        """Return a read-only copy of `value`, which goes to each worker only once."""
        copy: T = self._runtime.add_constant(value)
        return copy

    def close(self) -> None:
        """End the workers, and save what was learned. Closing twice is harmless."""
        self._runtime.close()

    def __reduce__(self) -> tuple[Callable[[], "Pool"], tuple[()]]:
        # A body that is a method takes along its object, which may well hold this pool.
        return _serial_pool, ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def open_executor(pool: Pool) -> AbortableExecutor:
    """Return a new executor of a pool, with the methods that programs are not offered."""
    runtime = pool._runtime
    runtime.check_usable()
    return runtime.open_executor()


def recorded_loops(pool: Pool) -> dict[str, Any]:
    """Return a pool's loops as JSON values, for our commands. Programs have `Pool.save_stats`."""
    return pool._runtime.loops_to_json()


def _local_workers(workers: object) -> int:
    count: int = check("workers", WorkerCount, usable_cpus() if workers is None else workers)
    return count


def _serial_pool() -> Pool:
    """Make what a pickled pool becomes: one that computes in the caller."""
    return Pool._from_runtime(ShippingRuntime.serial())
