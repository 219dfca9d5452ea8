"""`auto`: keeps to a favourite, and tries its rivals as often as their cost allows.

A trial is compared with the favourite's calls just before it, so a loop that slowly grows does not
make the earlier trials look better.
"""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import median

from joulepace.pool.scheduling.selectors.base import SERIAL, Learner, Run
from joulepace.pool.scheduling.selectors.trial_window import TrialWindow
from joulepace.pool.scheduling.techniques.base import MIN_TIME_S

# From the fewest chunks to the most. The rivals are the favourite's neighbours, and the caller.
LADDER = ("static", "paced-100", "paced-80", "paced-50", "paced-30", "ss")
CHOICES = (SERIAL, *LADDER)
FIRST_FAVOURITE = "paced-50"
# With less work than this for each worker, a second chunk costs more than it balances, as a rule.
BRIEF_S, BRIEF_FAVOURITE = 0.0005, "paced-100"
# Under a deadline, the rare slow call counts. These keep little in reserve for a worker that is
# held up, so they must then win by this much, in ln(time).
HANDICAPS = {"static": 0.15, "paced-100": 0.15, "paced-80": 0.08}
# The share of the loop's time that the trials of one loser may waste: as a rule, and after a drift.
TRIAL_SHARE = 0.002
DRIFT_SHARE = 0.005
# A rival is not tried early if it is bound to be slower by this share.
HOPELESS = 0.2
# In ln(time): the least lead that is worth a switch, and the change that counts as a drift.
LEAD = 0.005
DRIFT = 0.3
TRIALS_KEPT = 9
# Quick calls are judged several at a time: one says little, and judging takes microseconds.
STINT_S = 0.002
TRIAL_CALLS = 4
FAVOURITE_CALLS = 200
# For a known favourite, of calls so quick that several fit in the shorter stint.
LONG_STINT_S = 0.008


@dataclass
class _Rival:
    # ln(its time / the favourite's) in its latest trials.
    gaps: deque[float] = field(default_factory=lambda: deque(maxlen=TRIALS_KEPT))
    # On a clock that counts the loop's own time: when it is next tried, and when after a drift.
    due_s: float = 0.0
    drift_due_s: float = 0.0
    # Whether its bound has already put it off once. A bound can be wrong, so once is all.
    excused: bool = False


