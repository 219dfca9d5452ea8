"""Picks the technique for each call of one loop, and learns from the result. It does no I/O.

Before a call, `Autotuner.choose` gives the technique. Afterwards, `on_parallel` or `on_serial`
takes the timing. Asking a selector costs microseconds, so its choice stands for a trial window of
one or more calls, and it learns when that window ends. A learning schedule has one selector for
each class of loop size and worker count, which starts from the profiles of the nearest classes.

`_autotuner.pyi` documents the methods.
"""

cimport cython
from libc.math cimport INFINITY

from joulepace.pool.scheduling._chunker cimport Chunker
from joulepace.pool.scheduling._observer cimport new_record

from joulepace.common.errors import InputError
from joulepace.learning import profiles
from joulepace.pool.scheduling._observer import CALLER_LABEL
from joulepace.pool.scheduling.schedule import Schedule
from joulepace.pool.scheduling.selectors import SELECTORS, base as selectors
from joulepace.pool.scheduling.selectors.auto import Auto
from joulepace.pool.scheduling.selectors.base import FixedSelector, Learner, Run, Selector
from joulepace.pool.scheduling.selectors.td_learning import TdSelector
from joulepace.pool.scheduling.selectors.trial_window import TrialWindow
from joulepace.pool.scheduling.techniques import THESIS_TECHNIQUES
from joulepace.pool.scheduling.techniques._feedback import CostMap, Paced, Survey
from joulepace.pool.scheduling.techniques._sizers import Awf
from joulepace.pool.scheduling.techniques.base import Technique

cdef enum:
    # The cost map learns from each of this many first calls, and later only as a window ends.
    EAGER_COST_UPDATES = 10
    # A fixed schedule has one window, which never ends, so only this many calls are kept.
    MAX_TIMED_CALLS = 1000

cdef object SERIAL = selectors.SERIAL, CALLER_ALONE = (CALLER_LABEL,)


