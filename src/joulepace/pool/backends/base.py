"""What a call of a loop needs from a transport."""

import itertools
import time
from collections.abc import Collection, Hashable
from typing import Any, NamedTuple

from joulepace.common.errors import WorkerError
from joulepace.pool.scheduling._dispatcher import CALLER
from joulepace.worker._packets import NO_PAYLOAD, Payload
from joulepace.worker.messages import PYTHON, LoopMessage
from joulepace.worker.payloads.frames import Frames

# The longest wait for an event, which bounds how late a timeout or a straggler is noticed.
TICK_S = 0.05
# How long a pool that has no worker at all waits for one.
WORKER_WAIT_S = 60.0
# Among more processes than this, the caller does better to answer them than to compute.
MOST_WITH_CALLER = 16


class NoWorkersError(WorkerError):
    """A pool has no worker, and has waited for one."""


class Received:
    def __init__(self, worker: int, message: LoopMessage, payload: Frames) -> None:
        self.worker, self.message, self.payload = worker, message, payload


class Joined(NamedTuple):
    worker: int


class Lost(NamedTuple):
    worker: int
    # How its process died. None if that is not known, or not yet.
    how: str | None = None


Event = Received | Joined | Lost


class Worker:
    def __init__(self, label: Any, where: str = "a worker", python: str = PYTHON) -> None:
        # Its place, which its replacement takes over. Labels can be sorted.
        self.label = label
        # For messages, as in "a worker on xu4-1".
        self.where = where
        self.python = python
        # What it has been sent for good.
        self.constants: set[int] = set()
        self.sources: object = None
        self.settings = NO_PAYLOAD
        self.surroundings = b""
        # The last call whose arguments it has been sent.
        self.call = 0


# Who takes part in a call, in the order of their seats, and their places. The second list is the
# same object for as long as those stay the same.
Lineup = tuple[list[int], list[Hashable]]


class Backend:
    """The base of the transports. It is no `abc.ABC`, since that could not be compiled."""

    def __init__(self, seats: int | None = None) -> None:
        """With `seats`, no call has more than that many, and further members are spares."""
        # Whether the workers share the caller's machine and user. Their pickles are then trusted.
        self.is_local = False
        # Whether the caller may compute beside them. It takes the last seat.
        self.has_seat_for_caller = False
        self.members: dict[int, Worker] = {}
        # Set whenever a member comes or goes.
        self.is_changed = True
        # The longest that a chunk which was dismissed may need to end by itself.
        self.longest_s = 0.0
        self.calls = 0
        self._seats = seats
        self._resting: Collection[Hashable] = ()
        self._ids = itertools.count()
        self._lineups: dict[bool, Lineup] = {}
        self._teams: dict[bool, list[Hashable]] = {}

    def lineup(self, with_caller: bool) -> Lineup:
        if with_caller not in self._lineups:
            self._lineups[with_caller] = self._line_up(with_caller)
        return self._lineups[with_caller]

    def rest(self, labels: Collection[Hashable]) -> None:
        """From now on these places get no work, unless there are no others."""
        if labels != self._resting:
            self._resting = labels
            self._lineups.clear()

    def resting(self) -> list[int]:
        return [worker for worker, each in self.members.items() if each.label in self._resting]

    def hire_spare(self) -> None:
        """Have a worker for the caller's seat too, from now on, if that can be done."""

    def before_computing(self) -> None:
        """The caller is about to turn away."""

    def muster(self, patience_s: float) -> None:
        """Before a call: catch up with who has come and gone, and wait if there is nobody."""
        self.events(0.0)
        deadline_s = time.monotonic() + patience_s
        while not self.members:
            self.events(TICK_S)
            if time.monotonic() > deadline_s:
                raise self.deserted()

    def deserted(self) -> NoWorkersError:
        return NoWorkersError("the pool has no workers")

    def send(self, worker: int, message: LoopMessage, parcel: Payload = NO_PAYLOAD) -> None:
        """Never waits, and never fails: a worker that is gone shows up among the events."""
        raise NotImplementedError

    def events(self, timeout_s: float) -> list[Event]:
        raise NotImplementedError

    def dismiss(self, worker: int) -> None:
        """What it is doing is no longer wanted. A new member takes its place when it can."""
        raise NotImplementedError

    def reset(self) -> None:
        """A call was broken off at an unknown point, as by Ctrl-C."""
        for worker in list(self.members):
            self.dismiss(worker)

    def close(self) -> None:
        raise NotImplementedError

    def _line_up(self, with_caller: bool) -> Lineup:
        workers = sorted(self.members, key=lambda worker: self.members[worker].label)
        workers = workers[: self._seats and self._seats - with_caller]
        awake = [each for each in workers if self.members[each].label not in self._resting]
        workers = awake or workers
        team = [self.members[each].label for each in workers] + ["caller"] * with_caller
        if team != self._teams.get(with_caller):
            self._teams[with_caller] = team
        return workers + [CALLER] * with_caller, self._teams[with_caller]

    def _admit(self, member: Worker) -> Joined:
        worker = next(self._ids)
        self.members[worker] = member
        self._reseat()
        return Joined(worker)

    def _expel(self, worker: int | None) -> None:
        if worker in self.members:
            del self.members[worker]
            self._reseat()

    def _reseat(self) -> None:
        self.is_changed = True
        self._lineups.clear()
