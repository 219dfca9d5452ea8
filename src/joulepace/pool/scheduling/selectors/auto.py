"""Implements `auto`, the default schedule, which treats the choice of technique as a bandit."""

import math
from collections import deque
from collections.abc import Mapping
from statistics import median

from joulepace.pool.scheduling.selectors.base import SERIAL, Learner, Run
from joulepace.pool.scheduling.selectors.trial_window import TrialWindow
from joulepace.pool.scheduling.techniques.base import MIN_TIME_S

# These are in order, from the technique that makes the fewest chunks to that which makes the most.
PARALLEL_CHOICES = ("static", "paced-100", "paced-80", "paced-50", "paced-30", "ss")
CHOICES = (SERIAL, *PARALLEL_CHOICES)
SURVEY = "survey"
FIRST_INCUMBENT = "paced-50"
# With less work than this for each worker, a second chunk usually costs more than it balances.
BRIEF_WORK_S = 0.0005
FIRST_INCUMBENT_IF_BRIEF = "paced-100"
# Under a deadline, the rare slow call counts. These techniques keep little work in reserve for a
# worker that is held up, so this much is added to their log times.
DEADLINE_PENALTIES = {"static": 0.15, "paced-100": 0.15, "paced-80": 0.08}
# The trials of one challenger may waste this share of the loop's time, and more after a drift.
REGRET_SHARE = 0.002
REGRET_SHARE_AFTER_DRIFT = 0.005
# A trial is postponed if a lower bound shows the challenger to be slower by this share.
MAX_BOUND_EXCESS = 0.2
# Threads may slow each other down, which the bound does not know, so it then postpones far less.
REGRET_SHARE_OF_THREADS_BOUND = 0.1
# A challenger must lead by at least this much in log time to become the incumbent.
MIN_LEAD = 0.005
# A change of the incumbent's log time must be larger than this to count as a drift.
MIN_DRIFT = 0.3
# A challenger is judged by at most this many of its latest trials.
MAX_TRIALS = 9
# Quick calls are judged several at a time, since one says little and judging takes microseconds.
WINDOW_S = 0.002
MAX_TRIAL_CALLS = 4
MAX_INCUMBENT_CALLS = 200
# A well-known incumbent gets this longer window if several of its calls fit into the usual one.
LONG_WINDOW_S = 0.008


class _Challenger:
    """Holds the latest trials of a choice that is not the incumbent, and when its next is due."""

    def __init__(self) -> None:
        # A gap is ln(the challenger's time / the incumbent's), so a negative one is a win.
        self.gaps: deque[float] = deque(maxlen=MAX_TRIALS)
        # These times are on the loop's own clock. The second applies if the loop drifts.
        self.due_s = 0.0
        self._due_after_drift_s = 0.0
        # A lower bound can be wrong, so it may postpone each trial only once.
        self.was_postponed_by_bound = False

    def add_gap(self, gap: float) -> None:
        self.gaps.append(gap)
        self.was_postponed_by_bound = False

    def rebase(self, incumbents_gap: float) -> None:
        """Measure the gaps from a new incumbent, which had this gap to the old one."""
        self.gaps = deque((gap - incumbents_gap for gap in self.gaps), MAX_TRIALS)

    def schedule(self, due_s: float, due_after_drift_s: float) -> None:
        self.due_s = due_s
        self._due_after_drift_s = due_after_drift_s

    def postpone_by_bound(self, due_s: float) -> None:
        self.due_s = due_s
        self.was_postponed_by_bound = True

    def on_drift(self) -> None:
        """Forget the trials so far, and bring the next one forward."""
        self.gaps.clear()
        self.due_s = min(self.due_s, self._due_after_drift_s)
        self.was_postponed_by_bound = False


