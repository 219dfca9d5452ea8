"""Decides when a policy must hand the nodes back to their governor. It does no I/O."""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

# The policy is judged on its latest intervals: a few to be quick, and many to see a steady excess.
WINDOWS = (30, 300)
# The governor's record is this many of its latest intervals.
RECORD_INTERVALS = 1000
# One surge can cost up to three intervals, whoever governs.
MIN_MISSES = 4
# The policy may always miss this share, since no record can show that the governor never would.
MIN_ALLOWED_SHARE = 0.005
# It hands back when chance alone would give so many misses less often than this.
SIGNIFICANCE = 0.001
# The governor does no better once it has missed so many, at this much of the policy's rate.
MIN_GOVERNOR_MISSES = 3
NO_BETTER_FACTOR = 0.75
# Each wait is twice the one before, within these numbers of intervals.
FIRST_WAIT_INTERVALS = 30
MAX_WAIT_INTERVALS = 960


class HandBack(NamedTuple):
    """This says why the nodes were handed back, and until when at the latest."""

    misses: int
    # These are counted from the first of the misses.
    intervals: int
    wait_s: float
    until_s: float


class _GrowingWait:
    """This wait doubles each time that it is taken, until it is reset."""

    def __init__(self, interval_s: float) -> None:
        self._interval_s = interval_s
        self._intervals = FIRST_WAIT_INTERVALS

    @property
    def next_s(self) -> float:
        return self._intervals * self._interval_s

    def grow(self) -> None:
        self._intervals = min(2 * self._intervals, MAX_WAIT_INTERVALS)

    def reset(self) -> None:
        self._intervals = FIRST_WAIT_INTERVALS


class SafetyNet:
    """The safety net hands the nodes back while the policy misses more often than their governor.

    The governor's record comes from watched time and a trial's baseline. Without one it is taken
    to be perfect, so that persistent misses hand the nodes back to find out. A hand-back ends:

    - When its wait is over. If the policy fails again soon, the next wait is twice as long.
    - As soon as the governor does no better, as in an overload or an outage. The policy may then
      miss as often as the governor just did, for a time that doubles likewise. Those misses stay
      out of the record, or one outage would excuse the policy for good.
    """

    def __init__(self, interval_s: float, governor_misses: Iterable[bool] = ()) -> None:
        """Start from the governor's record: whether each of its intervals missed, oldest first."""
        self.hand_back: HandBack | None = None
        self._record = deque(governor_misses, RECORD_INTERVALS)
        self._policy_misses: deque[bool] = deque(maxlen=max(WINDOWS))
        self._misses_since_hand_back: list[bool] = []
        self._wait = _GrowingWait(interval_s)
        self._excuse = _GrowingWait(interval_s)
        self._excused_share = 0.0
        self._excused_until_s = math.inf

    def on_time(self, now_s: float) -> None:
        """End a hand-back or an excuse whose time is over."""
        if self.hand_back and now_s >= self.hand_back.until_s:
            self.hand_back = None
            self._wait.grow()
        if now_s >= self._excused_until_s:
            self._excused_share = 0.0
            self._excused_until_s = math.inf
            self._policy_misses.clear()

    def on_policy_interval(self, missed: bool, now_s: float) -> None:
        """Count an interval that the policy ran, and hand back if it has missed too many."""
        self._policy_misses.append(missed)
        if not missed:
            if len(self._policy_misses) == max(WINDOWS) and not self._excused_share:
                self._wait.reset()
                self._excuse.reset()
            return
        # The extra interval keeps a short record of nothing but misses from allowing everything.
        recorded_share = self._record.count(True) / (len(self._record) + 1)
        allowed_share = max(MIN_ALLOWED_SHARE, recorded_share, self._excused_share)
        for window in WINDOWS:
            latest = list(self._policy_misses)[-window:]
            if _is_too_many(latest, allowed_share):
                wait_s = self._wait.next_s
                intervals = len(latest) - latest.index(True)
                self.hand_back = HandBack(latest.count(True), intervals, wait_s, now_s + wait_s)
                self._policy_misses.clear()
                self._misses_since_hand_back = []
                return

    def on_baseline_interval(self, missed: bool) -> None:
        """Add an interval of watched time, or of a trial's baseline, to the governor's record."""
        self._record.append(missed)

    def on_handed_back_interval(self, missed: bool, now_s: float) -> None:
        """Count an interval of a hand-back, and end that if the governor does no better."""
        if self.hand_back is None:
            return
        self._misses_since_hand_back.append(missed)
        misses = self._misses_since_hand_back.count(True)
        share = misses / len(self._misses_since_hand_back)
        policy_share = self.hand_back.misses / self.hand_back.intervals
        if misses >= MIN_GOVERNOR_MISSES and share >= NO_BETTER_FACTOR * policy_share:
            self.hand_back = None
            self._excused_share = share
            self._excused_until_s = now_s + self._excuse.next_s
            self._excuse.grow()


def _is_too_many(outcomes: Sequence[bool], allowed_share: float) -> bool:
    """Return whether the misses are too many for chance, by the binomial distribution."""
    count = len(outcomes)
    misses = outcomes.count(True)
    if misses < MIN_MISSES:
        return False
    chance_of_fewer = sum(
        math.comb(count, fewer) * allowed_share**fewer * (1 - allowed_share) ** (count - fewer)
        for fewer in range(misses)
    )
    return 1 - chance_of_fewer < SIGNIFICANCE
