"""These two feedback rules learn nothing, and serve as baselines for the policies that do.

`benchmarks/tune_feedback.py` chose their defaults.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from random import Random
from typing import ClassVar

from joulepace.controller.governor.policies.base import Decision, Observation, Policy, PolicyConfig
from joulepace.controller.governor.traffic import MIN_LATENCY_MS


class _FeedbackPolicy(Policy):
    """A feedback policy moves a level at every sample, and runs the action nearest to it."""

    is_fast = True
    _reason: ClassVar[str]

    def __init__(self, config: PolicyConfig, rng: Random | None = None) -> None:
        super().__init__(config, rng)
        self._level = float(config.top)

    def observe(self, observation: Observation) -> None:
        target = self.config.target
        latency_ms = target.latency_ms(observation.sample.traffic)
        if latency_ms is not None:
            latency_ratio = max(latency_ms, MIN_LATENCY_MS) / target.target_ms
            level = self._next_level(latency_ratio, observation)
        elif observation.sample.in_flight:
            level = self._level + 1
        else:
            level = self._level - 1
        self._level = min(max(level, 0.0), self.config.top)

    def adjust(self, observation: Observation, decision: Decision) -> Decision:
        return self.best_known(0)

    def best_known(self, load: float) -> Decision:
        return Decision(round(self._level), self._reason)

    @abstractmethod
    def _next_level(self, latency_ratio: float, observation: Observation) -> float:
        """Return the new level, given the sample's latency divided by the target."""


@dataclass(frozen=True)
class Gains:
    """These are the settings of `Pid`."""

    # The set point is a share of the target.
    set_point: float = 0.85
    # The gains are in actions for each unit of ln(latency / set point).
    proportional: float = 0.0
    integral: float = 4.0
    derivative: float = 0.0


class Pid(_FeedbackPolicy):
    """This PID controller is in velocity form, so that clamping its level cannot cause windup."""

    _reason = "what the PID controller asks for"

    def __init__(
        self, config: PolicyConfig, rng: Random | None = None, gains: Gains | None = None
    ) -> None:
        super().__init__(config, rng)
        self._gains = gains or Gains()
        self._last_errors: tuple[float, float] | None = None

    def _next_level(self, latency_ratio: float, observation: Observation) -> float:
        gains = self._gains
        error = math.log(latency_ratio / gains.set_point)
        last, second_last = self._last_errors or (error, error)
        self._last_errors = error, last
        return (
            self._level
            + gains.proportional * (error - last)
            + gains.integral * error
            + gains.derivative * (error - 2 * last + second_last)
        )


@dataclass(frozen=True)
class Bands:
    """These are the settings of `Pegasus`. The three thresholds are shares of the target."""

    panic: float = 4.0
    high: float = 1.0
    low: float = 0.7
    # Below `low`, the level falls by this many actions in one sample.
    descent: float = 1.0


class Pegasus(_FeedbackPolicy):
    """This rule has the latency bands of PEGASUS (Lo et al., 2014), but sets no power cap.

    It moves the frequency instead.
    """

    _reason = "what the latency's band asks for"

    def __init__(
        self, config: PolicyConfig, rng: Random | None = None, bands: Bands | None = None
    ) -> None:
        super().__init__(config, rng)
        self._bands = bands or Bands()

    def _next_level(self, latency_ratio: float, observation: Observation) -> float:
        target = self.config.target
        interval_ms = target.latency_ms(observation.so_far) or 0.0
        if latency_ratio > self._bands.panic or interval_ms > target.target_ms:
            return self.config.top
        if latency_ratio > self._bands.high:
            return round(self._level) + 1
        if latency_ratio < self._bands.low:
            return self._level - self._bands.descent
        return self._level
