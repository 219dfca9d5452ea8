"""Decides which workers run in each turn, so that they get a share of the time. It does no I/O."""

import math
from collections.abc import Sequence

# A worker runs or stands for this long at a time, which is a fifth of a limiter's step.
TURN_S = 0.05


class BatchThrottle:
    """Carries the fraction of a worker over from turn to turn, and lets the workers rotate."""

    def __init__(self) -> None:
        self.due_s = math.inf
        self._turn_started_s = -math.inf
        # The first of these run, and the others have waited the longer the earlier they are.
        self._line: list[int] = []
        self._running = 0
        self._wanted = 0.0
        self._owed_s = 0.0

    def choose(self, workers: Sequence[int], share: float, now_s: float) -> set[int]:
        """Return those of the workers that are to run. Call it again at `due_s`, or sooner."""
        if not (workers and 0 < share < 1):
            self.due_s = math.inf
            self._line, self._running, self._wanted, self._owed_s = [], 0, 0.0, 0.0
            return set(workers) if share >= 1 else set()
        if self._line and now_s < self.due_s:
            return set(self._line[: self._running]).intersection(workers)
        if self._line:
            # What a very late turn has missed is not made up for in a burst.
            span_s = min(now_s - self._turn_started_s, 4 * TURN_S)
            self._owed_s += (self._wanted - self._running) * span_s
        line = [*self._line[self._running :], *self._line[: self._running], *workers]
        self._line = [worker for worker in dict.fromkeys(line) if worker in workers]
        self._wanted = share * len(workers)
        self._running = min(max(round(self._wanted + self._owed_s / TURN_S), 0), len(workers))
        self._turn_started_s, self.due_s = now_s, now_s + TURN_S
        return set(self._line[: self._running])
