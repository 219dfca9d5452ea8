"""Follows a program's steps, and changes its nodes' frequencies between them. It does no I/O."""

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from statistics import fmean
from typing import Protocol

from joulepace.learning import profiles
from joulepace.learning.profiles import MAX_VALUES, LoopProfile
from joulepace.pool.energy.deadline_margin import DeadlineMargin
from joulepace.pool.energy.frequency_domains import Setting, SettingSpace
from joulepace.pool.energy.measurement_window import MeasurementWindow, StepRecord, WindowSummary
from joulepace.pool.energy.objective import Objective
from joulepace.pool.energy.optimizer import Optimizer
from joulepace.wire.node_info import LentNode, Reading, WorkerSlot
from joulepace.worker.blas_threads import limit_blas_threads

# After a longer pause between two steps, the boards get their own governors back.
MAX_PAUSE_S = 10.0
# While the setting stays, windows double in length up to this many times the usual.
MAX_LENGTH_FACTOR = 8
# If this many of the most recent steps are late, the window ends at once.
LATE_STEPS_TO_REACT = 2
RECENT_STEPS = 4
# If the iterations in a step grow or shrink by this factor, the search starts again.
RESTART_SIZE_RATIO = 1.7
# A step counts as a trial if selectors spend more than this share of it on trials.
TRIAL_STEP_SHARE = 0.2
MAX_QUEUED_READINGS = 20_000
# Its profiles are saved under this name, where a loop's have that of their selector.
PROFILE_NAME = "energy"


class Actuator(Protocol):
    """The frequency controller acts on its pool through these methods."""

    def worker_slots(self) -> Mapping[Hashable, WorkerSlot]:
        """Return the node and the slot of each worker, by its label."""

    def on_new_freqs(self) -> None:
        """Note that the answer of `FrequencyController.freqs_khz` has changed."""

    def set_idle_workers(self, labels: Collection[Hashable]) -> None:
        """Leave the workers with these labels without chunks, and use all others."""

    def rescale(self, ratio_of: Callable[[Hashable], float]) -> None:
        """Tell the loops that each worker's speed has been multiplied by `ratio_of(label)`."""


class _OpenStep:
    """Sums the calls of the step that is under way."""

    def __init__(self, began_s: float, pause_s: float) -> None:
        self.began_s = began_s
        self.iterations = 0
        self._pause_s = pause_s
        self._trial_s = 0.0
        self._busy_s: defaultdict[Hashable, float] = defaultdict(float)

    def add_call(
        self, n: int, seconds: float, busy_s: Mapping[Hashable, float], is_trial: bool
    ) -> None:
        self.iterations += n
        if is_trial:
            self._trial_s += seconds
        for label, worker_busy_s in busy_s.items():
            self._busy_s[label] += worker_busy_s

    def to_record(self, seconds: float, space: SettingSpace) -> StepRecord:
        busy_s = [0.0] * len(space.domains)
        for label, worker_busy_s in self._busy_s.items():
            # A caller that computes is in no domain, and is counted with the fastest kind of core.
            busy_s[space.domain_index_of.get(label, 0)] += worker_busy_s
        is_trial = self._trial_s > TRIAL_STEP_SHARE * seconds
        return StepRecord(self.began_s, seconds, self._pause_s, self.iterations, busy_s, is_trial)


