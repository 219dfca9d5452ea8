"""How many requests are coming, and whether slower answers would make them fewer."""

import math

from joulepace.controller.governor.policies.base import Observation

# The weight of one sample in the estimates of the think time and of how bursty the load is.
SLOW_RATE = 0.05
# How far the rate is expected to wander in one sample, as a share of itself.
WANDER = 0.02
# A sample this many deviations off is a jump, and the estimate restarts from it.
JUMP = 3.0
# How much of the past surges is planned for.
SURGE_WEIGHT = 1.0
# The log-likelihood that connections are users is kept within this, so that it can change sides.
MAX_BELIEF = 20.0


class Demand:
    """Two accounts of the arrivals compete, and the one that predicts them better is used.

    In the closed one, each connection is a user who thinks between an answer and the next request,
    so the rate is users / (think time + latency). In the open one, the rate is what it is.
    """

    def __init__(self, may_be_closed: bool, target_s: float) -> None:
        self.rate_rps = 0.0
        self._may_be_closed = may_be_closed
        # With less, a "user" is more likely a connection made for one request.
        self._least_think_s = target_s / 4
        self._variance = math.inf
        self._users = 0
        # Decaying sums, whose ratio is the think time.
        self._thinking_s = self._requests = 0.0
        # The same time, counted from the connections without a request. A few slow answers can
        # make the first look like thinking, even if each connection closes after one request.
        self._idle_s = 0.0
        self._belief = MAX_BELIEF / 4
        # The mean square of the upward surprises beyond Poisson noise.
        self._surge = 0.0

    @property
    def think_s(self) -> float | None:
        """None unless the load is closed."""
        if not (self._may_be_closed and self._belief > 0 and self._requests >= 10):
            return None
        think_s, idle_s = self._thinking_s / self._requests, self._idle_s / self._requests
        return think_s if min(think_s, idle_s) >= self._least_think_s else None

    def observe(self, step: Observation, mean_latency_s: float) -> None:
        sample, span_s = step.sample, step.span_s
        arrivals, users = sample.arrivals, sample.connections
        expected = self.rate_for(mean_latency_s) * span_s
        excess = max(0.0, arrivals - expected - 2 * math.sqrt(expected + 1)) / span_s
        if self._variance < math.inf:
            self._surge += SLOW_RATE / 5 * (excess**2 - self._surge)
        # When the users change within a sample, how many there were on average is unknown.
        if abs(users - self._users) <= 0.1 * users + 1 and arrivals:
            user_s = (users + self._users) / 2 * span_s
            if self._requests >= 10:
                cycle_s = max(self._thinking_s / self._requests + mean_latency_s, 1e-4)
                closed, open_ = user_s / cycle_s - arrivals, self.rate_rps * span_s - arrivals
                self._belief += min(max((open_**2 - closed**2) / (2 * arrivals), -5), 5)
                self._belief = min(max(self._belief, -MAX_BELIEF), MAX_BELIEF)
            self._thinking_s += user_s - arrivals * mean_latency_s - SLOW_RATE * self._thinking_s
            self._idle_s += (users - sample.in_flight) * span_s - SLOW_RATE * self._idle_s
            self._requests += arrivals - SLOW_RATE * self._requests
        self._users = users
        self._filter_rate(arrivals, span_s)

    def rate_for(self, mean_latency_s: float) -> float:
        """The rate to expect if answers take this long."""
        think_s = self.think_s
        return self.rate_rps if think_s is None else self._users / (think_s + mean_latency_s)

    @property
    def doubt_rps(self) -> float:
        """A deviation of the next sample's true rate, upwards."""
        unsure = self._variance if self.think_s is None and self._variance < math.inf else 0.0
        return math.sqrt(unsure + SURGE_WEIGHT * self._surge)

    def _filter_rate(self, arrivals: int, span_s: float) -> None:
        seen_rps = arrivals / span_s
        noise = max(arrivals, self.rate_rps * span_s, 1.0) / span_s**2
        self._variance += (WANDER * self.rate_rps) ** 2
        miss_rps = seen_rps - self.rate_rps
        if self._variance == math.inf or miss_rps**2 > JUMP**2 * (self._variance + noise):
            self.rate_rps, self._variance = seen_rps, noise
        else:
            gain = self._variance / (self._variance + noise)
            self.rate_rps += gain * miss_rps
            self._variance *= 1 - gain