class Auto(Learner):
    def __init__(
        self, may_be_serial: bool, is_surveyed: bool = False, has_deadline: bool = False
    ) -> None:
        self._handicaps = {name: HANDICAPS.get(name, 0.0) * has_deadline for name in CHOICES}
        self._rivals = {name: _Rival() for name in CHOICES if may_be_serial or name != SERIAL}
        self._favourite = FIRST_FAVOURITE
        del self._rivals[self._favourite]
        self._next = self._favourite if is_surveyed else "survey"
        # ln(seconds for each iteration) in the favourite's latest calls.
        self._recent: deque[float] = deque(maxlen=5)
        self._changes: deque[float] = deque(maxlen=15)
        self._anchor: float | None = None
        self._clock_s = self._due_s = self._last_s = 0.0
        self._parallel: deque[Run] = deque(maxlen=5)

    def choose(self) -> str:
        return self._next

    def trial_window(self) -> TrialWindow:
        if self._next == self._favourite and len(self._changes) > 4:
            return TrialWindow(
                FAVOURITE_CALLS, LONG_STINT_S if self._last_s < STINT_S / 2 else STINT_S
            )
        return TrialWindow(1 if self._next == "survey" else TRIAL_CALLS, STINT_S)

    def is_trying(self) -> bool:
        return self._next != self._favourite

    def on_new_speeds(self) -> None:
        self._recent.clear()
        self._anchor = None
        if self._next != "survey":
            self._next = self._favourite

    def learn(self, run: Run) -> None:
        if self._next == "survey" and run.computing_s < BRIEF_S * run.workers:
            self._begin_brief()
        name, self._next = self._next, self._favourite
        self._clock_s, self._last_s = self._clock_s + run.spent_s, run.seconds
        cost = math.log(max(run.seconds, MIN_TIME_S) / run.n)
        if name != SERIAL:
            self._parallel.append(run)
        if name in self._rivals:
            self._judge(name, cost - median(self._recent) + self._handicap(name), run)
        elif name == self._favourite:
            self._follow(cost)
            # In the middle of a change, a trial would have nothing to be compared with.
            if self._clock_s >= self._due_s and not self._is_far(cost - median(self._recent)):
                self._next = self._rival_to_try(run) or name

    def memory(self) -> dict[str, float]:
        gaps = {
            name: median(each.gaps) - self._handicap(name)
            for name, each in self._rivals.items()
            if each.gaps
        }
        level = {"level": median(self._recent)} if self._recent else {}
        return {**gaps, self._favourite: 0.0, **level} if gaps else {}

    def recall(self, memory: Mapping[str, float], is_borrowed: bool) -> None:
        memory = {key: value + self._handicaps.get(key, 0.0) for key, value in memory.items()}
        self._rivals[self._favourite] = _Rival()
        # Running alone can be very slow at another size, so that has to be earned afresh.
        known = [name for name in self._rivals if name in memory]
        known = [name for name in known if not (is_borrowed and name == SERIAL)]
        best = min(known, key=memory.__getitem__, default=self._favourite)
        for name in known:
            self._rivals[name].gaps.append(memory[name] - memory[best])
        del self._rivals[best]
        self._favourite, self._anchor = best, memory.get("level")
        if self._next != "survey" or not best.startswith("paced"):
            self._next = best

    @property
    def _noise(self) -> float:
        """Of one gap. From the changes between calls, whose median ignores spikes and trends."""
        return 1.3 * median(self._changes) if len(self._changes) > 2 else 0.05

    def _handicap(self, name: str) -> float:
        return self._handicaps[name] - self._handicaps[self._favourite]

    def _begin_brief(self) -> None:
        if self._favourite == FIRST_FAVOURITE and not any(r.gaps for r in self._rivals.values()):
            self._favourite = BRIEF_FAVOURITE
            self._rivals[FIRST_FAVOURITE] = self._rivals.pop(BRIEF_FAVOURITE)

    def _is_far(self, gap: float) -> bool:
        return abs(gap) > DRIFT and abs(gap) > 3 * self._noise

    def _follow(self, cost: float) -> None:
        recent = self._recent
        if recent:
            self._changes.append(abs(cost - recent[-1]))
        recent.append(cost)
        if self._anchor is None:
            self._anchor = median(recent) if len(recent) > 2 else None
        elif abs(cost - self._anchor) > DRIFT and len(recent) > 2:
            level = median(recent)
            if self._is_far(level - self._anchor):
                self._anchor, self._due_s = level, 0.0
                for rival in self._rivals.values():
                    rival.gaps.clear()
                    rival.due_s, rival.excused = min(rival.due_s, rival.drift_due_s), False

    def _rival_to_try(self, run: Run) -> str | None:
        level_s = math.exp(median(self._recent)) * run.n
        # A loop that is best left to the caller can afford few chunks at most.
        rung = LADDER.index("paced-100" if self._favourite == SERIAL else self._favourite)
        near = (SERIAL, *LADDER[max(rung - 1, 0) : rung + 2])
        rivals = {name: self._rivals[name] for name in near if name in self._rivals}
        for name, rival in rivals.items():
            if rival.due_s > self._clock_s:
                continue
            if rival.gaps and not rival.due_s:
                # Recalled, and not yet tried here.
                self._put_off(rival, level_s)
                continue
            excess_s = self._least_s(name, run, level_s) - level_s
            if rival.excused or excess_s < HOPELESS * level_s:
                return name
            rival.due_s, rival.excused = self._clock_s + excess_s / TRIAL_SHARE, True
        self._due_s = min(rival.due_s for rival in rivals.values())
        return None

    def _least_s(self, name: str, run: Run, level_s: float) -> float:
        """A time that this choice can hardly beat."""
        runs = self._parallel
        if not runs:
            return 0.0
        if name == SERIAL:
            return run.n * min(each.computing_s / each.n for each in runs)
        share_s = (level_s if run.technique == SERIAL else run.computing_s) / run.workers
        handling_s = min(each.handling_s for each in runs)
        chunks = {"static": min(run.n, run.workers), "ss": run.n}.get(name, 1)
        return max(share_s + handling_s, chunks * handling_s)

    def _judge(self, name: str, gap: float, run: Run) -> None:
        rival, level = self._rivals[name], median(self._recent)
        rival.gaps.append(gap)
        rival.excused, self._due_s = False, 0.0
        gap, trials = median(rival.gaps), len(rival.gaps)
        # One trial must win by far, since the favourite may just have had bad luck. After all
        # trials the better one wins, however slightly, as the favourite may owe its place to luck.
        noise = max(self._noise, (max(self._recent) - min(self._recent)) / 3)
        needed = LEAD + 4.5 * noise * (trials**-0.5 - TRIALS_KEPT**-0.5)
        if gap < -needed:
            self._crown(name, gap, level - self._handicap(name))
            self._put_off(self._rivals[list(self._rivals)[-1]], run.seconds)
        else:
            waking_s = max(0.0, run.spent_s - run.calls * run.seconds) if run.calls > 1 else 0.0
            self._put_off(rival, math.exp(level) * run.n * run.calls, waking_s)

    def _put_off(self, rival: _Rival, level_s: float, waking_s: float = 0.0) -> None:
        """`level_s` is the favourite's time for a trial's calls, and `waking_s` comes on top."""
        gap, trials = median(rival.gaps), len(rival.gaps)
        # Only as far as its loss is certain, or one lucky trial could crown a loser for good.
        doubt = 1.5 * self._noise / math.sqrt(trials)
        excess_s = math.expm1(min(max(gap - doubt, 0), 50)) * level_s + waking_s
        if gap < 0 and trials < TRIALS_KEPT:
            wait_s = 0.0
        else:
            # A first bad trial may have been noise, so the second comes sooner.
            wait_s = max(excess_s / TRIAL_SHARE * min(1, trials / 3), 3 * trials * level_s)
        rival.due_s = self._clock_s + wait_s
        rival.drift_due_s = self._clock_s + excess_s / DRIFT_SHARE

    def _crown(self, name: str, gap: float, level: float) -> None:
        del self._rivals[name]
        self._rivals[self._favourite] = _Rival()
        self._rivals[self._favourite].gaps.append(0.0)
        for rival in self._rivals.values():
            rival.gaps = deque((each - gap for each in rival.gaps), TRIALS_KEPT)
        self._favourite = self._next = name
        self._recent.clear()
        self._recent.append(level + gap)
        self._anchor = None