@cython.final
cdef class WindowTimes:
    """The times of the calls in one trial window."""

    def __cinit__(self, double max_calls, double max_s):
        self._max_calls = max_calls
        self._max_s = max_s
        self._iterations_s = []

    cdef bint add(self, CallRecord call) except -1:
        """Count a call, and return whether the window is over."""
        if self.calls < MAX_TIMED_CALLS:
            self._iterations_s.append(call.seconds / call.n)
        self.calls += 1
        self.spent_s += call.seconds
        return self.calls >= self._max_calls or self.spent_s >= self._max_s

    cdef double median_iteration_s(self) except -1:
        """Return the median, since a long window meets stalls that a short trial mostly escapes."""
        # The first call wakes workers and warms caches, so it counts only if it is alone.
        times_s = sorted(self._iterations_s[1:] or self._iterations_s)
        return (times_s[len(times_s) // 2] + times_s[(len(times_s) - 1) // 2]) / 2


@cython.final
cdef class Autotuner:
    def __init__(
        self,
        schedule,
        limits,
        may_use_caller,
        rng,
        *,
        is_map=False,
        has_deadline=False,
        uses_threads=False,
        load_profiles=tuple,
    ):
        self.limits = limits
        self.may_use_caller = may_use_caller
        self._may_be_serial = may_use_caller and not is_map
        self._is_map = is_map
        self._rng = rng
        self._has_deadline = has_deadline
        self._uses_threads = uses_threads
        self._schedule, self._selector = parse_schedule(schedule)
        self.schedule_name = self._schedule.name
        self.learns = self._selector is None
        self._saved_profiles = load_profiles() if self.learns else ()
        self._learners = {}
        self._estimate = CostEstimate(patience_s=INFINITY if is_map else 0.0)
        self._labels = ()
        self._techniques = {}

    @property
    def iteration_s(self):
        return self._estimate.iteration_s

    def for_nodes(self):
        min_chunk = self.limits.min_chunk
        is_flexible = min_chunk == 1 or (min_chunk != "expert" and self.limits.max_chunk is None)
        if self.schedule_name != "auto" or self._is_map or not is_flexible:
            return None
        return Autotuner("auto", type(self.limits)(min_chunk), False, self._rng)

    def profiles(self):
        learned = []
        for (n, workers), learner in self._learners.items():
            values = learner.profile_values()
            if values:
                learned.append(profiles.LoopProfile(self.schedule_name, n, workers, values))
        return learned[-profiles.MAX_PROFILES :]

    cpdef choose(self, long long n, labels):
        if labels is not self._labels and labels != self._labels:
            self._labels = labels
            self._techniques = {}
            self._costs = self._window = None
            self._n = self._eager_cost_updates_left = 0
        if n != self._n:
            self._n = n
            learner = self._learner_for(n, len(labels)) if self.learns else self._selector
            if learner is not self._selector:
                self._selector = learner
                self._window = None
        if self._window is None:
            self._ask_selector()
        return self._technique

    cpdef Dispatcher dispatcher(self, technique, workers, double now_s):
        chunker = Chunker.__new__(Chunker, technique, self._n, len(workers), self.limits)
        return Dispatcher.__new__(Dispatcher, chunker, workers, self._estimate, now_s)

    cpdef CallRecord on_parallel(self, FinishedChunks chunks, double seconds, double away_s):
        cdef CallRecord call = new_record(
            self.technique_name, self._n, self._labels, seconds, chunks.count()
        )
        call.imbalance = chunks.imbalance()
        call.is_trial = self.is_trial
        call.finished_chunks = chunks
        self._has_run = True
        cdef bint is_window_over = self._window is not None and self._window.add(call)
        cdef double handling_s = max(0.0, seconds - away_s) / call.chunks
        if self._costs is not None and (is_window_over or self._eager_cost_updates_left > 0):
            self._eager_cost_updates_left -= 1
            if not chunks.is_abridged:
                self._costs.learn(self._n, chunks.timings)
            self._costs.learn_handling(handling_s)
        if is_window_over:
            self._end_window(call, chunks.computing_s, handling_s)
        return call

    cpdef CallRecord on_serial(
        self, long long n, double seconds, long long chunks, bint was_chosen=True
    ):
        self._has_run = True
        if not was_chosen:
            return new_record(SERIAL, n, CALLER_ALONE, seconds, chunks)
        cdef CallRecord call = new_record(SERIAL, n, self._labels, seconds, chunks)
        call.is_trial = self.is_trial
        if self._window is not None and self._window.add(call):
            self._end_window(call, seconds, 0.0)
        return call

    def rescale(self, ratio_of):
        ratios = [ratio_of(label) for label in self._labels]
        if self._costs is not None:
            self._costs.rescale(ratios)
        for technique in self._techniques.values():
            if isinstance(technique, Awf):
                technique.rescale(ratios)
        for learner in self._learners.values():
            learner.on_new_speeds()
        if self.learns:
            self._window = None

    cdef _ask_selector(self):
        selector = self._selector
        choice = selector.choose()
        if isinstance(choice, Technique):
            self._technique = choice
        elif choice == SERIAL and self.may_use_caller:
            self._technique = None
        else:
            if choice not in self._techniques:
                self._techniques[choice] = self._create_technique(choice)
            self._technique = self._techniques[choice]
        self.technique_name = choice if isinstance(choice, str) else type(choice).__name__
        self.is_trial = isinstance(selector, Learner) and selector.is_trying()
        is_ours = isinstance(selector, (Learner, FixedSelector))
        window = selector.trial_window() if is_ours else TrialWindow()
        self._window = WindowTimes(window.max_calls, window.max_s)

    cdef _end_window(self, CallRecord call, double computing_s, double handling_s):
        cdef WindowTimes window = self._window
        self._window = None
        run = Run(
            technique=call.technique,
            n=call.n,
            workers=len(call.labels),
            seconds=window.median_iteration_s() * call.n,
            computing_s=computing_s,
            chunks=call.chunks,
            spent_s=window.spent_s,
            imbalance=call.imbalance,
            handling_s=handling_s,
            calls=window.calls,
        )
        self._selector.learn(run)

    cdef _learner_for(self, n, workers):
        key = profiles.size_class(n), profiles.worker_class(workers)
        if key not in self._learners:
            learner = self._create_learner()
            known = profiles.merge(self._saved_profiles, self.profiles())
            values, is_borrowed = profiles.nearest(known, self.schedule_name, *key)
            if values:
                learner.recall(values, is_borrowed)
            self._learners[key] = learner
        return self._learners[key]

    cdef _create_learner(self):
        if self.schedule_name == "auto":
            is_surveyed = self._costs is not None
            return Auto(self._may_be_serial, is_surveyed, self._has_deadline, self._uses_threads)
        on_policy = self.schedule_name == "sarsa"
        return TdSelector(THESIS_TECHNIQUES, self._rng, on_policy, **self._schedule.parameters)

    cdef _create_technique(self, name):
        workers = len(self._labels)
        if self.learns and (name == "survey" or name.startswith("paced-")):
            # A survey has no use for the cost map, but it is what fills the map in.
            if self._costs is None:
                self._costs = CostMap(self._n, workers)
                self._eager_cost_updates_left = EAGER_COST_UPDATES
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


cdef tuple parse_schedule(schedule):
    """Return a schedule with its one selector, or with None if its selectors are learners."""
    if isinstance(schedule, Selector):
        return Schedule(type(schedule).__name__, {}), schedule
    if isinstance(schedule, Technique):
        return Schedule(type(schedule).__name__, {}), FixedSelector(schedule)
    parsed = Schedule.parse(schedule)
    return parsed, None if parsed.name in SELECTORS else FixedSelector(parsed.name)
