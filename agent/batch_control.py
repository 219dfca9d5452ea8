"""Gives an agent's workers the priority and the share of the time that they may have."""

import contextlib
import logging
import math
import pwd
from collections.abc import Callable, Sequence

from joulepace.agent.batch_throttle import TURN_S, BatchThrottle
from joulepace.agent.idle_group import IdleGroup
from joulepace.agent.lent_process import LentProcess
from joulepace.agent.worker_supervisor import WorkerSupervisor
from joulepace.agent.worker_tasks import (
    WorkerTasks,
    as_owner,
    find_processes,
    is_network_thread,
    threads_of,
)
from joulepace.wire.agent_messages import BatchMode
from joulepace.worker import priority

log = logging.getLogger(__name__)

# New threads and children of the workers are searched for this often.
SEARCH_EVERY_S = 0.5
# The cgroups are looked at again this often, since a new unit can change how they share the CPUs.
PREPARE_EVERY_S = 30.0
# A program replaces a worker that holds up its call. Starting one costs CPU time at normal
# priority, so that waits this long where it would only be held up again.
IDLE_REPLACEMENT_S = 5.0
PAUSED_REPLACEMENT_S = 30.0
# A worker that holds its own link must run once in this time, to answer its program's heartbeats.
MAX_LINK_PAUSE_S = 0.5


