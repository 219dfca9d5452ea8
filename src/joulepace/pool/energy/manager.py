"""Charges a pool's power readings to its loops, and passes its frequencies on. It does no I/O."""

import dataclasses
import logging
import math
import threading
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from joulepace.pool.energy.accounting import Account, EnergyAccounting
from joulepace.pool.energy.objective import Objective
from joulepace.pool.energy.usage import EnergyUsage
from joulepace.pool.scheduling._observer import CallRecord, CallTimer, LoopObserver
from joulepace.wire.codec import Message
from joulepace.wire.node_info import LentNode, Reading, WorkerSlot
from joulepace.wire.pool_messages import LentNodes, Readings

if TYPE_CHECKING:
    from joulepace.pool.energy.frequency_control import FrequencyController

log = logging.getLogger(__name__)

# A node that is still not at our frequencies after this many readings has a problem.
MAX_UNLEASED_READINGS = 8

# This is told by which ratio the speed of the worker with each label has just changed.
Rescale = Callable[[Callable[[Hashable], float]], None]


class WorkerPlacement(Protocol):
    """The part of a back end that says where its workers are, and can leave some of them idle."""

    def worker_slots(self) -> Mapping[Hashable, WorkerSlot]: ...

    def set_idle_workers(self, labels: Collection[Hashable]) -> None: ...


class _StepFeed(LoopObserver):
    """Tells the frequency controller of each call, as a part of the present step."""

    def __init__(self, controller: "FrequencyController") -> None:
        self._controller = controller

    def on_call_ended(self, call: CallRecord) -> None:
        self._controller.on_call(call.n, call.seconds, call.busy_s(), call.is_trial)


class LoopEnergy(Account):
    """One loop's energy account. It is charged for the time in which the loop's calls run."""

    def __init__(self, manager: "EnergyManager", rescale: Rescale) -> None:
        timer = CallTimer()
        super().__init__(timer.active_s)
        self.rescale = rescale
        self.observers: list[LoopObserver] = [timer]
        if manager.frequency_controller is not None:
            self.observers.append(_StepFeed(manager.frequency_controller))
        self._manager = manager

    def usage(self) -> EnergyUsage:
        """Return the energy of the nodes during this loop's calls."""
        return self._manager.usage(self)


