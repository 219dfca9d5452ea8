"""Two feedback rules that learn nothing, as baselines. Both act on every sample.

`benchmarks/tune_feedback.py` chose their defaults.
"""

import math
from dataclasses import dataclass

from joulepace.controller.governor.policies.base import Decision, Observation, Policy, PolicyConfig


class _Feedback(Policy):
    is_fast = True
    _REASON = ""

    def __init__(self, task: PolicyConfig) -> None:
        super().__init__(task)
        # A position among the actions, of which the nearest runs.
        self._level = float(task.top)

    def observe(self, step: Observation) -> None:
        latency_ms = self.task.objective.latency_ms(step.sample.traffic)
        if latency_ms is not None:
            level = self._next_level(max(latency_ms, 0.5) / self.task.objective.target_ms, step)
        else:
            level = self._level + (1 if step.sample.in_flight else -1)
        self._level = min(max(level, 0.0), self.task.top)

    def adjust(self, step: Observation, decision: Decision) -> Decision:
        return self.best_known(0)

    def best_known(self, load: float) -> Decision:
        return Decision(round(self._level), self._REASON)

    def _next_level(self, of_target: float, step: Observation) -> float:
        raise NotImplementedError


@dataclass(frozen=True)
class Gains:
    # As a share of the target.
    set_point: float = 0.85
    # In actions for each unit of ln(latency / set point).
    proportional: float = 0.0
    integral: float = 4.0
    derivative: float = 0.0


class Pid(_Feedback):
    """In velocity form, so that clamping the level cannot wind anything up."""

    _REASON = "what the PID controller asks for"

    def __init__(self, task: PolicyConfig, gains: Gains | None = None) -> None:
        super().__init__(task)
        self._gains = gains or Gains()
        self._errors: tuple[float, float] | None = None

    def _next_level(self, of_target: float, step: Observation) -> float:
        gains = self._gains
        error = math.log(of_target / gains.set_point)
        last, earlier = self._errors or (error, error)
        self._errors = error, last
        return (
            self._level
            + gains.proportional * (error - last)
            + gains.integral * error
            + gains.derivative * (error - 2 * last + earlier)
        )


@dataclass(frozen=True)
class Bands:
    """As shares of the target."""

    panic: float = 4.0
    high: float = 1.0
    low: float = 0.7
    # Actions to go down by in one sample.
    descent: float = 1.0


class Pegasus(_Feedback):
    """Bands in the manner of PEGASUS (Lo et al., 2014), on frequency in place of a power cap."""

    _REASON = "what the latency's band asks for"

    def __init__(self, task: PolicyConfig, bands: Bands | None = None) -> None:
        super().__init__(task)
        self._bands = bands or Bands()

    def _next_level(self, of_target: float, step: Observation) -> float:
        objective, bands = self.task.objective, self._bands
        interval_ms = objective.latency_ms(step.so_far) or 0.0
        if of_target > bands.panic or interval_ms > objective.target_ms:
            return self.task.top
        if of_target > bands.high:
            return round(self._level) + 1
        return self._level - bands.descent if of_target < bands.low else self._level
