"""One web server, as the testbed's back ends model it. It reads no clock."""

import heapq
import itertools
import math
from collections import deque
from random import Random
from typing import Generic, TypeVar

from joulepace.sim.service.workloads import WORKLOADS

Job = TypeVar("Job")

CORES = 4
TOP_KHZ = 2_000_000
_COSTS = WORKLOADS["wordpress"]


def service_s(freq_khz: int) -> float:
    return _COSTS.scaling_s * TOP_KHZ / freq_khz + _COSTS.fixed_s


class ServerModel(Generic[Job]):
    """One request at a time on each core, first come first served."""

    def __init__(self, rng: Random, now_s: float) -> None:
        self._rng = rng
        self._now_s = now_s
        # How many mean requests one busy core would have finished by now. Running requests end at
        # a known value of it, whatever the frequency does meanwhile.
        self._progress = 0.0
        self._running: list[tuple[float, int, Job]] = []
        self._waiting: deque[Job] = deque()
        self._order = itertools.count()
        self._busy_core_s = 0.0

    def submit(self, job: Job) -> None:
        """A request arrives, at the time last advanced to."""
        self._waiting.append(job)
        self._fill_cores()

    def next_end_s(self, freq_khz: int) -> float:
        if not self._running:
            return math.inf
        return self._now_s + max(0.0, self._running[0][0] - self._progress) * service_s(freq_khz)

    def advance(self, to_s: float, freq_khz: int) -> list[Job]:
        """Run until `to_s`, and return the requests that have ended."""
        ended = []
        while (end_s := self.next_end_s(freq_khz)) <= to_s:
            self._run(end_s, freq_khz)
            ended.append(heapq.heappop(self._running)[2])
            self._fill_cores()
        self._run(to_s, freq_khz)
        return ended

    def take_busy_core_s(self) -> float:
        """The work done since the last call."""
        busy_core_s, self._busy_core_s = self._busy_core_s, 0.0
        return busy_core_s

    def _run(self, to_s: float, freq_khz: int) -> None:
        span_s = to_s - self._now_s
        self._progress += span_s / service_s(freq_khz)
        self._busy_core_s += span_s * len(self._running)
        self._now_s = to_s

    def _fill_cores(self) -> None:
        while self._waiting and len(self._running) < CORES:
            size = self._rng.gammavariate(_COSTS.size_spread**-2, _COSTS.size_spread**2)
            entry = (self._progress + size, next(self._order), self._waiting.popleft())
            heapq.heappush(self._running, entry)
