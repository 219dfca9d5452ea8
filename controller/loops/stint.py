"""How long a selector's choice stands."""

import math


class Stint:
    """Calls in a row under one choice, which count as one run. It ends at either limit."""

    def __init__(self, most_calls: float = 1, most_s: float = math.inf) -> None:
        self._most_calls, self._most_s = most_calls, most_s
        self.calls = 0
        self._first_s = self._later_s = self.spent_s = 0.0

    @property
    def iteration_s(self) -> float:
        """Without the first call if there are others, since it wakes workers and warms caches."""
        return self._later_s / (self.calls - 1) if self.calls > 1 else self._first_s

    def add(self, iteration_s: float, seconds: float) -> bool:
        """Returns whether it is over."""
        if self.calls:
            self._later_s += iteration_s
        else:
            self._first_s = iteration_s
        self.calls += 1
        self.spent_s += seconds
        return self.calls >= self._most_calls or self.spent_s >= self._most_s
