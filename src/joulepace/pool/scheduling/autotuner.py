"""One loop through all of its calls: picks each call's technique, and learns from it. No I/O."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

from joulepace.common.errors import InputError
from joulepace.learning import profiles as lessons
from joulepace.learning.profiles import MAX_PROFILES, LoopProfile
from joulepace.pool.energy.usage import EnergyUsage
from joulepace.pool.history import HistoryRecorder
from joulepace.pool.scheduling._dispatcher import CostEstimate, Dispatcher
from joulepace.pool.scheduling.chunk_limits import ChunkLimits
from joulepace.pool.scheduling.cutter import Chunker
from joulepace.pool.scheduling.schedule import Schedule
from joulepace.pool.scheduling.selectors import SELECTORS
from joulepace.pool.scheduling.selectors.auto import Auto
from joulepace.pool.scheduling.selectors.base import SERIAL, FixedSelector, Learner, Run, Selector
from joulepace.pool.scheduling.selectors.td_learning import TdSelector
from joulepace.pool.scheduling.selectors.trial_window import TrialWindow
from joulepace.pool.scheduling.techniques import THESIS_TECHNIQUES
from joulepace.pool.scheduling.techniques.base import Technique
from joulepace.pool.scheduling.techniques.cost_map import CostMap
from joulepace.pool.scheduling.techniques.feedback_guided import Paced, Survey
from joulepace.pool.scheduling.techniques.weighted import Awf

# The first calls are all mapped, and later ones only at the end of a stint.
EAGER_MAPS = 10

_OURS = Learner, FixedSelector


@dataclass(frozen=True)
class LoopStats(EnergyUsage):
    """What a loop has done so far."""

    name: str
    schedule: str
    calls: int = 0
    seconds: float = 0.0
    chunks: int = 0
    # The mean over the calls of 1 - (mean finishing time of the workers) / (the latest).
    imbalance: float = 0.0
    # How often each was used. A call that ran in the caller alone counts as "serial".
    techniques: dict[str, int] = field(default_factory=dict)
    last_technique: str | None = None


class Effort(NamedTuple):
    """What one call took."""

    n: int
    seconds: float
    # Inside the body, for each place in the team.
    busy_s: dict[Hashable, float]
    # Whether the technique was only being tried.
    is_trial: bool


class Autotuner:
    def __init__(
        self,
        schedule: object,
        limits: ChunkLimits,
        may_use_caller: bool,
        rng: Random,
        copies: bool = True,
    ) -> None:
        """`schedule` is as for `Pool.loop`. With `copies`, a straggler's chunk is run twice."""
        self.limits = limits
        self.recalled: Sequence[LoopProfile] = ()
        self.may_use_caller = may_use_caller
        self.has_deadline = False
        self._rng = rng
        self._selector: Selector | None = None
        if isinstance(schedule, Selector | Technique):
            self._schedule = Schedule(type(schedule).__name__, {})
            self._selector = schedule if isinstance(schedule, Selector) else FixedSelector(schedule)
        else:
            self._schedule = Schedule.parse(schedule)
            if self._schedule.name not in SELECTORS:
                self._selector = FixedSelector(self._schedule.name)
        self.learns = self._selector is None
        self._learners: dict[tuple[int, int], Learner] = {}
        self._outlook = CostEstimate(patience_s=0.0 if copies else math.inf)
        self._techniques: dict[str, Technique] = {}
        self._costs: CostMap | None = None
        self._n = self._workers = 0
        self._team: Sequence[Hashable] = ()
        # The selector's choice, which may stand for several calls.
        self._technique: Technique | None = None
        self._pending = SERIAL
        self._stint: TrialWindow | None = None
        self._chosen: str | None = None
        self._counts: defaultdict[str, int] = defaultdict(int)
        self._imbalances = 0.0
        self._chunks = 0
        self.recorder = HistoryRecorder()
        # In the calls that have ended, and when the present one began, if there is one.
        self.seconds = self.since_s = 0.0
        self.bill: Callable[[], EnergyUsage] = EnergyUsage
        # If set, it is told of the work of each call.
        self.on_work: Callable[[Effort], object] | None = None

    def stats(self, name: str) -> LoopStats:
        calls = sum(self._counts.values())
        imbalance = self._imbalances / max(calls, 1)
        totals = calls, self.seconds, self._chunks, imbalance, dict(self._counts), self._chosen
        return LoopStats(name, self._schedule.name, *totals, **vars(self.bill()))

    def lessons(self) -> list[LoopProfile]:
        """What it has learned itself."""
        return [
            LoopProfile(self._schedule.name, n, workers, memory)
            for (n, workers), learner in self._learners.items()
            if (memory := learner.memory())
        ][-MAX_PROFILES:]

    def choose(self, n: int, team: Sequence[Hashable]) -> Technique | None:
        """None: run in the caller. `team` names the workers' seats, to show when they change."""
        if team is not self._team and team != self._team:
            self._team, self._techniques, self._costs = team, {}, None
            self._n, self._stint = 0, None
        if n != self._n:
            self._n, self._workers = n, len(team)
            if self.learns and (learner := self._learner_for(n, len(team))) is not self._selector:
                self._selector, self._stint = learner, None
        if self._stint is None:
            self._ask_selector()
        return self._technique

    def dispatcher(self, technique: Technique, workers: Sequence[int], now_s: float) -> Dispatcher:
        cutter = Chunker(technique, self._n, len(workers), self.limits)
        return Dispatcher(cutter, workers, self._outlook, now_s)

    def on_parallel(self, dispatcher: Dispatcher, seconds: float, away_s: float) -> None:
        """The chosen technique has run. For `away_s` of that, nothing was being dispatched."""
        chunks, imbalance = dispatcher.cutter.issued, dispatcher.imbalance()
        self._count(self._pending, seconds, chunks)
        self._imbalances += imbalance
        if self.recorder.add(self._pending, self._n, self._workers, seconds):
            self.recorder.add_chunks(self._team, dispatcher.spans(), seconds)
        if self.on_work is not None:
            self._tell_of_work(dispatcher, seconds)
        assert self._stint is not None
        is_over = self._stint.add(seconds / self._n, seconds)
        handling_s = max(0.0, seconds - away_s) / chunks
        if self._costs is not None and (is_over or self._costs.updates < EAGER_MAPS):
            self._costs.learn(self._n, dispatcher.timings)
            # It falls at once and rises slowly, since a delay only ever adds to it.
            self._costs.handling_s = min(handling_s, 1.1 * self._costs.handling_s or math.inf)
        if is_over:
            self._learn(dispatcher.computing_s, chunks, imbalance, handling_s)

    def on_serial(self, n: int, seconds: float, chunks: int, was_chosen: bool = True) -> None:
        """It has run in the caller: by the selector's choice, or because there was none."""
        self._count(SERIAL, seconds, chunks)
        self.recorder.add(SERIAL, n, self._workers if was_chosen else 1, seconds)
        if self.on_work is not None:
            self.on_work(Effort(n, seconds, {"caller": seconds}, self._is_trying()))
        if was_chosen and self._stint is not None and self._stint.add(seconds / self._n, seconds):
            self._learn(seconds, chunks, 0.0, 0.0)

    def rescale(self, ratio_of: Callable[[Hashable], float]) -> None:
        """The workers' speeds have just been multiplied by these ratios."""
        ratios = [ratio_of(place) for place in self._team]
        if self._costs:
            self._costs.rescale(ratios)
        for technique in self._techniques.values():
            if isinstance(technique, Awf):
                technique.rescale(ratios)
        for learner in self._learners.values():
            learner.on_new_speeds()
        if self.learns:
            self._stint = None

    def _is_trying(self) -> bool:
        return isinstance(self._selector, Learner) and self._selector.is_trying()

    def _tell_of_work(self, dispatcher: Dispatcher, seconds: float) -> None:
        busy_s = dict.fromkeys(self._team, 0.0)
        for timing in dispatcher.timings:
            busy_s[self._team[timing.worker]] += timing.computing_s
        assert self.on_work
        self.on_work(Effort(self._n, seconds, busy_s, self._is_trying()))

    def _count(self, technique: str, seconds: float, chunks: int) -> None:
        self._chosen = technique
        self._counts[technique] += 1
        self.seconds, self.since_s = self.seconds + seconds, 0.0
        self._chunks += chunks

    def _ask_selector(self) -> None:
        assert self._selector
        choice = self._selector.choose()
        if isinstance(choice, Technique):
            self._pending, self._technique = type(choice).__name__, choice
        elif choice == SERIAL and self.may_use_caller:
            self._pending, self._technique = choice, None
        else:
            if choice not in self._techniques:
                self._techniques[choice] = self._make(choice)
            self._pending, self._technique = choice, self._techniques[choice]
        self._stint = self._selector.stint() if isinstance(self._selector, _OURS) else TrialWindow()

    def _learn(self, computing_s: float, chunks: int, imbalance: float, handling_s: float) -> None:
        assert self._selector
        stint, self._stint = self._stint, None
        assert stint
        seconds = stint.iteration_s * self._n
        run = self._pending, self._n, self._workers, seconds, computing_s, chunks
        self._selector.learn(Run(*run, stint.spent_s, imbalance, handling_s, stint.calls))

    def _cost_map(self) -> CostMap:
        self._costs = self._costs or CostMap(self._n, self._workers)
        return self._costs

    def _learner_for(self, n: int, workers: int) -> Learner:
        key = lessons.size_class(n), lessons.worker_class(workers)
        if key not in self._learners:
            name = self._schedule.name
            learner: Learner
            if name == "auto":
                learner = Auto(self.may_use_caller, self._costs is not None, self.has_deadline)
            else:
                given = self._schedule.given
                learner = TdSelector(THESIS_TECHNIQUES, self._rng, name == "sarsa", **given)
            known = lessons.merge(self.recalled, self.lessons())
            memory, is_borrowed = lessons.nearest(known, name, *key)
            if memory:
                learner.recall(memory, is_borrowed)
            self._learners[key] = learner
        return self._learners[key]

    def _make(self, name: str) -> Technique:
        if self.learns and name == "survey":
            self._cost_map()
            return Survey()
        if self.learns and name.startswith("paced-"):
            return Paced(self._cost_map(), int(name.removeprefix("paced-")) / 100)
        if name == SERIAL:
            raise InputError('the selector chose "serial", which isolate or a timeout rules out')
        schedule = self._schedule if name == self._schedule.name else Schedule.parse(name)
        if schedule.name in SELECTORS:
            raise InputError(f"the selector chose {name}; it must choose a technique")
        if len(weights := schedule.given.get("weights", ())) not in (0, self._workers):
            # Workers have come or gone since, so their speeds are measured instead.
            if self._counts:
                return Schedule(name, {}).technique()
            raise InputError(
                f"wf has {len(weights)} weights; give one to each of {self._workers} workers"
            )
        return schedule.technique()
