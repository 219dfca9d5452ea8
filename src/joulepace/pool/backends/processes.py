"""Worker processes on this machine."""

import math
import os
import select
import sys
from collections.abc import Sequence

from joulepace.common.errors import WorkerError
from joulepace.pool.backends.base import (
    MOST_WITH_CALLER,
    TICK_S,
    Backend,
    Event,
    Lost,
    Received,
    Worker,
)
from joulepace.worker import clock
from joulepace.worker._packets import NO_PAYLOAD, Payload
from joulepace.worker.affinity import Affinity
from joulepace.worker.links._shared_memory import Inboxes
from joulepace.worker.links.channel import SPIN_S, Channel
from joulepace.worker.messages import FROM_WORKER, EndCall, LoopMessage, Ready
from joulepace.worker.process import WorkerProcess

# Importing NumPy from a cold SD card is slow.
START_S = 120.0
EXIT_S = 2.0
# A worker that has been stopped for this long, as by SIGSTOP, is replaced.
FROZEN_S = 2.0
CHECK_S = 0.25
# One that is killed while it starts gets this many more tries.
RESTARTS = 2


class _Slot:
    def __init__(
        self, index: int, process: WorkerProcess, channel: Channel, failed_starts: int
    ) -> None:
        self.index, self.process, self.channel = index, process, channel
        self.failed_starts = failed_starts
        # Until when it may stay unready, or stopped.
        self.start_by_s, self.thaw_by_s = clock.now_s() + START_S, math.inf
        # None until it is ready.
        self.worker: int | None = None


