"""Predicts the request rate, and whether slower answers would lower it."""

import math

from joulepace.controller.governor.policies.base import Observation

# This is the weight of one sample in the moving averages of the think time and of surges.
SMOOTHING = 0.05
# The rate is expected to drift by this share of itself in one sample.
RATE_DRIFT_SHARE = 0.02
# A sample this many standard deviations off is a jump, and the estimate restarts from it.
JUMP_STDDEVS = 3.0
# This share of the variance of past surges is planned for.
SURGE_WEIGHT = 1.0
# The log-likelihood ratio of the two models is kept within this, so that it can change sign.
MAX_LOG_LIKELIHOOD_RATIO = 20.0
# One sample changes that ratio by at most this.
MAX_LOG_LIKELIHOOD_STEP = 5
# The think time is not used until its moving sum holds this many requests.
MIN_THINK_REQUESTS = 10


class Demand:
    """Demand keeps two models of the arrivals, and uses the one that predicts them better.

    In the closed model, each connection is a user who thinks between an answer and the next
    request, so the rate is users / (think time + latency). In the open model, the rate does not
    depend on the latency, and a Kalman filter tracks it.
    """

    def __init__(self, may_be_closed: bool, target_s: float) -> None:
        self._may_be_closed = may_be_closed
        # With a shorter think time, a "user" is more likely a connection made for one request.
        self._min_think_s = target_s / 4
        self._rate_rps = 0.0
        self._rate_variance = math.inf
        self._users = 0
        # The ratio of these two decaying sums is the think time.
        self._thinking_s = 0.0
        self._requests = 0.0
        # This is the same time, counted from the connections without a request. A few slow answers
        # can make the first sum look like thinking, even if each connection makes one request.
        self._idle_s = 0.0
        # Above zero, the closed model is the likelier.
        self._log_likelihood_ratio = MAX_LOG_LIKELIHOOD_RATIO / 4
        # This is the mean square of the upward errors beyond Poisson noise.
        self._surge_variance = 0.0

    @property
    def think_s(self) -> float | None:
        """Return the users' mean think time, or None if the open model applies."""
        is_closed = self._may_be_closed and self._log_likelihood_ratio > 0
        if not (is_closed and self._requests >= MIN_THINK_REQUESTS):
            return None
        think_s = self._thinking_s / self._requests
        idle_s = self._idle_s / self._requests
        return think_s if min(think_s, idle_s) >= self._min_think_s else None

    @property
    def stddev_rps(self) -> float:
        """Return the upward standard deviation of the next sample's true rate."""
        variance = SURGE_WEIGHT * self._surge_variance
        if self.think_s is None and self._rate_variance < math.inf:
            variance += self._rate_variance
        return math.sqrt(variance)

    def rate_for(self, mean_latency_s: float) -> float:
        """Return the request rate to expect if answers take this long."""
        think_s = self.think_s
        return self._rate_rps if think_s is None else self._users / (think_s + mean_latency_s)

    def observe(self, observation: Observation, mean_latency_s: float) -> None:
        """Update both models with a sample."""
        span_s = observation.span_s
        arrivals = observation.sample.arrivals
        users = observation.sample.connections
        expected = self.rate_for(mean_latency_s) * span_s
        excess_rps = max(0.0, arrivals - expected - 2 * math.sqrt(expected + 1)) / span_s
        if self._rate_variance < math.inf:
            self._surge_variance += SMOOTHING / 5 * (excess_rps**2 - self._surge_variance)
        # When the users change within a sample, how many there were on average is unknown.
        if abs(users - self._users) <= 0.1 * users + 1 and arrivals:
            user_s = (users + self._users) / 2 * span_s
            if self._requests >= MIN_THINK_REQUESTS:
                self._compare_models(arrivals, user_s, span_s, mean_latency_s)
            idle_users = users - observation.sample.in_flight
            self._thinking_s += user_s - arrivals * mean_latency_s - SMOOTHING * self._thinking_s
            self._idle_s += idle_users * span_s - SMOOTHING * self._idle_s
            self._requests += arrivals - SMOOTHING * self._requests
        self._users = users
        self._filter_rate(arrivals, span_s)

    def _compare_models(
        self, arrivals: int, user_s: float, span_s: float, mean_latency_s: float
    ) -> None:
        """Move the log-likelihood ratio towards the model that predicted the arrivals better."""
        cycle_s = max(self._thinking_s / self._requests + mean_latency_s, 1e-4)
        closed_error = user_s / cycle_s - arrivals
        open_error = self._rate_rps * span_s - arrivals
        evidence = (open_error**2 - closed_error**2) / (2 * arrivals)
        ratio = self._log_likelihood_ratio + _clip(evidence, MAX_LOG_LIKELIHOOD_STEP)
        self._log_likelihood_ratio = _clip(ratio, MAX_LOG_LIKELIHOOD_RATIO)

    def _filter_rate(self, arrivals: int, span_s: float) -> None:
        measured_rps = arrivals / span_s
        noise_variance = max(arrivals, self._rate_rps * span_s, 1.0) / span_s**2
        self._rate_variance += (RATE_DRIFT_SHARE * self._rate_rps) ** 2
        residual_rps = measured_rps - self._rate_rps
        residual_variance = self._rate_variance + noise_variance
        if self._rate_variance == math.inf or residual_rps**2 > JUMP_STDDEVS**2 * residual_variance:
            self._rate_rps = measured_rps
            self._rate_variance = noise_variance
        else:
            gain = self._rate_variance / residual_variance
            self._rate_rps += gain * residual_rps
            self._rate_variance *= 1 - gain


def _clip(value: float, limit: float) -> float:
    return min(max(value, -limit), limit)
