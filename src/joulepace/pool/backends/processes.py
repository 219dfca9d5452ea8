"""The back end of `Pool()`: worker processes on this machine, reached through shared memory."""

import math
import select
import sys
import time
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from joulepace.agent.machine import NODE_NAME
from joulepace.common.cpu_quota import usable_cpus
from joulepace.common.errors import WorkerError
from joulepace.common.interrupts import uninterrupted
from joulepace.pool.backends.base import (
    MAX_POLL_S,
    MAX_WORKERS_WITH_CALLER,
    Backend,
    BackendOptions,
    Event,
    Lost,
)
from joulepace.pool.backends.workers import Joined, Worker
from joulepace.wire.node_info import WorkerSlot
from joulepace.worker.affinity import Affinity
from joulepace.worker.links._shared_memory import SPIN_S, Channel, ChannelPoller
from joulepace.worker.process import WorkerProcess
from joulepace.worker.protocol._packets import NO_PAYLOAD, LoopMessage, Payload, Received
from joulepace.worker.protocol.messages import FROM_WORKER, EndCall

# A worker has this long to start, since importing NumPy from a cold SD card is slow.
START_TIMEOUT_S = 120.0
EXIT_TIMEOUT_S = 2.0
# A worker that has been suspended for this long, as by SIGSTOP, is replaced.
MAX_STOPPED_S = 2.0
HEALTH_CHECK_S = 0.25
# A worker that is killed while it starts gets this many more tries.
MAX_RESTARTS = 2


@dataclass(slots=True)
class _Slot:
    """The back end's record of one process, from its start on."""

    index: int
    process: WorkerProcess
    channel: Channel
    failed_starts: int
    start_deadline_s: float
    # This is finite while the process is suspended.
    resume_deadline_s: float = math.inf
    # This is None until the worker is ready.
    worker_id: int | None = None


