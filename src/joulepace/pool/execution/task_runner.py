"""Runs a pool's tasks on its workers, from a thread that lives while there are any."""

import queue
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

from joulepace.common.errors import JoulepaceError, WorkerError
from joulepace.pool.backends.base import MAX_POLL_S, WORKER_WAIT_S, Backend, Event, Lost
from joulepace.pool.backends.forwarded import handle_forwarded
from joulepace.pool.backends.replies import unpack_result
from joulepace.pool.checks.writes import WriteChecker, warn_user
from joulepace.pool.execution._execution import Budget
from joulepace.pool.execution._runner import PoolState
from joulepace.pool.execution.task_queue import TaskQueue
from joulepace.pool.scheduling._chunker import Chunk
from joulepace.pool.shipping._sender import Shipment, TaskSender
from joulepace.worker.bodies.items import Task
from joulepace.worker.payloads import remote_errors
from joulepace.worker.protocol import messages
from joulepace.worker.protocol._packets import ChunkResult, Received

# While a worker is idle, new tasks are looked for at a hundredth of the wait so far, or this often.
MIN_POLL_S = 0.0005

_ONE_ITERATION = Chunk((0, 1))
# This is a task's future, its result, and its exception or None.
_Ended = tuple[Future[Any], Any, BaseException | None]


class TaskHost(Protocol):
    """The part of a pool's runtime that tasks need."""

    backend: Backend
    state: PoolState
    lock: threading.RLock

    def check_usable(self) -> None: ...
    def refresh_workers(self, timeout_s: float | None) -> None: ...
    def replace_outdated(self) -> bool: ...


@dataclass(eq=False)
class _Job:
    """A submitted task, with the state of the program as it was at that moment."""

    task: Task
    future: Future[Any]
    shipment: Shipment
    deaths_left: int
    # These are its result, or its exception, once it has ended.
    outcome: tuple[Any, BaseException | None] = (None, None)
    seconds: float = 0.0
    is_answered: bool = False
    shared_writes: Any = None


