"""How a step's time changes from one setting to another.

It is fitted to the windows just before and after each change, so a program whose steps slowly grow
does not make the earlier settings look faster.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from joulepace.pool.energy.frequency_domains import FrequencyDomains, Setting, Settings, Table
from joulepace.pool.energy.measurement_window import Evidence

MOST_CHANGES = 40
# What two windows differ by for no reason, in ln(time): at first, and at least. It is learned from
# those under one setting, of which each has this weight.
FIRST_WANDER, LEAST_WANDER = 0.025, 0.01
WANDER_RATE = 0.15
# A change's weight falls by this factor with each later window.
AGEING = 0.985
# How far a probed frequency's ln(time) may lie off the smooth curve.
ROUGHNESS = 0.012
# For derivatives.
NUDGE = 1e-6


class _Parameter(NamedTuple):
    # None for one that is not worth remembering.
    key: str | None
    prior: float
    deviation: float
    low: float = -np.inf
    high: float = np.inf


@dataclass(eq=False)
class _Change:
    before: Evidence
    after: Evidence
    window: int


class TimeModel:
    def __init__(self, layout: FrequencyDomains, memory: Mapping[str, float], doubt: float) -> None:
        """`doubt` scales the deviations of what is in `memory`."""
        self._layout = layout
        groups = layout.groups
        self._hats = [group.hats() for group in groups]
        listed = [
            # The share of the work that waits for the clock, rather than for memory.
            *(_Parameter(f"{each.key} clock", 0.8, 0.3, 0.0, 1.1) for each in groups),
            # ln(a worker's speed at the top frequency). Only differences count.
            *(_Parameter(f"{each.key} speed", -0.8 * each.rank, 0.4, -5, 5) for each in groups),
            # What a cluster costs in time by being slow while it has no work: it may serve the
            # network, or the program itself.
            *(_Parameter(f"{each.key} idle", 0.0, 0.04, -1, 1) for each in groups),
            # 0 if work goes to whoever is free, and 1 if all get equal shares.
            _Parameter("rigidity", 0.1, 0.35, 0.0, 1.0),
            # The share of the time outside the bodies that grows with the time inside.
            _Parameter("drag", 0.6, 0.4, 0.0, 1.0),
            *(_Parameter(None, 0.0, ROUGHNESS) for each in groups for _ in each.probes),
        ]
        self._keys = [each.key for each in listed]
        prior, self._deviations, low, high = np.array([each[1:] for each in listed]).T
        for at, key in enumerate(self._keys):
            if key and key in memory:
                prior[at] = memory[key]
                self._deviations[at] *= doubt
        self._bounds = low, high
        self._values = self._prior = prior.clip(low, high)
        self._covariance = np.diag(self._deviations**2)
        self._changes: list[_Change] = []
        self._wander = FIRST_WANDER
        self._windows = 0

    def learn(self, before: Evidence | None, after: Evidence) -> None:
        self._windows += 1
        if before and before.setting != after.setting:
            if len(self._changes) == MOST_CHANGES:
                self._changes.remove(min(self._changes, key=self._worth))
            self._changes.append(_Change(before, after, self._windows))
        elif before:
            gap = min(abs(math.log(after.step_s / before.step_s)), 3 * self._wander)
            variance = self._wander**2 + WANDER_RATE * (gap**2 - self._wander**2)
            self._wander = max(math.sqrt(variance), LEAST_WANDER)
        if self._changes:
            self._fit()

    def predict(self, known: Evidence, settings: Settings) -> tuple[Table, Table]:
        """For each setting: the mean and the deviation of ln(its time / the known one's)."""
        start, busy = np.array([known.setting]), known.busy_s[None] / known.step_s
        values = self._log_ratios(_nudged(self._values), start, busy, settings)
        slopes = (values[1:] - values[0]).T / NUDGE
        return values[0], np.sqrt(np.abs((slopes @ self._covariance * slopes).sum(axis=1)))

    def busy_s(self, known: Evidence, settings: Settings) -> Table:
        """For each setting, each group's time inside the bodies."""
        work = (known.busy_s * self.speeds(known.setting)).sum()
        speeds = self._speeds(self._values[None], settings)[0]
        working, rigidity = self._layout.working(settings), self._values[3 * len(known.setting)]
        fluid = 1 / (working * speeds).sum(axis=1, keepdims=True)
        rigid = 1 / (working.sum(axis=1, keepdims=True) * speeds)
        result: Table = work * working * (fluid + rigidity * (rigid - fluid))
        return result

    def speeds(self, setting: Setting) -> Table:
        """Of one worker of each group, in no unit."""
        result: Table = self._speeds(self._values[None], np.array([setting]))[0, 0]
        return result

    def memory(self) -> dict[str, float]:
        pairs = zip(self._keys, self._values.tolist(), strict=True)
        return {key: value for key, value in pairs if key} if self._changes else {}

    def _weight(self, change: _Change) -> float:
        error = math.hypot(change.before.error, change.after.error, self._wander)
        return float(AGEING ** ((self._windows - change.window) / 2) / error)

    def _worth(self, change: _Change) -> float:
        old, new = self._layout.speeds(np.array([change.before.setting, change.after.setting]))
        return self._weight(change) * float(np.abs(np.log(new / old)).sum())

    def _fit(self) -> None:
        olds, old_s, old_busy_s = _columns([each.before for each in self._changes])
        news, new_s, new_busy_s = _columns([each.after for each in self._changes])
        weights = np.array([self._weight(each) for each in self._changes])
        busy, found = old_busy_s / old_s[:, None], np.log(new_s / old_s)

        def misfits(values: Table) -> Table:
            # A step is the same work at any speed.
            work_before = (old_busy_s * self._speeds(values, olds)).sum(axis=2) + 1e-12
            work_after = (new_busy_s * self._speeds(values, news)).sum(axis=2) + 1e-12
            parts = [
                (self._log_ratios(values, olds, busy, news) - found) * weights,
                np.log(work_after / work_before) * weights,
                (values - self._prior) / self._deviations,
            ]
            return np.concatenate(parts, axis=1)

        def slopes(values: Table) -> Table:
            rows = misfits(_nudged(values))
            result: Table = (rows[1:] - rows[0]).T / NUDGE
            return result

        fit = least_squares(
            lambda values: misfits(values[None])[0],
            self._values,
            slopes,
            self._bounds,
            x_scale=self._deviations,
            loss="soft_l1",
            f_scale=2.0,
            ftol=1e-3,
            max_nfev=30,
        )
        self._values = fit.x
        rows = slopes(fit.x) / (1 + (fit.fun[:, None] / 2) ** 2) ** 0.25
        self._covariance = np.linalg.pinv(rows.T @ rows, hermitian=True)

    def _speeds(self, values: Table, settings: Settings) -> Table:
        """By row of `values`, by setting and by group."""
        count = settings.shape[1]
        clock, log_speed = values[:, None, :count], values[:, None, count : 2 * count]
        result: Table = np.exp(log_speed) / (1 + clock * (1 / self._layout.speeds(settings) - 1))
        return result

    def _log_ratios(self, values: Table, olds: Settings, busy: Table, news: Settings) -> Table:
        """`busy` is each group's time inside the bodies under `olds`, in steps."""
        count = olds.shape[1]
        rigidity, drag = values[:, 3 * count, None], values[:, 3 * count + 1, None]

        def time_of_work(settings: Settings) -> Table:
            speeds, working = self._speeds(values, settings), self._layout.working(settings)
            fluid = 1 / (working * speeds).sum(axis=2)
            rigid = 1 / (working.sum(axis=1) * np.where(working, speeds, np.inf).min(axis=2))
            result: Table = fluid + rigidity * (rigid - fluid)
            return result

        def extra(settings: Settings) -> Table:
            idle = -np.log(self._layout.speeds(settings)) * (self._layout.working(settings) == 0)
            hats = np.hstack([each[settings[:, at]] for at, each in enumerate(self._hats)])
            result: Table = values[:, 2 * count : 3 * count] @ idle.T
            result += values[:, 3 * count + 2 :] @ hats.T
            return result

        before = time_of_work(olds)
        inside = np.minimum(1.0, (busy * self._speeds(values, olds)).sum(axis=2) * before)
        growth = (time_of_work(news) / before - 1) * (inside + (1 - inside) * drag)
        result: Table = np.log1p(np.maximum(growth, -0.99)) + extra(news) - extra(olds)
        return result


def _columns(seen: list[Evidence]) -> tuple[Settings, Table, Table]:
    return (
        np.array([each.setting for each in seen]),
        np.array([each.step_s for each in seen]),
        np.array([each.busy_s for each in seen]),
    )


def _nudged(values: Table) -> Table:
    """The values, and then a row for each of them in which it is a little larger."""
    return values + NUDGE * np.eye(len(values) + 1, len(values), -1)
