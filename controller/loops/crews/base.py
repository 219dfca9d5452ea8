"""What a call of a loop needs from a transport."""

import abc
import itertools
import time
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from joulepace.controller.loops.dispatcher import CALLER
from joulepace.wire.codec import Message
from joulepace.wire.errors import WorkerError
from joulepace.wire.frames import Frames
from joulepace.wire.loop_messages import PYTHON
from joulepace.wire.packets import NOTHING, Parcel

# The longest wait for an event, which bounds how late a timeout or a straggler is noticed.
TICK_S = 0.05
# How long a pool that has no worker at all waits for one.
DESERTED_S = 60.0
# Among more processes than this, the caller does better to answer them than to compute.
MOST_WITH_CALLER = 16


class DesertedError(WorkerError):
    """A pool has no worker, and has waited for one."""


@dataclass(slots=True)
class Heard:
    worker: int
    message: Message
    payload: Frames


class Joined(NamedTuple):
    worker: int


class Lost(NamedTuple):
    worker: int
    # How its process died. None if that is not known, or not yet.
    how: str | None = None


Event = Heard | Joined | Lost


@dataclass
class Member:
    # Its place, which its replacement takes over. Labels can be sorted.
    label: Any
    # For messages, as in "a worker on xu4-1".
    where: str = "a worker"
    python: str = PYTHON
    # What it has been sent for good.
    constants: set[int] = field(default_factory=set)
    sources: object = None
    settings: Parcel = NOTHING
    surroundings: bytes = b""


class Lineup(NamedTuple):
    """Who takes part in a call, in the order of their seats."""

    workers: list[int]
    # Their places. It is the same object for as long as those stay the same.
    team: list[Hashable]


class Crew(abc.ABC):
    # Whether the workers share the caller's machine and user, so that their pickles are trusted.
    is_local = False
    # Whether the caller may compute beside them. It takes the last seat.
    has_seat_for_caller = False

    def __init__(self, seats: int | None = None) -> None:
        """With `seats`, no call has more than that many, and further members are spares."""
        self.members: dict[int, Member] = {}
        # Set whenever a member comes or goes.
        self.is_changed = True
        # The longest that a chunk which was dismissed may need to end by itself.
        self.longest_s = 0.0
        self._seats = seats
        self._resting: Collection[Hashable] = ()
        self._ids = itertools.count()
        self._lineups: dict[bool, Lineup] = {}
        self._teams: dict[bool, list[Hashable]] = {}

    def lineup(self, with_caller: bool) -> Lineup:
        if with_caller not in self._lineups:
            workers = sorted(self.members, key=lambda worker: self.members[worker].label)
            workers = workers[: self._seats and self._seats - with_caller]
            awake = [each for each in workers if self.members[each].label not in self._resting]
            workers = awake or workers
            team = [self.members[each].label for each in workers] + ["caller"] * with_caller
            if team != self._teams.get(with_caller):
                self._teams[with_caller] = team
            workers += [CALLER] * with_caller
            self._lineups[with_caller] = Lineup(workers, self._teams[with_caller])
        return self._lineups[with_caller]

    def rest(self, labels: Collection[Hashable]) -> None:
        """From now on these places get no work, unless there are no others."""
        if labels != self._resting:
            self._resting = labels
            self._lineups.clear()

    def resting(self) -> list[int]:
        return [worker for worker, each in self.members.items() if each.label in self._resting]

    def hire_spare(self) -> None:  # noqa: B027
        """Have a worker for the caller's seat too, from now on, if that can be done."""

    def before_computing(self) -> None:  # noqa: B027
        """The caller is about to turn away."""

    def muster(self, patience_s: float) -> None:
        """Before a call: catch up with who has come and gone, and wait if there is nobody."""
        self.events(0.0)
        deadline_s = time.monotonic() + patience_s
        while not self.members:
            self.events(TICK_S)
            if time.monotonic() > deadline_s:
                raise self.deserted()

    def deserted(self) -> DesertedError:
        return DesertedError("the pool has no workers")

    @abc.abstractmethod
    def send(self, worker: int, message: Message, parcel: Parcel = NOTHING) -> None:
        """Never waits, and never fails: a worker that is gone shows up among the events."""

    @abc.abstractmethod
    def events(self, timeout_s: float) -> list[Event]: ...

    @abc.abstractmethod
    def dismiss(self, worker: int) -> None:
        """What it is doing is no longer wanted. A new member takes its place when it can."""

    def reset(self) -> None:
        """A call was broken off at an unknown point, as by Ctrl-C."""
        for worker in list(self.members):
            self.dismiss(worker)

    @abc.abstractmethod
    def close(self) -> None: ...

    def _admit(self, member: Member) -> Joined:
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