class EnergyManager:
    """Keeps a pool's energy accounts, and under an objective its frequency controller.

    It charges each power reading to the loops that were running, and reports the nodes that cannot
    be measured or steered. The thread of the pool's `NodeLink` calls `on_message` and `freqs_khz`.
    The program's thread calls the rest.
    """

    def __init__(
        self,
        objective: Objective,
        placement: WorkerPlacement,
        clock: Callable[[], float],
        on_new_freqs: Callable[[], None],
    ) -> None:
        """Call `on_new_freqs` whenever the answer of `freqs_khz` changes."""
        self.has_deadline = objective.deadline_s is not None
        self._objective = objective
        self._placement = placement
        self._clock = clock
        self._on_new_freqs = on_new_freqs
        self._lock = threading.RLock()
        self._accounting = EnergyAccounting()
        self._loops: weakref.WeakSet[LoopEnergy] = weakref.WeakSet()
        self._pool_account = Account(lambda now_s: now_s)
        self._accounting.open(self._pool_account, clock())
        self._closed_s = math.inf
        self._why_no_readings: str | None = None
        # These say why a node is not steered, and for how many readings it has ignored us.
        self._why_unsteered: dict[str, str] = {}
        self._unleased_readings: dict[str, int] = {}
        self._warned: set[str] = set()
        self.frequency_controller: FrequencyController | None = None
        if objective.steers:
            # It is imported here because it needs SciPy, which is slow to load.
            from joulepace.pool.energy import frequency_control

            self.frequency_controller = frequency_control.FrequencyController(objective, self)

    def observe_loop(self, rescale: Rescale) -> LoopEnergy:
        """Open an account for a new loop. `rescale` is told of each change in workers' speeds."""
        loop = LoopEnergy(self, rescale)
        with self._lock:
            self._loops.add(loop)
            self._accounting.open(loop, self._clock())
        return loop

    def usage(self, account: Account | None = None) -> EnergyUsage:
        """Return the energy of one account, or by default of all the time with these nodes."""
        with self._lock:
            now_s = min(self._clock(), self._closed_s)
            usage = self._accounting.usage(account or self._pool_account, now_s)
            problems = [*usage.problems, *self._steering_problems()]
        if self._why_no_readings:
            problems.insert(0, self._why_no_readings)
        return dataclasses.replace(usage, problems=tuple(problems))

    def late_steps(self) -> int:
        """Return how many steps have missed the deadline."""
        return self.frequency_controller.late_steps if self.frequency_controller else 0

    def close(self) -> None:
        """Stop charging the accounts."""
        self._closed_s = self._clock()

    # The next three methods make it a `NodeListener`.

    def on_message(self, message: Message) -> None:
        if isinstance(message, LentNodes):
            self._on_nodes(message.nodes)
        elif isinstance(message, Readings):
            self._on_readings(message.readings)

    def freqs_khz(self) -> dict[str, tuple[int, ...]]:
        if self.frequency_controller is None:
            return {}
        return self.frequency_controller.freqs_khz(self._clock())

    def on_no_readings(self, reason: str) -> None:
        self._why_no_readings = reason
        if self._objective.steers:
            self._warn([f"the objective {self._objective.name} has no effect: {reason}"])

    # The next four make it the frequency controller's `Actuator`.

    def worker_slots(self) -> Mapping[Hashable, WorkerSlot]:
        return self._placement.worker_slots()

    def set_idle_workers(self, labels: Collection[Hashable]) -> None:
        self._placement.set_idle_workers(labels)

    def on_new_freqs(self) -> None:
        self._on_new_freqs()

    def rescale(self, ratio_of: Callable[[Hashable], float]) -> None:
        with self._lock:
            loops = list(self._loops)
        for loop in loops:
            loop.rescale(ratio_of)

    def _on_nodes(self, nodes: Sequence[LentNode]) -> None:
        with self._lock:
            self._accounting.on_nodes(nodes, self._clock())
            if self.frequency_controller:
                nodes = [self._refused_if_unmetered(node) for node in nodes]
                self.frequency_controller.on_nodes(nodes)
                self._why_unsteered = {node.name: node.refusal for node in nodes if node.refusal}
                self._unleased_readings = {node.name: 0 for node in nodes if not node.refusal}
                self._warn(self._steering_problems())

    def _on_readings(self, readings: Iterable[Reading]) -> None:
        now_s = self._clock()
        controller = self.frequency_controller
        with self._lock:
            for reading in readings:
                self._accounting.on_reading(reading, now_s)
                if controller:
                    controller.on_reading(reading, now_s)
                    self._check_lease(reading, reading.node in controller.freqs_khz(now_s))
            if controller and controller.infeasible_step_s:
                self._warn(self._steering_problems())

    def _refused_if_unmetered(self, node: LentNode) -> LentNode:
        # A deadline can be met without readings, by the slowest frequency that is in time.
        if node.refusal or node.basis or self._objective.deadline_s:
            return node
        why = "without power readings its cheapest frequency is unknown; give it a meter or a model"
        return dataclasses.replace(node, refusal=why)

    def _check_lease(self, reading: Reading, is_ordered: bool) -> None:
        name = reading.node
        if name not in self._unleased_readings:
            return
        if is_ordered and not reading.leased:
            self._unleased_readings[name] += 1
        else:
            self._unleased_readings[name] = 0
        if reading.leased:
            self._why_unsteered.pop(name, None)
        elif self._unleased_readings[name] == MAX_UNLEASED_READINGS:
            self._why_unsteered[name] = reading.problem or "it does not obey; see its agent's log"
            self._warn(self._steering_problems())

    def _steering_problems(self) -> list[str]:
        problems = [f"{name} is not steered: {why}" for name, why in self._why_unsteered.items()]
        step_s = self.frequency_controller.infeasible_step_s if self.frequency_controller else None
        if step_s:
            problems.append(
                f"the deadline of {self._objective.deadline_s:g} s is out of reach: "
                f"a step takes {step_s:.2g} s at best; raise it, or add workers"
            )
        return problems

    def _warn(self, problems: Iterable[str]) -> None:
        """Log each problem once. Two are the same if they agree up to their first colon."""
        for problem in problems:
            subject = problem.partition(": ")[0]
            if subject not in self._warned:
                self._warned.add(subject)
                log.warning("%s", problem)
