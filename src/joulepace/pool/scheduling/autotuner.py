"""Picks the technique for each call of one loop, and learns from the result. It does no I/O."""

import math
from collections.abc import Callable, Hashable, Sequence
from random import Random

from joulepace.common.errors import InputError
from joulepace.learning import profiles
from joulepace.learning.profiles import MAX_PROFILES, LoopProfile
from joulepace.pool.scheduling._dispatcher import Chunker, CostEstimate, Dispatcher
from joulepace.pool.scheduling.call_record import CALLER_LABEL, CallRecord
from joulepace.pool.scheduling.chunk_limits import ChunkLimits
from joulepace.pool.scheduling.schedule import Schedule
from joulepace.pool.scheduling.selectors import SELECTORS
from joulepace.pool.scheduling.selectors.auto import Auto
from joulepace.pool.scheduling.selectors.base import SERIAL, FixedSelector, Learner, Run, Selector
from joulepace.pool.scheduling.selectors.td_learning import TdSelector
from joulepace.pool.scheduling.selectors.trial_window import TrialWindow
from joulepace.pool.scheduling.techniques import THESIS_TECHNIQUES
from joulepace.pool.scheduling.techniques._sizers import CostMap
from joulepace.pool.scheduling.techniques.base import Technique
from joulepace.pool.scheduling.techniques.feedback_guided import Paced, Survey
from joulepace.pool.scheduling.techniques.weighted import Awf

# The cost map learns from each of this many first calls, and later only as a trial window ends.
EAGER_COST_UPDATES = 10

_CALLER_ALONE = (CALLER_LABEL,)


