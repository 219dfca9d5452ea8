"""What a latency source reports, and how requests are judged against a target."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

Statistic = Literal["mean", "p50", "p90", "p95", "p99"]

# A failed request counts as taking at least this many targets: a quick 503 is no quick answer.
FAILED_TARGETS = 2


@dataclass
class Traffic:
    """Requests that have ended. Times are counted in whole milliseconds, which bounds memory."""

    answered_ms: Counter[int] = field(default_factory=Counter)
    failed_ms: Counter[int] = field(default_factory=Counter)
    # Answers that are known only through a running average, and the estimate of their summed time.
    estimated: int = 0
    estimated_ms: float = 0.0

    @property
    def failed(self) -> int:
        return self.failed_ms.total()

    @property
    def requests(self) -> int:
        return self.answered_ms.total() + self.estimated + self.failed

    def add(self, other: "Traffic") -> None:
        self.answered_ms.update(other.answered_ms)
        self.failed_ms.update(other.failed_ms)
        self.estimated += other.estimated
        self.estimated_ms += other.estimated_ms


@dataclass(frozen=True)
class Sample:
    """One poll of a source: the gauges now, and the traffic since the poll before."""

    connections: int
    in_flight: int
    arrivals: int
    traffic: Traffic
    # The counters have restarted, so some traffic is unaccounted for.
    broken: bool = False


class SourceError(Exception):
    """A latency source cannot be read. The message says what to do."""


@dataclass(frozen=True)
class Objective:
    target_ms: float
    statistic: Statistic = "mean"
    # With a larger share of failed requests, an interval misses, however fast the rest were.
    failure_budget: float = 0.001

    def over_budget(self, traffic: Traffic) -> bool:
        return traffic.failed > self.failure_budget * traffic.requests

    def latency_ms(self, traffic: Traffic) -> float | None:
        """The figure to hold against the target. None without requests."""
        requests = traffic.requests
        if not requests:
            return None
        times_ms = [
            *traffic.answered_ms.items(),
            *((max(ms, FAILED_TARGETS * self.target_ms), n) for ms, n in traffic.failed_ms.items()),
        ]
        if self.statistic == "mean":
            total_ms = sum(ms * n for ms, n in times_ms) + max(0.0, traffic.estimated_ms)
            latency_ms = total_ms / requests
        else:
            latency_ms = _percentile(times_ms, int(self.statistic[1:]))
        if self.over_budget(traffic):
            return max(latency_ms, self.target_ms * (1 + traffic.failed / requests))
        return latency_ms


def _percentile(times_ms: list[tuple[float, int]], percent: int) -> float:
    """By nearest rank."""
    rank = math.ceil(sum(n for _, n in times_ms) * percent / 100)
    for ms, n in sorted(times_ms):
        rank -= n
        if rank <= 0:
            return float(ms)
    raise ValueError("a percentile needs the times of single requests")