class BatchControl:
    """Carries out `Orders.batch` and a limiter's `batch_share`, on a supervisor's processes.

    A process is left alone until it has started, so that its program sees it arrive. The threads
    that answer the program's heartbeats keep their priority, and a relay is never stopped. Starved
    of the CPU, they would have the program take the whole node for dead.
    """

    def __init__(
        self,
        supervisor: WorkerSupervisor,
        group: IdleGroup,
        user: pwd.struct_passwd | None = None,
        on_threads: Callable[[Sequence[int]], None] | None = None,
    ) -> None:
        """`on_threads` is kept told of the workers' threads, as `WorkerTasks` says."""
        self.mode: BatchMode = "normal"
        self._supervisor = supervisor
        self._group = group
        self._user = user
        self._tasks = WorkerTasks(user, on_threads)
        self._throttle = BatchThrottle()
        self._services: Sequence[str] = ()
        self._leaders: list[int] = []
        # Whether each process is idle. It is None while that is only partly so.
        self._is_idle: dict[LentProcess, bool | None] = {}
        self._ran_s: dict[LentProcess, float] = {}
        self._search_due_s = self._prepare_due_s = self._taken_s = -math.inf
        self._refusal: str | None = None
        self._problems: list[str] = []

    @property
    def workers_alive(self) -> int:
        return sum(process.is_worker for process in self._supervisor.processes())

    @property
    def problems(self) -> list[str]:
        return self._problems

    def set_mode(self, mode: BatchMode, services: Sequence[str]) -> None:
        """Take the ordered mode, and the cgroups that idle workers must yield to."""
        if services != self._services:
            self._prepare_due_s = -math.inf
        self.mode, self._services = mode, services

    def on_time(self, now_s: float, share: float | None) -> tuple[bool, float]:
        """Poll the supervisor, and return whether it has news, and when to call again.

        `share` is the limiter's, or None without a limit.
        """
        is_idle = self.mode != "normal"
        delay_s = IDLE_REPLACEMENT_S if is_idle else 0.0
        if self.mode == "paused" or share == 0:
            delay_s = PAUSED_REPLACEMENT_S
        self._supervisor.set_manner(is_idle, is_idle or share is not None, delay_s)
        has_news = self._supervisor.poll(now_s)
        processes = self._supervisor.processes()
        leaders = [process.pid for process in processes]
        if leaders != self._leaders or (leaders and now_s >= self._search_due_s):
            self._leaders, self._search_due_s = leaders, now_s + SEARCH_EVERY_S
            self._tasks.refresh(leaders)
        started = [process for process in processes if process.has_started()]
        is_settled = self._set_priorities(started, is_idle, now_s) and started == processes
        self._pause(started, 1.0 if share is None else share, now_s)
        self._update_problems(is_idle and bool(processes))
        if not processes:
            return has_news, math.inf
        # A worker with a link of its own is on its way out once it may be stopped.
        is_hurried = not is_settled or any(p.is_leaving and p.is_worker for p in processes)
        due_s = now_s + TURN_S if is_hurried else self._search_due_s
        return has_news, min(due_s, self._throttle.due_s)

    def take_cores(self, now_s: float) -> float:
        """Return the mean number of cores that the workers have kept busy since the last call."""
        if now_s <= self._taken_s:
            return 0.0
        span_s, self._taken_s = now_s - self._taken_s, now_s
        return self._tasks.take_cpu_s() / span_s

    def close(self) -> None:
        """Kill all workers at once. The supervisor can be given new loans afterwards."""
        self._supervisor.close()
        self._tasks.refresh(())
        self._group.close()
        self._prepare_due_s = -math.inf

    def _set_priorities(self, processes: list[LentProcess], is_idle: bool, now_s: float) -> bool:
        """Bring each process to the priority, and return whether that is done."""
        known = self._is_idle
        self._is_idle = {p: known.get(p, None if p.started_idle else False) for p in processes}
        if is_idle and processes and now_s >= self._prepare_due_s:
            self._prepare_due_s = now_s + PREPARE_EVERY_S
            self._group.prepare(self._services)
            self._is_idle = dict.fromkeys(processes)
            self._refusal = None
        changing = [process for process in processes if self._is_idle[process] is not is_idle]
        if not changing:
            return True
        with as_owner(self._user):
            members = find_processes([process.pid for process in changing])
        move = self._group.add if is_idle else self._group.remove
        for process in changing:
            self._set_threads(process, members[process.pid], is_idle, now_s)
            is_done = process.has_link or move(process.pid, members[process.pid])
            self._is_idle[process] = is_idle if is_done else None
        return None not in self._is_idle.values()

    def _set_threads(
        self, process: LentProcess, pids: list[int], is_idle: bool, now_s: float
    ) -> None:
        with as_owner(self._user):
            threads = [
                thread
                for pid in pids or [process.pid]
                for thread in threads_of(pid) or [pid]
                if not (process.has_link and pid == process.pid and is_network_thread(thread))
            ]
        try:
            for thread in threads:
                with contextlib.suppress(ProcessLookupError):
                    (priority.make_idle if is_idle else priority.make_normal)(thread)
        except OSError as error:
            if is_idle:
                self._refusal = f"it cannot give its workers idle priority: {error.strerror}"
            elif not process.is_leaving:
                log.info("it may not raise the priority of its workers, so it replaces them")
                self._supervisor.replace(process, now_s)

    def _pause(self, processes: list[LentProcess], share: float, now_s: float) -> None:
        workers = [process for process in processes if process.is_worker]
        wanted = [p.pid for p in workers if self.mode != "paused" or p.is_leaving]
        running = self._throttle.choose(wanted, share, now_s)
        self._ran_s = {worker: self._ran_s.get(worker, now_s) for worker in workers}
        for worker in workers:
            must_answer = worker.has_link and now_s - self._ran_s[worker] >= MAX_LINK_PAUSE_S
            if worker.pid in running or now_s - self._ran_s[worker] >= MAX_LINK_PAUSE_S + TURN_S:
                self._ran_s[worker] = now_s
            worker.set_paused(not (worker.pid in running or must_answer))

    def _update_problems(self, has_idle_workers: bool) -> None:
        problems = [problem for problem in (self._refusal, self._group.problem) if problem]
        problems = problems if has_idle_workers else []
        for problem in problems:
            if problem not in self._problems:
                log.warning("%s", problem)
        self._problems = problems