class _Search:
    """Holds the state of the search for the best setting, for one space and one size of step."""

    def __init__(
        self,
        objective: Objective,
        space: SettingSpace,
        step_size: int,
        workers: int,
        known: Sequence[LoopProfile],
        now_s: float,
    ) -> None:
        """Start at the top setting, from the nearest of the `known` profiles."""
        self.space = space
        self.window = MeasurementWindow(space, space.top_setting, now_s)
        self._deadline_s = objective.deadline_s
        self._step_size = step_size
        self._profile_class = (profiles.size_class(step_size), profiles.worker_class(workers))
        saved, is_borrowed = profiles.nearest(known, PROFILE_NAME, *self._profile_class)
        self.optimizer = Optimizer(objective, space, saved, is_borrowed)
        self._margin = DeadlineMargin()
        self._length_factor = 1
        # This is None in the first window under a setting, whose prediction is too uncertain.
        self._expected_step_s: float | None = None

    def profile(self) -> LoopProfile | None:
        """Return what has been learned within a profile's limits, or None if that is nothing."""
        items = itertools.islice(self.optimizer.profile_values().items(), MAX_VALUES)
        values = {key: min(max(value, -1e6), 1e6) for key, value in items}
        return LoopProfile(PROFILE_NAME, *self._profile_class, values) if values else None

    def suits_size(self, step_size: int) -> bool:
        """Tell whether steps of this many iterations are like those that it began with."""
        return 1 / RESTART_SIZE_RATIO < step_size / self._step_size < RESTART_SIZE_RATIO

    def is_window_complete(self, now_s: float) -> bool:
        return self.window.is_complete(now_s, self._length_factor)

    def must_react_to_late_steps(self) -> bool:
        """Tell whether several recent steps were late, while a better setting may exist."""
        assert self._deadline_s
        late = [
            step for step in self.window.steps[-RECENT_STEPS:] if step.seconds > self._deadline_s
        ]
        return len(late) >= LATE_STEPS_TO_REACT and not self.optimizer.has_no_safe_setting

    def next_window(self, summary: WindowSummary, now_s: float, is_comparable: bool) -> Setting:
        """Learn from the present window, and open one for the setting that is returned."""
        window = self.window
        margin = 0.0
        if self._deadline_s:
            expected_s = self._expected_step_s or window.summary().step_s
            self._margin.add([*window.steps, *window.trial_steps], expected_s)
            margin = self._margin.needed()
        # BLAS's threads would only compete with the workers for the cores.
        with limit_blas_threads():
            setting = self.optimizer.choose(summary, margin, is_comparable)
        if setting == window.setting:
            self._expected_step_s = self.optimizer.expected_step_s
            self._length_factor = min(2 * self._length_factor, MAX_LENGTH_FACTOR)
            self.window = MeasurementWindow(self.space, setting, window.changed_s)
        else:
            self._expected_step_s = None
            self._length_factor = 1
            self.window = MeasurementWindow(self.space, setting, now_s)
        return setting