class ProcessBackend(Backend):
    """Keeps a fixed number of worker processes, and replaces any that dies or freezes."""

    def __init__(self, workers: int, isolate: bool, affinities: Sequence[Affinity] = ()) -> None:
        """Count the caller among `workers` unless `isolate`. Each slot may have an affinity."""
        is_serial = workers == 1 and not isolate
        caller_may_compute = not isolate and 1 < workers <= MAX_WORKERS_WITH_CALLER
        super().__init__(
            shares_machine=True,
            caller_may_compute=caller_may_compute,
            is_serial=is_serial,
            max_participants=workers,
        )
        self._slot_count = workers
        self._process_count = workers - 1 if caller_may_compute or is_serial else workers
        self._affinities = affinities
        # A process that spins on a shared core holds up the one that it waits for.
        self._spins = max(self._process_count, 1) < usable_cpus()
        self._spin_s = SPIN_S if self._spins else 0.0
        self._socket_poll = select.poll()
        self._slots_by_fd: dict[int, _Slot] = {}
        self._slots_by_worker: dict[int, _Slot] = {}
        self._slots: list[_Slot] = []
        # A process stays in here until it has ended, even if an error has left it without a slot.
        self._processes: set[WorkerProcess] = set()
        # Until a process is ready and has an id, the poller knows it by a negative number.
        self._starting: dict[int, _Slot] = {}
        self._poller = ChannelPoller([], [])
        self._has_backlog = False
        self._health_check_due_s = 0.0

    @classmethod
    def open(cls, options: BackendOptions) -> Backend:
        return cls(options.workers or 1, options.isolate, options.affinities)

    def send(self, worker_id: int, message: LoopMessage, payload: Payload = NO_PAYLOAD) -> None:
        slot = self._slots_by_worker.get(worker_id)
        if slot is not None and not slot.channel.send(message, payload):
            self._has_backlog = True

    def poll(self, timeout_s: float) -> list[Event]:
        if self._has_backlog:
            self._flush_backlogs()
            timeout_s = min(timeout_s, SPIN_S)
        received = self._poller.receive(self._spin_s if timeout_s else 0.0)
        # A list of messages is a list of events, and copying it would only take time.
        events: list[Event] = received  # type: ignore[assignment]
        if self._starting:
            events = self._accept_new_workers(received)
        if events or not timeout_s:
            return events
        return self._sleep(timeout_s) + self._check_health_if_due()

    def sleep(self, timeout_s: float) -> list[Event]:
        if events := self.poll(0.0):
            return events
        timeout_s = min(timeout_s, SPIN_S) if self._has_backlog else timeout_s
        return self._sleep(timeout_s) + self._check_health_if_due()

    def cancel(self, worker_id: int, expected_s: float = 0.0) -> None:
        if worker_id in self._slots_by_worker:
            self._kill(self._slots_by_worker[worker_id])

    @uninterrupted
    def reset(self) -> None:
        slots = list(self._slots_by_fd.values())
        self._slots_by_fd = {}
        self._slots_by_worker = {}
        self._socket_poll = select.poll()
        self._remove_all_workers()
        self._on_slots_changed()
        for process in list(self._processes):
            self._end(process)
        for slot in slots:
            slot.channel.close()

    def close(self) -> None:
        try:
            for worker_id in self.workers:
                self.send(worker_id, EndCall(final=True))
            deadline_s = time.monotonic() + EXIT_TIMEOUT_S
            for slot in self._slots_by_worker.values():
                slot.process.exit_reason(max(0.0, deadline_s - time.monotonic()))
        finally:
            self.reset()

    def start_spare(self) -> None:
        if self._process_count < self._slot_count:
            self._process_count = self._slot_count
            self.needs_refresh = True
        self._start_missing()

    def worker_slots(self) -> Mapping[Hashable, WorkerSlot]:
        return {index: (NODE_NAME, index) for index in range(self._slot_count)}

    def _wait_for_workers(self, timeout_s: float) -> None:
        # Every process is awaited, since each either starts or raises an error.
        self._start_missing()
        self._sleep(0.0)
        while len(self.workers) < self._process_count:
            self.poll(MAX_POLL_S)

    def _accept_new_workers(self, messages: Sequence[Received]) -> list[Event]:
        """Replace the greeting of each process that was starting by a `Joined`."""
        events: list[Event] = []
        for received in messages:
            slot = self._starting.get(received.worker)
            events.append(self._accept(slot) if slot else received)
        return events

    def _accept(self, slot: _Slot) -> Joined:
        joined = self._add_worker(Worker(slot.index))
        slot.worker_id = joined.worker_id
        self._slots_by_worker[joined.worker_id] = slot
        self._on_slots_changed()
        return joined

    def _sleep(self, timeout_s: float) -> list[Event]:
        """Sleep on the sockets, which also show the workers that have gone."""
        may_sleep = self._poller.set_sleeping(True)
        readable = self._socket_poll.poll(timeout_s * 1000 if may_sleep else 0)
        self._poller.set_sleeping(False)
        events = self._accept_new_workers(self._poller.receive(0.0))
        # All are looked up first, since a replacement may get the descriptor of one that has died.
        for slot in [self._slots_by_fd[fd] for fd, _ in readable]:
            try:
                slot.channel.read_socket()
            except EOFError:
                reason = slot.process.exit_reason(EXIT_TIMEOUT_S) or "by closing its link"
                events += self._replace(slot, reason)
        return events

    def _flush_backlogs(self) -> None:
        for slot in self._slots:
            slot.channel.flush()
        self._has_backlog = any(slot.channel.has_backlog for slot in self._slots)

    def _check_health_if_due(self) -> list[Event]:
        if time.monotonic() < self._health_check_due_s:
            return []
        self._health_check_due_s = time.monotonic() + HEALTH_CHECK_S
        return [event for slot in self._slots for event in self._check_health(slot)]

    def _check_health(self, slot: _Slot) -> list[Event]:
        # A process that the body has forked keeps the socket open, whatever becomes of the worker.
        if reason := slot.process.exit_reason():
            return self._replace(slot, reason)
        now_s = time.monotonic()
        if slot.worker_id is None and now_s > slot.start_deadline_s:
            raise self._start_failure(slot, f"after {START_TIMEOUT_S:g} s")
        if not slot.process.is_stopped():
            slot.resume_deadline_s = math.inf
            return []
        slot.resume_deadline_s = min(slot.resume_deadline_s, now_s + MAX_STOPPED_S)
        return self._replace(slot, "stopped by a signal") if now_s > slot.resume_deadline_s else []

    def _replace(self, slot: _Slot, reason: str) -> list[Event]:
        if slot.worker_id is None and slot.failed_starts >= MAX_RESTARTS:
            raise self._start_failure(slot, reason)
        self._kill(slot)
        if slot.worker_id is None:
            self._start(slot.index, slot.failed_starts + 1)
            return []
        self._start(slot.index)
        return [Lost(slot.worker_id, reason)]

    def _start_failure(self, slot: _Slot, reason: str) -> WorkerError:
        self._kill(slot)
        return WorkerError(
            f"a worker failed to start, {reason}; check that {sys.executable} can import "
            "joulepace, and that there is memory for this many workers"
        )

    def _start_missing(self) -> None:
        if len(self._slots) < self._process_count:
            for index in set(range(self._process_count)) - {slot.index for slot in self._slots}:
                self._start(index)

    @uninterrupted
    def _start(self, index: int, failed_starts: int = 0) -> None:
        try:
            channel, workers_socket = Channel.create(FROM_WORKER)
            with workers_socket:
                self._processes.add(process := WorkerProcess(workers_socket.fileno(), self._spins))
        except OSError as error:
            raise WorkerError(f"cannot start a worker: {error}; try fewer workers") from None
        if self._affinities:
            self._affinities[index].apply(process.pid)
        deadline_s = time.monotonic() + START_TIMEOUT_S
        slot = _Slot(index, process, channel, failed_starts, deadline_s)
        self._slots_by_fd[channel.socket.fileno()] = slot
        self._socket_poll.register(channel.socket, select.POLLIN)
        self._on_slots_changed()

    @uninterrupted
    def _kill(self, slot: _Slot) -> None:
        del self._slots_by_fd[slot.channel.socket.fileno()]
        self._socket_poll.unregister(slot.channel.socket)
        if slot.worker_id is not None:
            del self._slots_by_worker[slot.worker_id]
            self._remove_worker(slot.worker_id)
        self._on_slots_changed()
        self._end(slot.process)
        slot.channel.close()

    def _end(self, process: WorkerProcess) -> None:
        process.kill()
        self._processes.discard(process)

    def _on_slots_changed(self) -> None:
        self._slots = list(self._slots_by_fd.values())
        self._starting = {-1 - slot.index: slot for slot in self._slots if slot.worker_id is None}
        senders = {**self._starting, **self._slots_by_worker}
        self._poller = ChannelPoller([slot.channel for slot in senders.values()], senders)
        self._has_backlog = any(slot.channel.has_backlog for slot in self._slots)
