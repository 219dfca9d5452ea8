"""A pool's dealings with its nodes' power: it meters the loops, and carries out a pilot's wishes.

No I/O. A link's thread calls `hear` and `freqs_khz`, and the program's the others.
"""

import dataclasses
import logging
import math
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Protocol

from joulepace.pool.energy.accounting import Account, EnergyAccounting
from joulepace.pool.energy.objective import Objective
from joulepace.pool.energy.usage import EnergyUsage
from joulepace.pool.scheduling.autotuner import Autotuner
from joulepace.wire.codec import Message
from joulepace.wire.node_info import LentNode, Reading, WorkerSlot
from joulepace.wire.pool_messages import LentNodes, Readings

if TYPE_CHECKING:
    from joulepace.pool.energy.frequency_control import FrequencyController

log = logging.getLogger(__name__)

# A node that is still not at our frequencies after this many readings has a problem.
DISOBEDIENT_READINGS = 8


class Team(Protocol):
    def places(self) -> Mapping[Hashable, WorkerSlot]: ...

    def rest(self, workers: Collection[Hashable]) -> None: ...


class _LoopAccount(Account):
    def __init__(self, scheduler: Autotuner) -> None:
        super().__init__(self._active_s)
        self.scheduler = scheduler

    def _active_s(self, now_s: float) -> float:
        # In this order, a call that ends just now is counted late rather than twice.
        seconds, since_s = self.scheduler.seconds, self.scheduler.since_s
        return seconds + (now_s - since_s if since_s else 0.0)


class EnergyManager:
    def __init__(self, goal: Objective, team: Team, clock: Callable[[], float]) -> None:
        self.goal = goal
        # Wakes the link, which then asks for `freqs_khz`.
        self.on_new_freqs: Callable[[], None] = lambda: None
        self.places, self.rest = team.places, team.rest
        self.pilot: FrequencyController | None = None
        if goal.steers:
            # It needs SciPy, which is slow to load.
            from joulepace.pool.energy import frequency_control as pilot

            self.pilot = pilot.FrequencyController(goal, self)
        self._clock = clock
        self._lock = threading.RLock()
        self._meter = EnergyAccounting()
        self._loops: weakref.WeakSet[_LoopAccount] = weakref.WeakSet()
        self._whole = Account(lambda now_s: now_s)
        self._meter.open(self._whole, clock())
        self._closed_s = math.inf
        self._unknown: str | None = None
        self._unsteered: dict[str, str] = {}
        self._unleased: dict[str, int] = {}
        self._warned: set[str] = set()

    def enrol(self, scheduler: Autotuner) -> None:
        account = _LoopAccount(scheduler)
        with self._lock:
            self._loops.add(account)
            self._meter.open(account, self._clock())
        scheduler.bill = partial(self.bill, account)
        scheduler.has_deadline = self.goal.deadline_s is not None
        if self.pilot:
            scheduler.on_work = self.pilot.on_work

    def bill(self, account: Account | None = None) -> EnergyUsage:
        """By default for all the time that the pool has had its nodes."""
        with self._lock:
            bill = self._meter.bill(account or self._whole, min(self._clock(), self._closed_s))
            problems = [*bill.problems, *self._steering_problems()]
        if self._unknown:
            problems.insert(0, self._unknown)
        return dataclasses.replace(bill, problems=tuple(problems))

    def rescale(self, ratio_of: Callable[[Hashable], float]) -> None:
        with self._lock:
            accounts = list(self._loops)
        for account in accounts:
            account.scheduler.rescale(ratio_of)

    def do_without(self, why: str) -> None:
        """There will be no nodes and no readings."""
        self._unknown = why
        if self.goal.steers:
            self._warn([f"the objective {self.goal.objective} has no effect: {why}"])

    def close(self) -> None:
        self._closed_s = self._clock()

    def freqs_khz(self) -> dict[str, tuple[int, ...]]:
        return self.pilot.freqs_khz(self._clock()) if self.pilot else {}

    def hear(self, message: Message) -> None:
        if isinstance(message, LentNodes):
            self._on_nodes(message.nodes)
        elif isinstance(message, Readings):
            self._on_readings(message.readings)

    def _on_nodes(self, nodes: Sequence[LentNode]) -> None:
        with self._lock:
            self._meter.on_nodes(nodes, self._clock())
            if self.pilot:
                self.pilot.nodes = nodes = [self._judged(node) for node in nodes]
                self._unsteered = {node.name: node.refusal for node in nodes if node.refusal}
                self._unleased = {node.name: 0 for node in nodes if not node.refusal}
                self._warn(self._steering_problems())

    def _on_readings(self, readings: Iterable[Reading]) -> None:
        now_s = self._clock()
        with self._lock:
            for reading in readings:
                self._meter.on_reading(reading, now_s)
                if self.pilot:
                    self.pilot.readings.append((reading, now_s))
                    self._check_lease(reading, reading.node in self.pilot.freqs_khz(now_s))
            if self.pilot and self.pilot.hopeless_s:
                self._warn(self._steering_problems())

    def _judged(self, node: LentNode) -> LentNode:
        if node.refusal or node.basis or self.goal.deadline_s:
            return node
        why = "without power readings its cheapest frequency is unknown; give it a meter or a model"
        return dataclasses.replace(node, refusal=why)

    def _check_lease(self, reading: Reading, is_ordered: bool) -> None:
        name = reading.node
        if name not in self._unleased:
            return
        self._unleased[name] = self._unleased[name] + 1 if is_ordered and not reading.leased else 0
        if reading.leased:
            self._unsteered.pop(name, None)
        elif self._unleased[name] == DISOBEDIENT_READINGS:
            self._unsteered[name] = reading.problem or "it does not obey; see its agent's log"
            self._warn(self._steering_problems())

    def _steering_problems(self) -> list[str]:
        problems = [f"{name} is not steered: {why}" for name, why in self._unsteered.items()]
        if self.pilot and (step_s := self.pilot.hopeless_s):
            problems.append(
                f"the deadline of {self.goal.deadline_s:g} s is out of reach: "
                f"a step takes {step_s:.2g} s at best; raise it, or add workers"
            )
        return problems

    def _warn(self, problems: Iterable[str]) -> None:
        for problem in problems:
            if (subject := problem.partition(": ")[0]) not in self._warned:
                self._warned.add(subject)
                log.warning("%s", problem)