class TaskRunner:
    """Takes tasks from any thread, and completes their futures. No task gets a spare copy."""

    def __init__(
        self, sender: TaskSender, writes: WriteChecker, packing_lock: threading.RLock
    ) -> None:
        self._sender = sender
        # This says whether results and exceptions may come back as pickles.
        self.allows_pickle = sender.allows_pickle
        self._writes = writes
        self._packing_lock = packing_lock
        self._queue: TaskQueue[_Job] = TaskQueue()
        self._budget = Budget(first_calls=4, share=0.003, per_call_s=0, max_credit_s=0)
        self._audited_code: set[object] = set()
        # This guards the start and the end of the thread.
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._aborted: set[Future[Any]] = set()
        self._is_stopped = False
        self._local = threading.local()
        self._ended: queue.SimpleQueue[_Ended | None] = queue.SimpleQueue()

    @property
    def is_its_thread(self) -> bool:
        """Whether this thread completes the futures, as it does in a future's callback."""
        return getattr(self._local, "is_completing", False)

    def stop(self) -> None:
        """Let all unfinished tasks fail, since the pool is about to close."""
        self._is_stopped = True

    def submit(self, host: TaskHost, task: Task, max_deaths: int = 1) -> Future[Any]:
        """Queue a task, which fails once it has ended so many workers."""
        host.check_usable()
        with self._packing_lock:
            shipment = self._sender.prepare((task,))
            shipment.freeze()
            code = getattr(task.function, "__code__", type(task.function))
            is_allowed = self._budget.allows(self._budget.last_cost_s, time.monotonic())
            shipment.is_audited = is_allowed or code not in self._audited_code
            self._audited_code.add(code)
        job = _Job(task, Future(), shipment, max_deaths)
        with self._lock:
            self._queue.waiting.append(job)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, args=[host], name="joulepace")
                self._thread.start()
        return job.future

    def abort(self, futures: Iterable[Future[Any]]) -> None:
        """Cancel these tasks, and end the workers that are running any of them."""
        self._aborted |= {future for future in futures if not (future.cancel() or future.done())}

    def _run(self, host: TaskHost) -> None:
        # A callback may wait for a thread that waits for the pool, so this one must run none.
        ended = self._ended = queue.SimpleQueue()
        threading.Thread(target=self._complete, args=[ended], name="joulepace").start()
        while True:
            try:
                self._take_turn(host)
            except BaseException as error:
                self._fail_all(error)
            with self._lock:
                if self._queue.is_empty:
                    self._thread = None
                    ended.put(None)
                    return

    def _complete(self, ended: "queue.SimpleQueue[_Ended | None]") -> None:
        self._local.is_completing = True
        for future, result, error in iter(ended.get, None):
            if error is None:
                future.set_result(result)
            else:
                future.set_exception(error)

    def _take_turn(self, host: TaskHost) -> None:
        if not host.state.take_turn(host.lock):
            # A body in the caller is waiting for these, and the workers are busy with its loop.
            while self._queue.waiting:
                self._run_here(self._queue.waiting.popleft())
            return
        try:
            was_nested = host.state.begin_call()
            try:
                self._dispatch(host)
            except BaseException:
                host.backend.reset()
                raise
            finally:
                host.state.end_call(was_nested, succeeded=True)
        finally:
            host.lock.release()

    def _run_here(self, job: _Job) -> None:
        if _start(job.future):
            try:
                job.future.set_result(job.task.function(*job.task.args, **job.task.kwargs))
            except Exception as error:
                job.future.set_exception(error)

    def _dispatch(self, host: TaskHost) -> None:
        backend, tasks = host.backend, self._queue
        self._check_open()
        if not backend.workers:
            backend.start_spare()
        host.replace_outdated()
        host.refresh_workers(None)
        active_s = had_workers_s = time.monotonic()
        while not tasks.is_empty:
            self._check_open()
            worker_ids = backend.participants(with_caller=False).worker_ids
            for worker_id, job in tasks.assign(worker_ids):
                self._send(backend, worker_id, job)
            now_s, timeout_s = time.monotonic(), MAX_POLL_S
            if tasks.waiting:
                # The caller does not compute tasks, so its place goes to one more worker.
                backend.start_spare()
            else:
                timeout_s = min(max((now_s - active_s) / 100, MIN_POLL_S), MAX_POLL_S)
            for event in backend.sleep(timeout_s) if not tasks.is_empty else ():
                active_s = now_s
                self._on_event(backend, event)
            if self._aborted:
                self._end_aborted(backend)
            if backend.workers or backend.shares_machine or backend.workers_will_return:
                had_workers_s = now_s
            elif now_s - had_workers_s > WORKER_WAIT_S:
                raise backend.no_workers_error()

    def _check_open(self) -> None:
        if self._is_stopped:
            raise JoulepaceError("the pool was closed before this task had ended")

    def _send(self, backend: Backend, worker_id: int, job: _Job) -> None:
        if not _start(job.future):
            return
        try:
            self._sender.send_chunk(worker_id, _ONE_ITERATION, job.shipment)
        except JoulepaceError as error:
            self._ended.put((job.future, None, error))
            return
        self._queue.hold(worker_id, job)
        if job.shipment.is_audited:
            backend.send(worker_id, messages.EndAudit())

    def _on_event(self, backend: Backend, event: Event) -> None:
        if isinstance(event, Lost):
            self._on_lost(event)
        elif isinstance(event, Received):
            if isinstance(event.message, messages.Forwarded):
                handle_forwarded(event.frames)
            elif job := self._queue.running_on(event.worker):
                self._on_message(job, event)

    def _on_message(self, job: _Job, event: Received) -> None:
        message = event.message
        if isinstance(message, messages.SharedWrites):
            job.shared_writes = event.frames
            return
        if isinstance(message, ChunkResult | messages.Failure):
            job.outcome = self._outcome(job, message, event.frames)
            job.is_answered = True
            job.seconds = message.times_s[0] if isinstance(message, ChunkResult) else 0.0
            if job.shipment.is_audited:
                return
        elif isinstance(message, messages.AuditReport) and job.shipment.is_audited:
            self._budget.charge(self._writes.on_report(event, job.shipment.program.names))
            self._give_warnings(job)
        else:
            return
        self._queue.on_finished(event.worker, job.seconds)
        self._finish(job)

    def _outcome(self, job: _Job, message: object, frames: Any) -> tuple[Any, BaseException | None]:
        try:
            if job.shared_writes and job.shipment.shared_writes:
                job.shipment.shared_writes.apply(job.shared_writes)
            if isinstance(message, ChunkResult):
                return unpack_result(message, frames, self.allows_pickle)[0][0][0], None
            return None, remote_errors.unpack(frames, self.allows_pickle)
        except Exception as error:
            return None, error

    def _give_warnings(self, job: _Job) -> None:
        try:
            while self._writes.warnings:
                warn_user(self._writes.warnings.pop(0))
        except Warning as error:
            # The program has asked for warnings to be errors.
            job.outcome = None, error

    def _finish(self, job: _Job) -> None:
        self._sender.end_call(job.shipment)
        self._ended.put((job.future, *job.outcome))

    def _on_lost(self, event: Lost) -> None:
        job = self._queue.on_lost(event.worker_id)
        if job is None:
            return
        if event.is_clean:
            # Only its audit is missing if it has been answered.
            if job.is_answered:
                self._finish(job)
            else:
                self._queue.waiting.appendleft(job)
            return
        job.is_answered = False
        job.deaths_left -= 1
        job.shared_writes = None
        has_written = job.shipment.has_writable and job.shipment.shared_writes is None
        if job.deaths_left and not has_written:
            self._queue.waiting.appendleft(job)
            return
        how = f"died {event.exit_reason}" if event.exit_reason else "was lost"
        job.outcome = None, WorkerError(f"a worker {how} while it ran this task")
        self._finish(job)

    def _end_aborted(self, backend: Backend) -> None:
        aborted, self._aborted = self._aborted, set()
        jobs = {at: list(held) for at, held in self._queue.held.items()}
        for worker_id, held in jobs.items():
            if held and held[0].future in aborted:
                backend.cancel(worker_id)
                self._queue.on_lost(worker_id)
                self._ended.put((held[0].future, None, WorkerError("the task was aborted")))
            # Those that are queued behind another's task are ended when their turn has come.
            self._aborted |= {job.future for job in held[1:]} & aborted

    def _fail_all(self, error: BaseException) -> None:
        for worker_id in list(self._queue.held):
            if job := self._queue.on_lost(worker_id):
                self._queue.waiting.append(job)
        while self._queue.waiting:
            future = self._queue.waiting.popleft().future
            if _start(future):
                self._ended.put((future, None, error))


def _start(future: Future[Any]) -> bool:
    """Mark a future as running, and return False if it has been cancelled."""
    return future.running() or future.set_running_or_notify_cancel()