class Autotuner:
    """Connects one loop to its selector and its techniques, through all of its calls.

    Before a call, `choose` gives the technique. Afterwards, `on_parallel` or `on_serial` takes the
    timing. Asking a selector costs microseconds, so its choice stands for a trial window of one or
    more calls, and it learns when that window ends. A learning schedule has one selector for each
    class of loop size and worker count, which starts from the profiles of the nearest classes.
    """

    def __init__(
        self,
        schedule: object,
        limits: ChunkLimits,
        may_use_caller: bool,
        rng: Random,
        *,
        copies_stragglers: bool = True,
        has_deadline: bool = False,
        load_profiles: Callable[[], Sequence[LoopProfile]] = tuple,
    ) -> None:
        """Take `schedule` as `Pool.loop` does. `load_profiles` is called only if it learns."""
        self.limits = limits
        self.may_use_caller = may_use_caller
        self._rng = rng
        self._has_deadline = has_deadline
        self._schedule, self._selector = _parse(schedule)
        self.schedule_name = self._schedule.name
        self.learns = self._selector is None
        self._saved_profiles = load_profiles() if self.learns else ()
        self._learners: dict[tuple[int, int], Learner] = {}
        self._estimate = CostEstimate(patience_s=0.0 if copies_stragglers else math.inf)
        self._has_run = False
        # These hold for as long as the workers stay the same.
        self._labels: Sequence[Hashable] = ()
        self._techniques: dict[str, Technique] = {}
        self._costs: CostMap | None = None
        self._n = 0
        # These are the selector's choice. The window is None when it must be asked again.
        self._window: TrialWindow | None = None
        self._technique: Technique | None = None
        self._technique_name = SERIAL
        self._is_trial = False

    def profiles(self) -> list[LoopProfile]:
        """Return what this loop's selectors have learned, without what they were given."""
        learned = []
        for (n, workers), learner in self._learners.items():
            if values := learner.memory():
                learned.append(LoopProfile(self.schedule_name, n, workers, values))
        return learned[-MAX_PROFILES:]

    def choose(self, n: int, labels: Sequence[Hashable]) -> Technique | None:
        """Return the technique for a call on the workers with these labels, or None for serial."""
        if labels is not self._labels and labels != self._labels:
            self._on_new_workers(labels)
        if n != self._n:
            self._on_new_size(n)
        if self._window is None:
            self._ask_selector()
        return self._technique

    def dispatcher(self, technique: Technique, workers: Sequence[int], now_s: float) -> Dispatcher:
        """Make the dispatcher for the call that `choose` was last asked about."""
        chunker = Chunker(technique, self._n, len(workers), self.limits)
        return Dispatcher(chunker, workers, self._estimate, now_s)

    def on_parallel(self, dispatcher: Dispatcher, seconds: float, away_s: float) -> CallRecord:
        """Learn from a call on workers. For `away_s` of it, the caller waited or computed."""
        assert self._window is not None
        call = CallRecord(
            self._technique_name,
            self._n,
            self._labels,
            seconds,
            dispatcher.chunker.issued,
            dispatcher.imbalance(),
            self._is_trial,
            dispatcher,
        )
        self._has_run = True
        is_window_over = self._window.add(seconds / self._n, seconds)
        costs = self._costs
        if is_window_over or (costs is not None and costs.updates < EAGER_COST_UPDATES):
            handling_s = max(0.0, seconds - away_s) / call.chunks
            if costs is not None:
                costs.learn(self._n, dispatcher.timings)
                costs.learn_handling(handling_s)
            if is_window_over:
                self._end_window(call, dispatcher.computing_s, handling_s)
        return call

    def on_serial(self, n: int, seconds: float, chunks: int, was_chosen: bool = True) -> CallRecord:
        """Learn from a call in the caller alone, if the selector chose that over workers."""
        self._has_run = True
        if not was_chosen:
            return CallRecord(SERIAL, n, _CALLER_ALONE, seconds, chunks, 0.0, False, None)
        call = CallRecord(SERIAL, n, self._labels, seconds, chunks, 0.0, self._is_trial, None)
        if self._window is not None and self._window.add(seconds / n, seconds):
            self._end_window(call, seconds, 0.0)
        return call

    def rescale(self, ratio_of: Callable[[Hashable], float]) -> None:
        """Take into account that each worker's speed has been multiplied by `ratio_of(label)`."""
        ratios = [ratio_of(label) for label in self._labels]
        if self._costs:
            self._costs.rescale(ratios)
        for technique in self._techniques.values():
            if isinstance(technique, Awf):
                technique.rescale(ratios)
        for learner in self._learners.values():
            learner.on_new_speeds()
        if self.learns:
            self._window = None

    def _on_new_workers(self, labels: Sequence[Hashable]) -> None:
        self._labels = labels
        self._techniques = {}
        self._costs = None
        self._n = 0
        self._window = None

    def _on_new_size(self, n: int) -> None:
        self._n = n
        if self.learns:
            learner = self._learner_for(n, len(self._labels))
            if learner is not self._selector:
                self._selector = learner
                self._window = None

    def _ask_selector(self) -> None:
        selector = self._selector
        assert selector is not None
        choice = selector.choose()
        if isinstance(choice, Technique):
            self._technique = choice
        elif choice == SERIAL and self.may_use_caller:
            self._technique = None
        else:
            if choice not in self._techniques:
                self._techniques[choice] = self._create_technique(choice)
            self._technique = self._techniques[choice]
        self._technique_name = choice if isinstance(choice, str) else type(choice).__name__
        self._is_trial = isinstance(selector, Learner) and selector.is_trying()
        if isinstance(selector, Learner | FixedSelector):
            self._window = selector.trial_window()
        else:
            self._window = TrialWindow()

    def _end_window(self, call: CallRecord, computing_s: float, handling_s: float) -> None:
        window = self._window
        assert window is not None
        assert self._selector is not None
        self._window = None
        run = Run(
            technique=call.technique,
            n=call.n,
            workers=len(call.labels),
            seconds=window.iteration_s * call.n,
            computing_s=computing_s,
            chunks=call.chunks,
            spent_s=window.spent_s,
            imbalance=call.imbalance,
            handling_s=handling_s,
            calls=window.calls,
        )
        self._selector.learn(run)

    def _learner_for(self, n: int, workers: int) -> Learner:
        key = profiles.size_class(n), profiles.worker_class(workers)
        if key not in self._learners:
            learner = self._create_learner()
            known = profiles.merge(self._saved_profiles, self.profiles())
            values, is_borrowed = profiles.nearest(known, self.schedule_name, *key)
            if values:
                learner.recall(values, is_borrowed)
            self._learners[key] = learner
        return self._learners[key]

    def _create_learner(self) -> Learner:
        if self.schedule_name == "auto":
            return Auto(self.may_use_caller, self._costs is not None, self._has_deadline)
        on_policy = self.schedule_name == "sarsa"
        return TdSelector(THESIS_TECHNIQUES, self._rng, on_policy, **self._schedule.parameters)

    def _create_technique(self, name: str) -> Technique:
        workers = len(self._labels)
        if self.learns and (name == "survey" or name.startswith("paced-")):
            # A survey has no use for the cost map, but it is what fills the map in.
            self._costs = self._costs or CostMap(self._n, workers)
            if name == "survey":
                return Survey()
            return Paced(self._costs, int(name.removeprefix("paced-")) / 100)
        if name == SERIAL:
            raise InputError('the selector chose "serial", which isolate or a timeout rules out')
        schedule = self._schedule if name == self.schedule_name else Schedule.parse(name)
        if schedule.name in SELECTORS:
            raise InputError(f"the selector chose {name}; it must choose a technique")
        weights = schedule.parameters.get("weights")
        if weights and len(weights) != workers:
            if not self._has_run:
                raise InputError(
                    f"wf has {len(weights)} weights; give one to each of {workers} workers"
                )
            # Workers have come or gone since, so their speeds are measured instead.
            return Schedule(name, {}).technique()
        return schedule.technique()


def _parse(schedule: object) -> tuple[Schedule, Selector | None]:
    """Return a schedule with its one selector, or with None if its selectors are learners."""
    if isinstance(schedule, Selector):
        return Schedule(type(schedule).__name__, {}), schedule
    if isinstance(schedule, Technique):
        return Schedule(type(schedule).__name__, {}), FixedSelector(schedule)
    parsed = Schedule.parse(schedule)
    return parsed, None if parsed.name in SELECTORS else FixedSelector(parsed.name)
