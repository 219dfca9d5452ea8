"""Starts, replaces and ends the threads of a pool."""

import concurrent.futures
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future

from joulepace.agent.machine import NODE_NAME
from joulepace.common.cpu_quota import usable_cpus
from joulepace.common.errors import WorkerError
from joulepace.pool.backends.workers import Worker, WorkerSet
from joulepace.pool.threads._team import Team
from joulepace.wire.node_info import WorkerSlot
from joulepace.worker.affinity import Affinity
from joulepace.worker.links._shared_memory import SPIN_S

EXIT_TIMEOUT_S = 2.0


class ThreadWorkers(WorkerSet):
    """Keeps a team of threads. The id and the label of each are its index in the team."""

    def __init__(
        self,
        workers: int,
        affinities: Sequence[Affinity],
        initializer: Callable[[], object] | None,
    ) -> None:
        """Count the caller among `workers`, unless each is pinned: it is not ours to pin."""
        super().__init__(caller_may_compute=not affinities, is_serial=workers == 1)
        self._slot_count = workers
        self._affinities = affinities
        self._initializer = initializer
        self.has_initializer = initializer is not None
        self._threads: list[threading.Thread] = []
        # This has the ids of all threads that may be in a body, of earlier teams too.
        self.thread_ids: set[int] = set()
        self.team = Team(0, 0.0)
        for index in range(workers if affinities else workers - 1):
            self._add_worker(Worker(index))

    @property
    def size(self) -> int:
        return self._slot_count

    def worker_slots(self) -> Mapping[Hashable, WorkerSlot]:
        return {index: (NODE_NAME, index) for index in range(self._slot_count)}

    def start_team(self) -> Team:
        """Start new threads, and wait until each has run the initializer."""
        # A thread that spins on a shared core holds up the one that it waits for.
        team = self.team = Team(len(self.workers), SPIN_S if self.size <= usable_cpus() else 0.0)
        self._threads = []
        started = [Future[None]() for _ in self.workers]
        try:
            for index, future in enumerate(started):
                self._start_thread(index, future)
            for future in concurrent.futures.as_completed(started):
                future.result()
        except BaseException:
            team.close()
            raise
        return team

    def close(self) -> None:
        if self.team.is_closed:
            return
        self.team.close()
        for thread in self._threads:
            # The garbage collector may close a pool in any thread.
            if thread is not threading.current_thread():
                thread.join(EXIT_TIMEOUT_S)

    def _start_thread(self, index: int, started: Future[None]) -> None:
        thread = threading.Thread(
            target=self._serve, args=(self.team, index, started), name="joulepace", daemon=True
        )
        try:
            thread.start()
        except RuntimeError as error:
            raise WorkerError(f"cannot start a thread: {error}; try fewer workers") from None
        self._threads.append(thread)

    def _serve(self, team: Team, index: int, started: Future[None]) -> None:
        try:
            if self._affinities:
                self._affinities[index].apply(threading.get_native_id())
            if self._initializer:
                self._initializer()
        except BaseException as error:
            started.set_exception(error)
            return
        self.thread_ids.add(threading.get_ident())
        started.set_result(None)
        try:
            team.serve(index)
        finally:
            self.thread_ids.discard(threading.get_ident())
