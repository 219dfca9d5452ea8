"""The runtime of `Pool.mpi(comm=...)`, of which every rank has one."""

from collections.abc import Callable, Sequence
from typing import Any

from joulepace.common.errors import InputError
from joulepace.pool.energy.mpi_sensors import JobSensors, SensorLink
from joulepace.pool.energy.objective import Objective
from joulepace.pool.execution._runner import CallRunner
from joulepace.pool.execution.executor import AbortableExecutor
from joulepace.pool.profile_store import FileProfileStore
from joulepace.pool.runtime import PoolRuntime
from joulepace.pool.scheduling._autotuner import Autotuner
from joulepace.pool.scheduling._observer import LoopObserver
from joulepace.pool.spmd.ranks import Ranks
from joulepace.pool.spmd.runner import SpmdRunner
from joulepace.pool.spmd.shared_arrays import SharedArrays
from joulepace.worker.links.mpi import allgather_data, load_mpi


class SpmdRuntime(PoolRuntime):
    """Owns one rank's part of a pool. No code and no argument is sent, since each rank has them."""

    def __init__(
        self,
        comm: Any,
        isolate: bool,
        state: Any,
        initializer: Callable[[], object] | None,
        allow_pickle: bool,
    ) -> None:
        if not isinstance(comm, load_mpi().Intracomm) or not comm:
            raise InputError(
                f"comm: {comm!r:.80} is not valid; it must be an intracommunicator of mpi4py "
                "that has this rank, such as MPI.COMM_WORLD"
            )
        self.allows_pickle = allow_pickle
        self._initializer = initializer
        self._shared = SharedArrays()
        self._ranks = Ranks(comm, isolate)
        store = self._open_store(state)
        link = SensorLink(JobSensors(self._ranks.comm), owns_sensors=True)
        super().__init__(self._ranks, link, store, Objective(), isolate and comm.size > 1)

    def _open_store(self, state: Any) -> FileProfileStore | None:
        """Open the state file on rank 0, which alone learns. All ranks raise if it cannot."""
        store = problem = None
        if state is not None and self._ranks.rank == 0:
            try:
                store = FileProfileStore(state)
            except InputError as error:
                problem = str(error)
        if problem := allgather_data(self._ranks.comm, problem)[0]:
            raise InputError(problem)
        return store

    def _start_workers(self) -> None:
        if self._initializer:
            self._initializer()

    def create_runner(
        self,
        name: str,
        body: Callable[..., Any],
        autotuner: Autotuner,
        observers: Sequence[LoopObserver],
        timeout_s: float | None,
    ) -> CallRunner:
        if timeout_s is not None:
            raise InputError("timeout_s: a rank cannot be ended; give the job a time limit instead")
        return SpmdRunner(
            self.state,
            self._ranks,
            self._shared,
            name,
            body,
            autotuner,
            observers,
            self.allows_pickle,
        )

    def open_executor(self) -> AbortableExecutor:
        raise InputError(
            "with `comm`, all ranks must take part in each call, so there is no executor; "
            "use pool.map, or Pool.mpi() without `comm`"
        )

    def share(self, array: object) -> Any:
        return self._shared.add(array)
