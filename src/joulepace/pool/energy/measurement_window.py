"""Gathers steps and power readings under one setting, until their means are precise enough."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from joulepace.pool.energy.frequency_domains import FloatArray, NodeType, Setting, SettingSpace
from joulepace.wire.node_info import Reading, settling_s

# A new setting takes about this long to reach the boards.
SWITCH_DELAY_S = 0.03
# A step is ignored if more than this share of it ran before then.
MAX_OVERLAP = 0.05
MIN_STEPS = 5
# A node's readings must cover this long, and also two refreshes of its sensor.
MIN_POWER_SPAN_S = 0.3
# A window stays open for this much longer if readings are missing.
READINGS_TIMEOUT_S = 3.0
# It also stays open while the mean step has a larger relative error, but only for so many steps.
MAX_RELATIVE_ERROR = 0.02
MAX_STEPS_FOR_PRECISION = 60


class StepRecord(NamedTuple):
    """Holds the times of one finished step of the program."""

    began_s: float
    seconds: float
    # This is the time between the end of the step before and the start of this one.
    pause_s: float
    iterations: int
    # This has the time inside the bodies, summed over the workers of each domain.
    busy_s: Sequence[float]
    # This is true if a selector spent a large share of the step on trying a technique.
    is_trial: bool


class WindowSummary(NamedTuple):
    """Holds the mean step and the mean power under one setting, from which the models learn."""

    setting: Setting
    step_s: float
    # This is the standard error of `step_s`, as a share of it.
    relative_error: float
    pause_s: float
    busy_s: FloatArray
    # For each node type, this has what the sensors of one node show, or None if that is unknown.
    power_w: tuple[float | None, ...]


class MeasurementWindow:
    """Measures one setting over several steps, since steps vary and sensors are slow.

    It ignores the steps and the readings that the previous setting may still have affected.
    """

    def __init__(self, space: SettingSpace, setting: Setting, changed_s: float) -> None:
        """Open a window for a setting that was sent to the nodes at `changed_s`."""
        self.setting = setting
        self.changed_s = changed_s
        # Trial steps are kept apart, since they say little about the setting.
        self.steps: list[StepRecord] = []
        self.trial_steps: list[StepRecord] = []
        self._node_types = space.node_types
        self._type_of = {
            node: node_type for node_type in space.node_types for node in node_type.nodes
        }
        # By node, these have the energy of the readings and the time that they cover.
        self._energy_j: defaultdict[str, float] = defaultdict(float)
        self._covered_s: defaultdict[str, float] = defaultdict(float)
        self._max_refresh_s = 0.0
        # These are the sums of the steps' times and of their squares.
        self._sum_s = 0.0
        self._squares_s2 = 0.0

    def add_step(self, step: StepRecord) -> None:
        """Count a step, unless too much of it ran under the previous setting."""
        if self.changed_s + SWITCH_DELAY_S - step.began_s > MAX_OVERLAP * step.seconds:
            return
        if step.is_trial:
            self.trial_steps.append(step)
        else:
            self.steps.append(step)
            self._sum_s += step.seconds
            self._squares_s2 += step.seconds**2

    def add_reading(self, reading: Reading, now_s: float) -> None:
        """Count a reading that came at `now_s`, if it shows its node under this setting."""
        self._max_refresh_s = max(self._max_refresh_s, reading.refresh_s)
        node_type = self._type_of.get(reading.node)
        if node_type is None or not reading.power_w:
            return
        is_settled = now_s - reading.span_s >= self.changed_s + settling_s(reading.refresh_s)
        has_setting = reading.leased or not node_type.is_steered
        if is_settled and has_setting:
            self._energy_j[reading.node] += reading.power_w * reading.span_s
            self._covered_s[reading.node] += reading.span_s

    def is_complete(self, now_s: float, length_factor: int) -> bool:
        """Tell whether it has measured enough, and for `length_factor` times the usual minimum."""
        count = len(self.steps)
        if count < MIN_STEPS * length_factor:
            return False
        min_open_s = self._min_power_span_s() * length_factor
        open_s = now_s - self.steps[0].began_s
        if open_s < min_open_s:
            return False
        relative_variance = self._squares_s2 * count / max(self._sum_s**2, 1e-30) - 1
        if count < MAX_STEPS_FOR_PRECISION and relative_variance / count > MAX_RELATIVE_ERROR**2:
            return False
        if open_s > min_open_s + settling_s(self._max_refresh_s) + READINGS_TIMEOUT_S:
            return True
        return all(
            self._power_w(node_type) for node_type in self._node_types if node_type.is_metered
        )

    def summary(self) -> WindowSummary:
        """Return the means over all of the window's steps and readings."""
        power_w = tuple(self._power_w(node_type) for node_type in self._node_types)
        return self._summarise(self.steps, power_w)

    def summary_of_last(self, count: int) -> WindowSummary:
        """Return the means over the last few steps, which are too short to have a known power."""
        return self._summarise(self.steps[-count:], (None,) * len(self._node_types))

    def _summarise(
        self, steps: Sequence[StepRecord], power_w: tuple[float | None, ...]
    ) -> WindowSummary:
        times_s = np.array([step.seconds for step in steps])
        # A median would not do, since a program's steps may be of several kinds. The times are
        # capped at their 95th percentile instead, so that one stall counts little.
        scales = np.minimum(1.0, np.quantile(times_s, 0.95) / np.maximum(times_s, 1e-12))
        times_s *= scales
        step_s = max(float(times_s.mean()), 1e-9)
        return WindowSummary(
            setting=self.setting,
            step_s=step_s,
            relative_error=float(times_s.std()) / step_s / math.sqrt(len(steps)),
            pause_s=fmean(step.pause_s for step in steps),
            busy_s=(np.array([step.busy_s for step in steps]) * scales[:, None]).mean(axis=0),
            power_w=power_w,
        )

    def _min_power_span_s(self) -> float:
        return max(MIN_POWER_SPAN_S, 2 * self._max_refresh_s)

    def _power_w(self, node_type: NodeType) -> float | None:
        """Return the mean power of a node of this type, or None unless most have been measured."""
        min_covered_s = 0.9 * self._min_power_span_s()
        measured = [node for node in node_type.nodes if self._covered_s[node] >= min_covered_s]
        if 2 * len(measured) <= len(node_type.nodes):
            return None
        return fmean(self._energy_j[node] / self._covered_s[node] for node in measured)
