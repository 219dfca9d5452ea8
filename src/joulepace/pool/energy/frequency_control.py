"""Follows a program's steps, and changes its nodes' setting between them. No I/O."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Protocol

from joulepace.learning import profiles
from joulepace.learning.profiles import MAX_VALUES, LoopProfile
from joulepace.pool.energy.deadline_margin import DeadlineMargin
from joulepace.pool.energy.frequency_domains import FrequencyDomains, Setting
from joulepace.pool.energy.measurement_window import Evidence, MeasurementWindow, StepRecord
from joulepace.pool.energy.objective import Objective
from joulepace.pool.energy.optimizer import Optimizer
from joulepace.wire.node_info import LentNode, Reading, WorkerSlot
from joulepace.worker.blas_threads import limit_blas_threads

# Between steps, the boards get their own governors back after this long.
IDLE_S = 10.0
# While the setting stays, windows grow to this many times their usual length.
MOST_STRETCH = 8
# Two late steps among this many end a window at once.
ALARM_STEPS = 4
# Steps that have grown or shrunk by this factor are a new problem.
NEW_SIZE = 1.7
# A step is not a usual one if selectors spend this share of it on trials.
TRIAL_SHARE = 0.2
MOST_UNSEEN_READINGS = 20_000


class Actuator(Protocol):
    """What a pilot acts through."""

    def worker_slots(self) -> Mapping[Hashable, WorkerSlot]: ...

    def on_new_freqs(self) -> None:
        """`FrequencyController.freqs_khz` has changed."""

    def set_idle_workers(self, labels: Collection[Hashable]) -> None: ...

    def rescale(self, ratio_of: Callable[[Hashable], float]) -> None: ...


@dataclass
class _Tally:
    """The calls of the present step."""

    iterations: int = 0
    trial_s: float = 0.0
    busy_s: defaultdict[Hashable, float] = field(default_factory=lambda: defaultdict(float))


class FrequencyController:
    def __init__(self, goal: Objective, actuator: Actuator) -> None:
        # Another thread may replace the nodes, add readings with their times, and ask `freqs_khz`.
        self._nodes: Sequence[LentNode] = ()
        self._readings: deque[tuple[Reading, float]] = deque(maxlen=MOST_UNSEEN_READINGS)
        self._recalled: Sequence[LoopProfile] = ()
        self.late_steps = 0
        # The mean step, while even the fastest setting is late on average.
        self.hopeless_s: float | None = None
        self._goal, self._actuator = goal, actuator
        self._learned: list[LoopProfile] = []
        self._freqs_khz: dict[str, tuple[int, ...]] = {}
        self._tuner: Optimizer | None = None
        self._tuned_nodes: Sequence[LentNode] | None = None
        self._tally = _Tally()
        self._began_s, self._ended_s, self._gap_s = 0.0, math.inf, 0.0

    def freqs_khz(self, now_s: float) -> dict[str, tuple[int, ...]]:
        """By node, for each kind of core."""
        return {} if now_s - self._ended_s > IDLE_S else self._freqs_khz

    def profiles(self) -> list[LoopProfile]:
        if not (self._tuner and (memory := self._tuner.memory())):
            return self._learned
        values = {key: min(max(value, -1e6), 1e6) for key, value in [*memory.items()][:MAX_VALUES]}
        return profiles.merge(self._learned, [LoopProfile("energy", *self._size_key, values)])

    def begin_step(self, now_s: float) -> None:
        gap_s, self._ended_s = max(now_s - self._ended_s, 0.0), math.inf
        self._began_s, self._gap_s = now_s, min(gap_s, IDLE_S)
        self._tally = _Tally()
        if gap_s > IDLE_S:
            self._actuator.on_new_freqs()

    def on_nodes(self, nodes: Sequence[LentNode]) -> None:
        """Note the nodes that have workers. They count from the end of the present step."""
        self._nodes = nodes

    def on_reading(self, reading: Reading, now_s: float) -> None:
        """Keep a power reading until the end of the present step."""
        self._readings.append((reading, now_s))

    def recall(self, saved: Sequence[LoopProfile]) -> None:
        """Start from what earlier runs have learned."""
        self._recalled = saved

    def on_call(
        self, n: int, seconds: float, busy_s: Mapping[Hashable, float], is_trial: bool
    ) -> None:
        """Count a call of the present step. `busy_s` is each worker's time in the body."""
        tally = self._tally
        tally.iterations += n
        if is_trial:
            tally.trial_s += seconds
        for label, worker_busy_s in busy_s.items():
            tally.busy_s[label] += worker_busy_s

    def end_step(self, now_s: float, succeeded: bool = True) -> None:
        seconds, self._ended_s = now_s - self._began_s, now_s
        if not succeeded:
            return
        is_late = seconds > (self._goal.deadline_s or math.inf)
        self.late_steps += is_late
        if not (iterations := self._tally.iterations):
            return
        if self._nodes is not self._tuned_nodes:
            self._start(iterations, now_s, unless_same=True)
        if self._tuner is None:
            return
        window = self._window
        window.add_step(self._step(seconds, iterations, self._tuner.layout))
        while self._readings:
            window.add_reading(*self._readings.popleft())
        if is_late and self._is_alarming():
            self._decide(window.evidence(2), now_s, len(window.steps) <= ALARM_STEPS)
        elif window.is_ripe(now_s, self._stretch):
            size = round(fmean(step.iterations for step in window.steps))
            is_same_size = 1 / NEW_SIZE < size / self._size < NEW_SIZE
            if not self._start(size, now_s, unless_same=is_same_size):
                self._decide(window.evidence(), now_s, True)

    def _step(self, seconds: float, iterations: int, layout: FrequencyDomains) -> StepRecord:
        busy_s, group_of = [0.0] * len(layout.groups), layout.group_of
        for worker, each_s in self._tally.busy_s.items():
            # A caller that computes is on the fastest kind of core.
            busy_s[group_of.get(worker, 0)] += each_s
        is_trial = self._tally.trial_s > TRIAL_SHARE * seconds
        return StepRecord(self._began_s, seconds, self._gap_s, iterations, busy_s, is_trial)

    def _is_alarming(self) -> bool:
        assert self._tuner
        assert self._goal.deadline_s
        recent = self._window.steps[-ALARM_STEPS:]
        late = sum(step.seconds > self._goal.deadline_s for step in recent)
        return late >= 2 and not self._tuner.is_pressed

    def _start(self, size: int, now_s: float, unless_same: bool) -> bool:
        """Begin anew from full speed, with what is known. Returns whether it did."""
        self._tuned_nodes, places = self._nodes, self._actuator.worker_slots()
        layout = FrequencyDomains.of(self._tuned_nodes, places)
        if unless_same and self._tuner and layout == self._tuner.layout:
            return False
        self._learned, self._tuner, self._freqs_khz = self.profiles(), None, {}
        self._actuator.set_idle_workers(())
        if layout.group_of and any(make.is_steered for make in layout.makes):
            self._size = size
            self._size_key = profiles.size_class(size), profiles.worker_class(len(places))
            known = profiles.merge(self._recalled, self._learned)
            memory, is_borrowed = profiles.nearest(known, "energy", *self._size_key)
            self._tuner = Optimizer(self._goal, layout, memory, is_borrowed)
            self._margin, self._expected_s, self._stretch = DeadlineMargin(), 0.0, 1
            self._window = MeasurementWindow(layout, layout.top, now_s)
            self._freqs_khz = layout.freqs_khz(layout.top)
            self._actuator.rescale(lambda worker: 1.0)
        self._actuator.on_new_freqs()
        return True

    def _decide(self, seen: Evidence, now_s: float, is_comparable: bool) -> None:
        tuner, window, deadline_s = self._tuner, self._window, self._goal.deadline_s
        assert tuner
        margin = 0.0
        if deadline_s:
            expected_s = self._expected_s or window.evidence().step_s
            self._margin.add([*window.steps, *window.trials], expected_s)
            margin = self._margin.needed()
        # Threads would only fight the workers for the cores.
        with limit_blas_threads():
            setting = tuner.choose(seen, margin, is_comparable)
        if setting == window.setting:
            self.hopeless_s = seen.step_s if seen.step_s > (deadline_s or math.inf) else None
            self._expected_s, self._stretch = tuner.expected_s, min(2 * self._stretch, MOST_STRETCH)
            self._window = MeasurementWindow(tuner.layout, setting, window.changed_s)
        else:
            self._expected_s, self._stretch = 0.0, 1
            self._switch(tuner, window.setting, setting)
            self._window = MeasurementWindow(tuner.layout, setting, now_s)

    def _switch(self, tuner: Optimizer, old: Setting, new: Setting) -> None:
        layout = tuner.layout
        ratios = (tuner.timing.speeds(new) / tuner.timing.speeds(old)).tolist()
        self._freqs_khz = layout.freqs_khz(new)
        self._actuator.on_new_freqs()
        self._actuator.set_idle_workers(layout.resting(new))
        self._actuator.rescale(lambda worker: ratios[layout.group_of.get(worker, 0)])