class FrequencyController:
    """Sets the frequencies of a pool's nodes (DVFS), so that its steps cost the least.

    The objective says what the cost is. The best setting depends on the program and the boards, so
    it is searched for while the program runs. The controller is in one of three states:

        inactive   It asks for no frequencies, because no step has ended yet, or no node can be
                   steered. It looks again at the end of a step if the list of nodes is new.
        searching  It holds one setting for a measurement window, and then the optimizer chooses the
                   next, which may be the same. Late steps end a window early. If the nodes or the
                   size of the steps change, it starts again at the top setting, from its profiles.
        paused     No step has run for `MAX_PAUSE_S`, so it asks for no frequencies. The next step
                   resumes the search under the same setting.

    Another thread may call `on_nodes`, `on_reading` and `freqs_khz`. All decisions are made in the
    program's thread, in `end_step`.
    """

    def __init__(self, objective: Objective, actuator: Actuator) -> None:
        self.late_steps = 0
        # While even the best setting misses the deadline on average, this is its mean step.
        self.infeasible_step_s: float | None = None
        self._objective = objective
        self._actuator = actuator
        # These three are shared with the other thread. A reading is queued with its arrival time.
        self._nodes: Sequence[LentNode] = ()
        self._readings: deque[tuple[Reading, float]] = deque(maxlen=MAX_QUEUED_READINGS)
        self._freqs_khz: dict[str, tuple[int, ...]] = {}
        # This is the value of `_nodes` that was last acted on.
        self._handled_nodes: Sequence[LentNode] | None = None
        # These come from earlier runs of the program, and from earlier searches in this run.
        self._saved_profiles: Sequence[LoopProfile] = ()
        self._earlier_profiles: list[LoopProfile] = []
        self._search: _Search | None = None
        self._step = _OpenStep(began_s=0.0, pause_s=0.0)
        # This is infinite during a step and before the first, so that neither counts as a pause.
        self._step_ended_s = math.inf

    def freqs_khz(self, now_s: float) -> dict[str, tuple[int, ...]]:
        """Return the frequency that is wanted for each kind of core, by node."""
        return {} if now_s - self._step_ended_s > MAX_PAUSE_S else self._freqs_khz

    def profiles(self) -> list[LoopProfile]:
        """Return what has been learned in this run of the program."""
        if self._search and (profile := self._search.profile()):
            return profiles.merge(self._earlier_profiles, [profile])
        return self._earlier_profiles

    def recall(self, saved: Sequence[LoopProfile]) -> None:
        """Start from what earlier runs have learned."""
        self._saved_profiles = saved

    def on_nodes(self, nodes: Sequence[LentNode]) -> None:
        """Note the nodes that have workers. They count from the end of the present step."""
        self._nodes = nodes

    def on_reading(self, reading: Reading, now_s: float) -> None:
        """Keep a power reading until the end of the present step."""
        self._readings.append((reading, now_s))

    def begin_step(self, now_s: float) -> None:
        """Note that a step begins, and ask for the frequencies again if it was paused."""
        pause_s = max(now_s - self._step_ended_s, 0.0)
        self._step_ended_s = math.inf
        self._step = _OpenStep(now_s, min(pause_s, MAX_PAUSE_S))
        if pause_s > MAX_PAUSE_S:
            self._actuator.on_new_freqs()

    def on_call(
        self, n: int, seconds: float, busy_s: Mapping[Hashable, float], is_trial: bool
    ) -> None:
        """Count a call of the present step. `busy_s` is each worker's time in the body."""
        self._step.add_call(n, seconds, busy_s, is_trial)

    def end_step(self, now_s: float, succeeded: bool = True) -> None:
        """Note that a step has ended, and choose the next setting if that completes a window."""
        self._step_ended_s = now_s
        if not succeeded:
            return
        seconds = now_s - self._step.began_s
        is_late = self._misses_deadline(seconds)
        if is_late:
            self.late_steps += 1
        if not self._step.iterations:
            return
        if self._nodes is not self._handled_nodes:
            self._restart_if_changed(self._step.iterations, now_s, is_new_size=False)
        search = self._search
        if search is None:
            return
        window = search.window
        window.add_step(self._step.to_record(seconds, search.space))
        while self._readings:
            window.add_reading(*self._readings.popleft())
        if is_late and search.must_react_to_late_steps():
            # Steps that are late from the start point to the setting, and later ones to new work.
            is_comparable = len(window.steps) <= RECENT_STEPS
            self._decide(search, window.summary_of_last(LATE_STEPS_TO_REACT), now_s, is_comparable)
        elif search.is_window_complete(now_s):
            step_size = round(fmean(step.iterations for step in window.steps))
            if not self._restart_if_changed(step_size, now_s, not search.suits_size(step_size)):
                self._decide(search, window.summary(), now_s, is_comparable=True)

    def _misses_deadline(self, step_s: float) -> bool:
        return step_s > (self._objective.deadline_s or math.inf)

    def _restart_if_changed(self, step_size: int, now_s: float, is_new_size: bool) -> bool:
        """Start a new search unless the present one still applies, and return whether it did."""
        self._handled_nodes = self._nodes
        slots = self._actuator.worker_slots()
        space = SettingSpace.of(self._handled_nodes, slots)
        if self._search and space == self._search.space and not is_new_size:
            return False
        self._earlier_profiles = self.profiles()
        self._search = None
        self._freqs_khz = {}
        self._actuator.set_idle_workers(())
        if space.domain_index_of and any(node_type.is_steered for node_type in space.node_types):
            known = profiles.merge(self._saved_profiles, self._earlier_profiles)
            self._search = _Search(self._objective, space, step_size, len(slots), known, now_s)
            self._freqs_khz = space.freqs_khz(space.top_setting)
            # The ratios are unknown, but the selectors must still drop their earlier times.
            self._actuator.rescale(lambda label: 1.0)
        self._actuator.on_new_freqs()
        return True

    def _decide(
        self, search: _Search, summary: WindowSummary, now_s: float, is_comparable: bool
    ) -> None:
        """End the present window, and apply the next setting if it is another one."""
        setting = search.next_window(summary, now_s, is_comparable)
        if setting == summary.setting:
            self.infeasible_step_s = (
                summary.step_s if self._misses_deadline(summary.step_s) else None
            )
            return
        space = search.space
        ratios = search.optimizer.speed_ratios(summary.setting, setting)
        self._freqs_khz = space.freqs_khz(setting)
        self._actuator.on_new_freqs()
        self._actuator.set_idle_workers(space.idle_workers(setting))
        self._actuator.rescale(lambda label: ratios[space.domain_index_of.get(label, 0)])
