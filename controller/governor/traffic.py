"""What a latency source reports, and how requests are judged against a target."""

import math
import operator
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Statistic = Literal["mean", "p50", "p90", "p95", "p99"]

# A failed request counts as taking at least this many targets: a quick 503 is no quick answer.
FAILED_TARGETS = 2
# With fewer requests, the mean recovered from HAProxy's averages is mostly rounding error.
MIN_ESTIMATED_REQUESTS = 100
MIN_REQUESTS = 5


class Request(NamedTuple):
    """One line of a log."""

    # Tells services apart.
    key: str
    # From the request's first byte to the response's last. None for a tunnel.
    time_ms: int | None
    failed: bool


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
    def answered(self) -> int:
        return self.answered_ms.total() + self.estimated

    @property
    def answered_total_ms(self) -> float:
        return (
            sum(map(operator.mul, self.answered_ms, self.answered_ms.values())) + self.estimated_ms
        )

    @property
    def requests(self) -> int:
        return self.answered + self.failed

    @property
    def is_telling(self) -> bool:
        """Whether there are enough requests for their latency to be acted on."""
        return self.requests >= (MIN_ESTIMATED_REQUESTS if self.estimated else MIN_REQUESTS)

    def add(self, other: "Traffic") -> None:
        self.answered_ms.update(other.answered_ms)
        if other.failed_ms:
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
    # For so long after a change of frequency, the source still shows the old one.
    lag_s: float = 0.0


class SourceError(Exception):
    """A latency source cannot be read. The message says what to do."""


@dataclass(frozen=True)
class LatencyTarget:
    target_ms: float
    statistic: Statistic = "mean"
    # With a larger share of failed requests, an interval misses, however fast the rest were.
    failure_budget: float = 0.001

    @property
    def percent(self) -> int:
        """Of a percentile."""
        return int(self.statistic[1:])

    def over_budget(self, traffic: Traffic) -> bool:
        return traffic.failed > self.failure_budget * traffic.requests

    def latency_ms(self, traffic: Traffic) -> float | None:
        """The figure to hold against the target. None without requests."""
        requests = traffic.requests
        if not requests:
            return None
        least_ms = FAILED_TARGETS * self.target_ms
        failed_ms = [(max(ms, least_ms), n) for ms, n in traffic.failed_ms.items()]
        if self.statistic == "mean":
            total_ms = max(0.0, traffic.answered_total_ms) + sum(ms * n for ms, n in failed_ms)
            latency_ms = total_ms / requests
        else:
            latency_ms = _percentile([*traffic.answered_ms.items(), *failed_ms], self.percent)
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
