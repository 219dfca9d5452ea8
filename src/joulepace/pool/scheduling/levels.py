"""Chooses whether a loop is scheduled in one level or in two. It does no I/O.

In two levels the dispatcher gives chunks to nodes, and each node shares them among its workers.
That spares the dispatcher, and costs some balance, so the two are raced against each other.
"""

from collections import deque

# Fewer workers than this never keep a dispatcher busy for long.
MIN_WORKERS = 16
# In one level, each worker costs the dispatcher about this much in a call.
DISPATCH_S_PER_WORKER = 100e-6
# Two levels are considered only if that comes to this share of a call.
MIN_DISPATCH_SHARE = 0.01
# A level is judged by the best of this many calls, since its first ones are spent on learning.
JUDGED_CALLS = 4
# The first call also sends the program, so one level gets this many before two are tried.
FIRST_CALLS = 3
# Trying the slower level again may waste this share of the loop's time.
REGRET_SHARE = 0.005


class LevelChooser:
    """Runs the level that has been faster, and now and then the other."""

    def __init__(self) -> None:
        # For one level and for two, these have the latest calls' seconds for each iteration.
        self._times_s = {
            False: deque[float](maxlen=JUDGED_CALLS),
            True: deque[float](maxlen=JUDGED_CALLS),
        }
        self._is_two = False
        self._trial_calls_left = 0
        self._since_trial_s = 0.0
        self._one_level_calls_left = FIRST_CALLS

    def choose(self, n: int, workers: int, iteration_s: float) -> bool:
        """Tell whether to use two levels, given the time of an iteration on one worker."""
        ideal_s = n * iteration_s / workers
        if (
            self._one_level_calls_left
            or workers * DISPATCH_S_PER_WORKER < MIN_DISPATCH_SHARE * ideal_s
        ):
            return False
        if not self._trial_calls_left:
            one_s, two_s = (n * min(times_s, default=0.0) for times_s in self._times_s.values())
            self._is_two = two_s < one_s
            regret_s = JUDGED_CALLS * abs(one_s - two_s)
            if not two_s:
                self._trial_calls_left = JUDGED_CALLS
            elif self._since_trial_s > max(
                regret_s / REGRET_SHARE, 10 * JUDGED_CALLS * min(one_s, two_s)
            ):
                self._is_two = not self._is_two
                self._trial_calls_left = JUDGED_CALLS
                self._since_trial_s = 0.0
        return self._is_two

    def on_call(self, is_two: bool, n: int, seconds: float) -> None:
        """Learn from a call that has ended well."""
        self._times_s[is_two].append(max(seconds, 1e-9) / n)
        self._since_trial_s += seconds
        self._trial_calls_left = max(self._trial_calls_left - 1, 0)
        self._one_level_calls_left = max(self._one_level_calls_left - 1, 0)

    def require_one_level(self) -> None:
        """Use one level until a call has ended well, as only that recovers from a lost worker."""
        self._one_level_calls_left = 1
