"""How long a selector's choice stands."""

import math

# A fixed schedule has one stint, which never ends.
MOST_TIMED = 1000


class TrialWindow:
    """Calls in a row under one choice, which count as one run. It ends at either limit."""

    def __init__(self, most_calls: float = 1, most_s: float = math.inf) -> None:
        self._most_calls, self._most_s = most_calls, most_s
        self.calls = 0
        self.spent_s = 0.0
        self._iterations_s: list[float] = []

    @property
    def iteration_s(self) -> float:
        """Without the first call if there are others, since it wakes workers and warms caches.

        The median, since a long stint meets stalls that a trial of a few calls mostly escapes.
        """
        times_s = sorted(self._iterations_s[1:] or self._iterations_s)
        return (times_s[len(times_s) // 2] + times_s[(len(times_s) - 1) // 2]) / 2

    def add(self, iteration_s: float, seconds: float) -> bool:
        """Returns whether it is over."""
        if self.calls < MOST_TIMED:
            self._iterations_s.append(iteration_s)
        self.calls += 1
        self.spent_s += seconds
        return self.calls >= self._most_calls or self.spent_s >= self._most_s