class ProcessBackend(Backend):
    """A fixed number of workers. One that dies is replaced."""

    def __init__(self, seats: int, isolate: bool, homes: Sequence[Affinity] = ()) -> None:
        """With `homes`, each worker is held to its own."""
        super().__init__(seats)
        self.is_local = True
        self._homes = homes
        self.has_seat_for_caller = not isolate and 1 < seats <= MOST_WITH_CALLER
        self._count = seats - self.has_seat_for_caller
        # A process that spins on a shared core holds up the one that it waits for.
        self._spins = self._count < len(os.sched_getaffinity(0))
        self._poll = select.poll()
        self._by_fd: dict[int, _Slot] = {}
        self._by_worker: dict[int, _Slot] = {}
        self._checked_s = 0.0
        self._relist()

    def hire_spare(self) -> None:
        assert self._seats
        if self._count < self._seats:
            self._count, self.is_changed = self._seats, True
            self._fill()

    def muster(self, patience_s: float) -> None:
        self._fill()
        self._sleep(0.0, [])
        while len(self.members) < self._count:
            self.events(TICK_S)

    def send(self, worker: int, message: LoopMessage, parcel: Payload = NO_PAYLOAD) -> None:
        slot = self._by_worker.get(worker)
        if slot is not None:
            slot.channel.send(message, parcel)
            if slot.channel.backlog:
                self._is_behind = True

    def events(self, timeout_s: float) -> list[Event]:
        events: list[Event] = []
        if self._is_behind:
            self._flush()
            timeout_s = min(timeout_s, SPIN_S)
        for at in self._inboxes.with_mail(SPIN_S if self._spins and timeout_s else 0.0):
            self._read(self._slots[at], events)
        if timeout_s and not events:
            self._sleep(timeout_s, events)
        if clock.now_s() - self._checked_s > CHECK_S:
            self._check_all(events)
        return events

    def dismiss(self, worker: int) -> None:
        if slot := self._by_worker.get(worker):
            self._end(slot)

    def reset(self) -> None:
        slots, self._by_fd, self._by_worker = self._by_fd, {}, {}
        self._poll = select.poll()
        self.members.clear()
        self._reseat()
        self._relist()
        for slot in slots.values():
            slot.process.kill()
            slot.channel.close()

    def close(self) -> None:
        for worker in self.members:
            self.send(worker, EndCall(final=True))
        deadline_s = clock.now_s() + EXIT_S
        for slot in self._by_worker.values():
            slot.process.exit_reason(max(0.0, deadline_s - clock.now_s()))
        self.reset()

    def _flush(self) -> None:
        for slot in self._slots:
            slot.channel.flush()
        self._is_behind = any(slot.channel.backlog for slot in self._slots)

    def _sleep(self, timeout_s: float, events: list[Event]) -> None:
        ready = self._poll.poll(timeout_s * 1000 if self._inboxes.doze(True) else 0)
        self._inboxes.doze(False)
        for at in self._inboxes.with_mail(0.0):
            self._read(self._slots[at], events)
        # Looked up first, since a replacement may get the descriptor of one that has just died.
        for slot in [self._by_fd[fd] for fd, _ in ready]:
            try:
                slot.channel.listen()
            except EOFError:
                how = slot.process.exit_reason(EXIT_S) or "by closing its link"
                events += self._replace(slot, how)

    def _read(self, slot: _Slot, events: list[Event]) -> None:
        while (mail := slot.channel.take()) is not None:
            if slot.worker is not None:
                events.append(Received(slot.worker, mail[0], mail[1]))
                continue
            assert isinstance(mail[0], Ready)
            joined = self._admit(Worker(slot.index))
            slot.worker, self._by_worker[joined.worker] = joined.worker, slot
            events.append(joined)

    def _fill(self) -> None:
        if len(self._slots) < self._count:
            for index in set(range(self._count)) - {slot.index for slot in self._slots}:
                self._start(index)

    def _relist(self) -> None:
        self._slots = list(self._by_fd.values())
        self._inboxes = Inboxes([slot.channel.rings for slot in self._slots])
        self._is_behind = any(slot.channel.backlog for slot in self._slots)

    def _check_all(self, events: list[Event]) -> None:
        self._checked_s = clock.now_s()
        for slot in self._slots:
            events += self._check(slot, self._checked_s)

    def _check(self, slot: _Slot, now_s: float) -> list[Event]:
        # A process that the body has forked keeps the link open, whatever becomes of the worker.
        if how := slot.process.exit_reason():
            return self._replace(slot, how)
        if slot.worker is None and now_s > slot.start_by_s:
            raise self._start_failure(slot, f"after {START_S:g} s")
        stopped = slot.process.is_stopped()
        slot.thaw_by_s = min(slot.thaw_by_s, now_s + FROZEN_S) if stopped else math.inf
        return self._replace(slot, "stopped by a signal") if now_s > slot.thaw_by_s else []

    def _replace(self, slot: _Slot, how: str) -> list[Event]:
        if slot.worker is None and slot.failed_starts >= RESTARTS:
            raise self._start_failure(slot, how)
        self._end(slot)
        self._start(slot.index, slot.failed_starts + 1 if slot.worker is None else 0)
        return [] if slot.worker is None else [Lost(slot.worker, how)]

    def _start_failure(self, slot: _Slot, how: str) -> WorkerError:
        self._end(slot)
        return WorkerError(
            f"a worker failed to start, {how}; check that {sys.executable} can import joulepace, "
            "and that there is memory for this many workers"
        )

    def _start(self, index: int, failed_starts: int = 0) -> None:
        try:
            channel, theirs = Channel.open(FROM_WORKER)
            with theirs:
                process = WorkerProcess(theirs.fileno(), self._spins)
        except OSError as error:
            raise WorkerError(f"cannot start a worker: {error}; try fewer workers") from None
        if self._homes:
            self._homes[index].apply(process.pid)
        slot = _Slot(index, process, channel, failed_starts)
        self._by_fd[channel.socket.fileno()] = slot
        self._poll.register(channel.socket, select.POLLIN)
        self._relist()

    def _end(self, slot: _Slot) -> None:
        del self._by_fd[slot.channel.socket.fileno()]
        self._poll.unregister(slot.channel.socket)
        self._relist()
        if slot.worker is not None:
            del self._by_worker[slot.worker]
        self._expel(slot.worker)
        slot.process.kill()
        slot.channel.close()
