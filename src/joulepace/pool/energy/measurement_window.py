"""Gathers steps and power readings under one setting, until they say enough."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from joulepace.pool.energy.frequency_domains import FrequencyDomains, NodeType, Setting, Table
from joulepace.wire.node_info import Reading, settling_s

# An order takes about this long to reach the boards. A step may overlap that by this share.
OBEY_S = 0.03
OVERLAP = 0.05
MIN_STEPS = 5
# Readings must cover this long, and two refreshes of the sensor.
MIN_POWER_S = 0.3
# Beyond that, missing readings are waited for this long.
PATIENCE_S = 3.0
# It stays open for a mean time that is this precise, up to this many steps.
PRECISION = 0.02
ENOUGH_STEPS = 60


class StepRecord(NamedTuple):
    began_s: float
    seconds: float
    # Since the step before.
    gap_s: float
    iterations: int
    # Inside the bodies, for each group.
    busy_s: Sequence[float]
    # Whether a selector was only trying a technique.
    is_trial: bool


class Evidence(NamedTuple):
    """The mean step under a setting."""

    setting: Setting
    step_s: float
    # Of `step_s`, as a share of it.
    error: float
    gap_s: float
    busy_s: Table
    # Of one node of each make, on its sensors. None: unknown.
    power_w: tuple[float | None, ...]


class MeasurementWindow:
    def __init__(self, layout: FrequencyDomains, setting: Setting, changed_s: float) -> None:
        """The setting was ordered at `changed_s`."""
        self.setting, self.changed_s = setting, changed_s
        self.steps: list[StepRecord] = []
        self.trials: list[StepRecord] = []
        self._layout = layout
        self._make_of = {node: make for make in layout.makes for node in make.nodes}
        self._energy_j: defaultdict[str, float] = defaultdict(float)
        self._covered_s: defaultdict[str, float] = defaultdict(float)
        self._refresh_s = 0.0
        # Of the steps' times, and of their squares.
        self._sum_s = self._squares_s2 = 0.0

    def add_step(self, step: StepRecord) -> None:
        if self.changed_s + OBEY_S - step.began_s > OVERLAP * step.seconds:
            return
        if step.is_trial:
            self.trials.append(step)
        else:
            self.steps.append(step)
            self._sum_s += step.seconds
            self._squares_s2 += step.seconds**2

    def add_reading(self, reading: Reading, now_s: float) -> None:
        make = self._make_of.get(reading.node)
        self._refresh_s = max(self._refresh_s, reading.refresh_s)
        is_settled = now_s - reading.span_s >= self.changed_s + settling_s(reading.refresh_s)
        if make and reading.power_w and is_settled and reading.leased >= make.is_steered:
            self._energy_j[reading.node] += reading.power_w * reading.span_s
            self._covered_s[reading.node] += reading.span_s

    def is_ripe(self, now_s: float, stretch: int) -> bool:
        """It lasts at least `stretch` times its usual length."""
        count = len(self.steps)
        if count < MIN_STEPS * stretch:
            return False
        least_s, open_s = self._least_power_s * stretch, now_s - self.steps[0].began_s
        variance = self._squares_s2 * count / max(self._sum_s**2, 1e-30) - 1
        if open_s < least_s or (count < ENOUGH_STEPS and variance / count > PRECISION**2):
            return False
        is_overdue = open_s > least_s + settling_s(self._refresh_s) + PATIENCE_S
        return is_overdue or all(
            self._power_w(make) for make in self._layout.makes if make.is_metered
        )

    def evidence(self, last: int | None = None) -> Evidence:
        """From all steps, or else from the `last` few and without power."""
        steps = self.steps[-(last or 0) :]
        times_s = np.array([step.seconds for step in steps])
        # A mean, since a program's steps may be of several kinds; but one hiccup counts little.
        weights = np.minimum(1.0, np.quantile(times_s, 0.95) / np.maximum(times_s, 1e-12))
        times_s *= weights
        step_s = max(float(times_s.mean()), 1e-9)
        return Evidence(
            self.setting,
            step_s,
            float(times_s.std()) / step_s / math.sqrt(len(steps)),
            fmean(step.gap_s for step in steps),
            (np.array([step.busy_s for step in steps]) * weights[:, None]).mean(axis=0),
            tuple(None if last else self._power_w(make) for make in self._layout.makes),
        )

    @property
    def _least_power_s(self) -> float:
        return max(MIN_POWER_S, 2 * self._refresh_s)

    def _power_w(self, make: NodeType) -> float | None:
        least_s = 0.9 * self._least_power_s
        known = [node for node in make.nodes if self._covered_s[node] >= least_s]
        if 2 * len(known) <= len(make.nodes):
            return None
        return fmean(self._energy_j[node] / self._covered_s[node] for node in known)
