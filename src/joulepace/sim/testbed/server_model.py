"""Models one web server for the testbed's back ends. It reads no clock."""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from random import Random
from typing import Generic, TypeVar

from joulepace.sim.service.workloads import WORKLOADS

RequestT = TypeVar("RequestT")

CORES = 4
TOP_KHZ = 2_000_000
_WORKLOAD = WORKLOADS["wordpress"]


@dataclass(frozen=True)
class RequestCost:
    """A mean request at the top has a part that scales with the clock, and a fixed part."""

    scaling_s: float = _WORKLOAD.scaling_s
    fixed_s: float = _WORKLOAD.fixed_s

    def service_s(self, freq_khz: float) -> float:
        """Return the mean time that one core takes for a request at this frequency."""
        return self.scaling_s * TOP_KHZ / freq_khz + self.fixed_s

    def steady_khz(self, spans_s: Mapping[int, float]) -> float:
        """Return the one frequency that gets as much done as these times at these frequencies."""
        requests = sum(span_s / self.service_s(khz) for khz, span_s in spans_s.items())
        return self.scaling_s * TOP_KHZ / (sum(spans_s.values()) / requests - self.fixed_s)


class ServerModel(Generic[RequestT]):
    """The model queues requests, and serves them in order, one at a time on each core."""

    def __init__(self, cost: RequestCost, rng: Random, now_s: float) -> None:
        self._cost = cost
        self._rng = rng
        self._now_s = now_s
        # Progress counts the mean requests that one busy core would have finished by now. A
        # running request ends at a known progress, whatever the frequency does meanwhile.
        self._progress = 0.0
        # This is a heap of (progress at the end, order of starting, request).
        self._running: list[tuple[float, int, RequestT]] = []
        self._waiting: deque[RequestT] = deque()
        self._order = itertools.count()
        self._busy_core_s = 0.0

    @property
    def tasks(self) -> int:
        """The number of requests that run or wait."""
        return len(self._running) + len(self._waiting)

    def submit(self, request: RequestT) -> None:
        """Add a request that arrives at the time last advanced to."""
        self._waiting.append(request)
        self._fill_cores()

    def next_end_s(self, freq_khz: float) -> float:
        """Return when the next request will end at this frequency, or infinity if none runs."""
        if not self._running:
            return math.inf
        return self._now_s + max(0.0, self._running[0][0] - self._progress) * self._cost.service_s(
            freq_khz
        )

    def advance(self, to_s: float, freq_khz: float) -> list[RequestT]:
        """Run until `to_s`, and return the requests that have ended."""
        ended = []
        while (end_s := self.next_end_s(freq_khz)) <= to_s:
            self._run(end_s, freq_khz)
            ended.append(heapq.heappop(self._running)[2])
            self._fill_cores()
        self._run(to_s, freq_khz)
        return ended

    def take_busy_core_s(self) -> float:
        """Return the core-seconds of work done since the last call."""
        busy_core_s, self._busy_core_s = self._busy_core_s, 0.0
        return busy_core_s

    def _run(self, to_s: float, freq_khz: float) -> None:
        span_s = to_s - self._now_s
        self._progress += span_s / self._cost.service_s(freq_khz)
        self._busy_core_s += span_s * len(self._running)
        self._now_s = to_s

    def _fill_cores(self) -> None:
        while self._waiting and len(self._running) < CORES:
            size = self._rng.gammavariate(_WORKLOAD.size_spread**-2, _WORKLOAD.size_spread**2)
            entry = (self._progress + size, next(self._order), self._waiting.popleft())
            heapq.heappush(self._running, entry)
