"""`Pool`: the public face of job 2."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, Literal, Self, TypeVar

from joulepace.common.errors import InputError
from joulepace.common.files import replace_file
from joulepace.common.schema import Positive, check
from joulepace.pool.backends.base import Backend
from joulepace.pool.backends.processes import ProcessBackend
from joulepace.pool.energy.local_agent import LocalAgent
from joulepace.pool.energy.manager import EnergyManager
from joulepace.pool.energy.objective import Objective
from joulepace.pool.energy.teams import LentTeam, LocalTeam
from joulepace.pool.energy.usage import EnergyUsage
from joulepace.pool.history import FORMAT
from joulepace.pool.loop import Body, Loop, Progress
from joulepace.pool.profile_store import FileProfileStore, ProfileStore
from joulepace.pool.runtime import PoolRuntime
from joulepace.pool.scheduling.autotuner import Autotuner
from joulepace.pool.scheduling.chunk_limits import ChunkLimits
from joulepace.pool.scheduling.selectors.base import Selector
from joulepace.pool.scheduling.techniques.base import Technique
from joulepace.pool.scheduling.techniques.feedback_guided import Survey
from joulepace.pool.stats import Journal
from joulepace.wire.pool_messages import LoopName, WorkerCount

T = TypeVar("T")
R = TypeVar("R")

_Path = str | os.PathLike[str]


@dataclass(frozen=True)
class PoolStats(EnergyUsage):
    """Its energy is for all the time that the pool has had its nodes, between steps too."""

    objective: str
    steps: int
    # Those that took longer than the deadline.
    late_steps: int


class Pool:
    """Processes that run the iterations of loops.

    `workers` counts every process that computes, and defaults to the CPUs that this process may
    use. With `isolate` the caller never computes, so a body that crashes cannot take it along.
    Named loops keep what they learn in the file `state`.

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
    ) -> None:
        goal = Objective.checked(objective, deadline_s)
        count = check(
            "workers", WorkerCount, len(os.sched_getaffinity(0)) if workers is None else workers
        )
        notebook = None if state is None else FileProfileStore(state)
        board = LocalAgent(count, goal.steers)
        # The caller is not ours to hold to one kind of core.
        isolate = isolate or bool(board.homes)
        crew = ProcessBackend(count, isolate, board.homes) if isolate or count > 1 else None
        steward = EnergyManager(goal, LocalTeam(crew, count), time.perf_counter)
        self._open(crew, notebook, isolate, steward, partial(board.attend, steward), state)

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
    ) -> Self:
        """Borrow up to `workers` from a controller's agents. It keeps what named loops learn.

        The workers connect to this program, on any free port unless `listen` is "HOST:PORT".
        """
        from joulepace.pool.backends.cluster import open_cluster

        goal = Objective.checked(objective, deadline_s)
        most = None if workers is None else check("workers", WorkerCount, workers)
        crew, notebook = open_cluster(
            controller, None if keys is None else Path(keys), insecure, most, listen
        )
        steward = EnergyManager(goal, LentTeam(crew), time.perf_counter)
        crew.borrower.attend(steward)
        # What the caller's machine uses is not known, so under an objective it does not compute.
        return cls.__new__(cls)._open(crew, notebook, isolate or goal.steers, steward)

    @classmethod
    def mpi(cls, *, isolate: bool = False, state: _Path | None = None) -> Self:
        """Every rank calls this, and it returns on rank 0. The others compute, and then exit."""
        from joulepace.pool.backends.mpi import join_job

        crew = join_job() or (ProcessBackend(1, isolate) if isolate else None)
        notebook = None if state is None else FileProfileStore(state)
        steward = _unmetered("energy is unknown under MPI; agents and Pool.connect can tell it")
        return cls.__new__(cls)._open(crew, notebook, isolate, steward, state=state)

    @property
    def stats(self) -> PoolStats:
        steward = self._steward
        late_steps = steward.pilot.late_steps if steward.pilot else 0
        return PoolStats(
            steward.goal.objective, self._workshop.steps, late_steps, **vars(steward.bill())
        )

    def save_stats(self, path: _Path) -> None:
        """Write the `stats` of the pool and its loops, with their history, for `joulepace report`.

        The pool may be open or closed.
        """
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"path: {path!r} is not valid; it must be a path")
        real = Path(os.path.realpath(path))
        if not (real.parent.is_dir() and os.access(real.parent, os.W_OK)):
            raise InputError(f"path: {real.parent} is not a folder that you can write to")
        if real == self._state or (real.exists() and not real.is_file()):
            what = "the pool's state file" if real == self._state else "no ordinary file"
            raise InputError(f"path: {path} is {what}; choose another name")
        told = {"format": FORMAT, "kind": "loops", **asdict(self.stats), **recorded_loops(self)}
        replace_file(real, lambda file: file.write(json.dumps(told).encode() + b"\n"))

    def step(self) -> contextlib.AbstractContextManager[None]:
        """A `with` block that is one time step. Outside of any, each call of a loop is one."""
        return self._step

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
    ) -> Loop:
        """Make a loop with a learner of its own. Call it as `loop(n, *args)`.

        `body(start, stop, *args)` returns one row for each index in [start, stop). It must be safe
        to repeat, since the chunk of a worker that dies or lags is run again. `timeout_s` bounds
        each call. `progress` is True for a bar, or else is called as `progress(done, n)`.
        """
        if not callable(body):
            raise InputError("the body must be a function: body(start, stop, *args)")
        if not (callable(progress) or isinstance(progress, bool | None)):
            raise InputError("progress must be True, or a function: progress(done, n)")
        timeout_s = check("timeout_s", Positive | None, timeout_s)
        may_use_caller = not self._isolate and timeout_s is None
        scheduler = Autotuner(
            schedule, ChunkLimits.checked(min_chunk, max_chunk), may_use_caller, Random()
        )
        if name is not None:
            with self._workshop.lock:
                self._workshop.keeper.enrol(check("name", LoopName, name), scheduler)
                if self._steward.pilot:
                    self._workshop.keeper.enrol_pilot(name, self._steward.pilot)
        self._steward.enrol(scheduler)
        name = name or str(getattr(body, "__name__", "loop"))
        loop = Loop(self._workshop, body, name, scheduler, timeout_s, progress)
        self._journal.enrol(name, scheduler, loop)
        return loop

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """`[function(item) for item in items]`, in parallel."""
        listed = list(items)
        # Such functions often write files, so none runs twice unless its worker is lost.
        scheduler = Autotuner(Survey(), ChunkLimits(), not self._isolate, Random(), copies=False)
        self._steward.enrol(scheduler)
        loop = Loop(self._workshop, partial(_apply, function), "map", scheduler, items=listed)
        self._journal.enrol("map", scheduler, loop)
        return list(loop(len(listed)))

    def constant(self, value: T) -> T:
        """A read-only copy of `value`, which goes to each worker only once, wherever it is used."""
        with self._workshop.lock:
            copy: T = self._workshop.constants.add(value)
        return copy

    def close(self) -> None:
        """End the workers, and save what was learned. Closing twice is harmless."""
        with self._workshop.lock:
            self._workshop.close()

    def __reduce__(self) -> tuple[Callable[[], "Pool"], tuple[()]]:
        """A body that is a method takes along an object, which may well hold the pool."""
        return _serial_pool, ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open(
        self,
        crew: Backend | None,
        notebook: ProfileStore | None,
        isolate: bool,
        steward: EnergyManager,
        attend: Callable[[contextlib.ExitStack], None] | None = None,
        state: _Path | None = None,
    ) -> Self:
        self._journal = Journal()
        self._state = None if state is None else Path(os.path.realpath(state))
        self._isolate, self._steward = isolate, steward
        self._workshop = PoolRuntime(crew, notebook)
        self._workshop.pilot = steward.pilot
        self._step = _Step(self._workshop)
        try:
            if attend:
                attend(self._workshop.cleanup)
            self._workshop.cleanup.callback(steward.close)
            self._workshop.crew_for()
        except BaseException:
            self._workshop.close()
            raise
        return self


def recorded_loops(pool: Pool) -> dict[str, Any]:
    """For our own commands, which print it. Programs have `Pool.save_stats`."""
    with pool._workshop.lock:
        return pool._journal.told()


class _Step:
    def __init__(self, workshop: PoolRuntime) -> None:
        self._workshop = workshop

    def __enter__(self) -> None:
        # Not held throughout, since other threads may call loops within the step.
        with self._workshop.lock:
            self._workshop.begin_step()

    def __exit__(self, error_type: object, *details: object) -> None:
        with self._workshop.lock:
            self._workshop.end_step(error_type is None)


def _unmetered(why: str) -> EnergyManager:
    steward = EnergyManager(Objective(), LocalTeam(None, 1), time.perf_counter)
    steward.do_without(why)
    return steward


def _serial_pool() -> Pool:
    steward = _unmetered("energy is unknown in a copy of a pool; ask the original")
    return Pool.__new__(Pool)._open(None, None, False, steward)


def _apply(
    function: Callable[[Any], object], start: int, stop: int, first: int, items: Sequence[Any]
) -> list[object]:
    return [function(item) for item in items[start - first : stop - first]]