class Auto(Learner):
    """Runs the best technique so far, the incumbent, and now and then tries a challenger.

    A trial of a slow technique wastes the user's time, so each challenger is tried only as often as
    keeps its regret to a small share of the loop's time. Only a serial run and the incumbent's
    neighbours in `PARALLEL_CHOICES` are tried. A trial is compared with the incumbent's calls just
    before it, so that a loop which slowly grows does not make the earlier trials look better.

    For each trial window it is in one of three states:

        surveying   The first call runs `survey`, which fills in the cost map. Exploiting follows.
        exploiting  The incumbent runs. Its times give the level, the noise and any drift, which
                    voids all earlier trials. When a challenger is due, trying follows.
        trying      A challenger runs. It becomes the incumbent if it leads by more than the noise
                    explains, and otherwise its next trial is scheduled. Exploiting follows.

    A log time is ln(seconds for each iteration), and the level is the incumbent's median log time.
    """

    def __init__(
        self,
        may_be_serial: bool,
        is_surveyed: bool = False,
        has_deadline: bool = False,
        uses_threads: bool = False,
    ) -> None:
        """Skip the survey if `is_surveyed`, which says that the loop has a cost map already."""
        self._penalties = DEADLINE_PENALTIES if has_deadline else {}
        self._uses_threads = uses_threads
        self._incumbent = FIRST_INCUMBENT
        choices = CHOICES if may_be_serial else PARALLEL_CHOICES
        self._challengers = {name: _Challenger() for name in choices if name != self._incumbent}
        self._choice = self._incumbent if is_surveyed else SURVEY
        # These are the incumbent's latest log times, and the sizes of the changes between them.
        self._log_times: deque[float] = deque(maxlen=5)
        self._changes: deque[float] = deque(maxlen=15)
        # A drift is measured from this level. It is None until enough calls have been timed.
        self._reference_level: float | None = None
        # This clock counts only the time of the loop's own calls.
        self._clock_s = 0.0
        self._next_trial_due_s = 0.0
        self._last_call_s = 0.0
        self._parallel_runs: deque[Run] = deque(maxlen=5)

    def choose(self) -> str:
        return self._choice

    def trial_window(self) -> TrialWindow:
        if self._choice == self._incumbent and len(self._changes) > 4:
            is_quick = self._last_call_s < WINDOW_S / 2
            return TrialWindow(MAX_INCUMBENT_CALLS, LONG_WINDOW_S if is_quick else WINDOW_S)
        return TrialWindow(1 if self._choice == SURVEY else MAX_TRIAL_CALLS, WINDOW_S)

    def is_trying(self) -> bool:
        return self._choice != self._incumbent

    def on_new_speeds(self) -> None:
        self._log_times.clear()
        self._reference_level = None
        if self._choice != SURVEY:
            self._choice = self._incumbent

    def learn(self, run: Run) -> None:
        name = self._choice
        if name == SURVEY and run.computing_s < BRIEF_WORK_S * run.workers:
            self._start_as_brief_loop()
        self._choice = self._incumbent
        self._clock_s += run.spent_s
        self._last_call_s = run.seconds
        log_time = math.log(max(run.seconds, MIN_TIME_S) / run.n)
        if name != SERIAL:
            self._parallel_runs.append(run)
        if name in self._challengers:
            self._judge_trial(name, log_time - self._level() + self._relative_penalty(name), run)
        elif name == self._incumbent:
            self._track_incumbent(log_time)
            is_trial_due = self._clock_s >= self._next_trial_due_s
            # In the middle of a drift, a trial would have nothing to be compared with.
            if is_trial_due and not self._is_drift(log_time - self._level()):
                self._choice = self._pick_challenger(run) or name

    def profile_values(self) -> dict[str, float]:
        """Return the gap of each choice that was tried, without its penalty, and the level."""
        values = {
            name: median(challenger.gaps) - self._relative_penalty(name)
            for name, challenger in self._challengers.items()
            if challenger.gaps
        }
        if not values:
            return {}
        values[self._incumbent] = 0.0
        if self._log_times:
            values["level"] = self._level()
        return values

    def recall(self, values: Mapping[str, float], is_borrowed: bool) -> None:
        self._challengers[self._incumbent] = _Challenger()
        gaps = {
            name: values[name] + self._penalties.get(name, 0.0)
            for name in self._challengers
            if name in values
        }
        if is_borrowed:
            # A serial run can be very slow at another size, so it must win a trial at this one.
            gaps.pop(SERIAL, None)
        best = min(gaps, key=gaps.__getitem__, default=self._incumbent)
        for name, gap in gaps.items():
            self._challengers[name].add_gap(gap - gaps[best])
        del self._challengers[best]
        self._incumbent = best
        self._reference_level = values.get("level")
        # Only the paced techniques need the cost map that a survey fills in.
        if self._choice != SURVEY or not best.startswith("paced"):
            self._choice = best

    def _level(self) -> float:
        return median(self._log_times)

    def _noise(self) -> float:
        """Estimate the standard deviation of a gap, by a median that ignores spikes and trends."""
        return 1.3 * median(self._changes) if len(self._changes) > 2 else 0.05

    def _relative_penalty(self, name: str) -> float:
        return self._penalties.get(name, 0.0) - self._penalties.get(self._incumbent, 0.0)

    def _start_as_brief_loop(self) -> None:
        has_trials = any(challenger.gaps for challenger in self._challengers.values())
        if self._incumbent == FIRST_INCUMBENT and not has_trials:
            self._incumbent = FIRST_INCUMBENT_IF_BRIEF
            self._challengers[FIRST_INCUMBENT] = self._challengers.pop(FIRST_INCUMBENT_IF_BRIEF)

    def _is_drift(self, change: float) -> bool:
        return abs(change) > MIN_DRIFT and abs(change) > 3 * self._noise()

    def _track_incumbent(self, log_time: float) -> None:
        """Add one of the incumbent's log times, and void all trials if its level has drifted."""
        log_times = self._log_times
        if log_times:
            self._changes.append(abs(log_time - log_times[-1]))
        log_times.append(log_time)
        if len(log_times) <= 2:
            return
        if self._reference_level is None:
            self._reference_level = self._level()
        elif abs(log_time - self._reference_level) > MIN_DRIFT:
            level = self._level()
            if self._is_drift(level - self._reference_level):
                self._reference_level = level
                self._next_trial_due_s = 0.0
                for challenger in self._challengers.values():
                    challenger.on_drift()

    def _pick_challenger(self, run: Run) -> str | None:
        """Return a challenger whose trial is due, or else note when the next one will be."""
        incumbent_s = math.exp(self._level()) * run.n
        # A loop that is best run serially can afford only a few chunks.
        centre = "paced-100" if self._incumbent == SERIAL else self._incumbent
        index = PARALLEL_CHOICES.index(centre)
        names = (SERIAL, *PARALLEL_CHOICES[max(index - 1, 0) : index + 2])
        candidates = {name: self._challengers[name] for name in names if name in self._challengers}
        for name, challenger in candidates.items():
            if challenger.due_s > self._clock_s:
                continue
            if challenger.gaps and not challenger.due_s:
                # Its gap comes from a profile, and counts as a trial that has just been made.
                self._schedule_trial(challenger, incumbent_s)
                continue
            excess_s = self._lower_bound_s(name, run, incumbent_s) - incumbent_s
            if challenger.was_postponed_by_bound or excess_s < MAX_BOUND_EXCESS * incumbent_s:
                return name
            is_doubtful = self._uses_threads and name == SERIAL and not challenger.gaps
            share = REGRET_SHARE_OF_THREADS_BOUND if is_doubtful else REGRET_SHARE
            challenger.postpone_by_bound(self._clock_s + excess_s / share)
        self._next_trial_due_s = min(challenger.due_s for challenger in candidates.values())
        return None

    def _lower_bound_s(self, name: str, run: Run, incumbent_s: float) -> float:
        """Return a time that a call with this choice can hardly beat."""
        if not self._parallel_runs:
            return 0.0
        if name == SERIAL:
            return run.n * min(past.computing_s / past.n for past in self._parallel_runs)
        work_s = incumbent_s if run.technique == SERIAL else run.computing_s
        handling_s = min(past.handling_s for past in self._parallel_runs)
        chunks = {"static": min(run.n, run.workers), "ss": run.n}.get(name, 1)
        return max(work_s / run.workers + handling_s, chunks * handling_s)

    def _judge_trial(self, name: str, latest_gap: float, run: Run) -> None:
        """Promote the challenger that has just run, or else schedule its next trial."""
        challenger = self._challengers[name]
        challenger.add_gap(latest_gap)
        self._next_trial_due_s = 0.0
        gap = median(challenger.gaps)
        trials = len(challenger.gaps)
        # One trial must win by far, since the incumbent may just have had bad luck. After all
        # trials the better one wins, however slightly, as the incumbent may have won by luck.
        noise = max(self._noise(), (max(self._log_times) - min(self._log_times)) / 3)
        needed_lead = MIN_LEAD + 4.5 * noise * (trials**-0.5 - MAX_TRIALS**-0.5)
        if gap < -needed_lead:
            former_incumbent = self._incumbent
            self._promote(name, gap)
            self._schedule_trial(self._challengers[former_incumbent], run.seconds)
        else:
            warm_up_s = max(0.0, run.spent_s - run.calls * run.seconds) if run.calls > 1 else 0.0
            self._schedule_trial(challenger, math.exp(self._level()) * run.n * run.calls, warm_up_s)

    def _schedule_trial(
        self, challenger: _Challenger, incumbent_s: float, warm_up_s: float = 0.0
    ) -> None:
        """Set the time of a challenger's next trial, so that its regret stays within its share.

        The incumbent would take `incumbent_s` for the calls of one trial. A trial also loses
        `warm_up_s` in its first call, which wakes the workers.
        """
        gap = median(challenger.gaps)
        trials = len(challenger.gaps)
        # Only the certain part of the gap counts, or one lucky trial could keep a better one out.
        uncertainty = 1.5 * self._noise() / math.sqrt(trials)
        regret_s = math.expm1(min(max(gap - uncertainty, 0), 50)) * incumbent_s + warm_up_s
        if gap < 0 and trials < MAX_TRIALS:
            wait_s = 0.0
        else:
            # A first bad trial may have been noise, so the second comes sooner.
            wait_s = max(regret_s / REGRET_SHARE * min(1, trials / 3), 3 * trials * incumbent_s)
        challenger.schedule(
            self._clock_s + wait_s, self._clock_s + regret_s / REGRET_SHARE_AFTER_DRIFT
        )

    def _promote(self, name: str, gap: float) -> None:
        """Make a challenger the incumbent, and the incumbent a challenger."""
        level = self._level() - self._relative_penalty(name) + gap
        del self._challengers[name]
        self._challengers[self._incumbent] = _Challenger()
        self._challengers[self._incumbent].add_gap(0.0)
        for challenger in self._challengers.values():
            challenger.rebase(gap)
        self._incumbent = name
        self._choice = name
        self._log_times.clear()
        self._log_times.append(level)
        self._reference_level = None
