"""Chooses a pool's next setting after each measurement window."""

import itertools
import math
from collections import deque
from collections.abc import Mapping

import numpy as np

from joulepace.pool.energy.frequency_domains import FloatArray, Setting, SettingArray, SettingSpace
from joulepace.pool.energy.measurement_window import WindowSummary
from joulepace.pool.energy.objective import Objective
from joulepace.pool.energy.power_model import PoolPowerModel
from joulepace.pool.energy.time_model import TimeModel

# A probe's exploration bonus is this many times the part of its log cost's standard deviation that
# is not negligible.
EXPLORATION_STDDEVS = 1.2
NEGLIGIBLE_STDDEV = 0.004
# A probe is brief and a wrong choice lasts, so the bonus grows by this many standard deviations
# with each window in which the setting stays, for at most so many windows.
EXPLORATION_GROWTH = 0.6
MAX_GROWTH_WINDOWS = 5
# Another setting must beat the present one by this much in log cost.
SWITCHING_COST = 0.005
# No setting is tried whose log cost plus one standard deviation exceeds the present one's by this.
MAX_RISK = 0.2
# No setting is tried that cuts a working domain's frequency to less than this share of it.
MIN_FREQ_RATIO = 0.5
# This is the least weight of one window in the smoothed time of a step. The weight grows with the
# window's residual in ln(time), by 1 for each `RESIDUAL_SCALE`, so that a jump is followed at once.
MIN_SMOOTHING_GAIN = 0.3
RESIDUAL_SCALE = 0.15
# With many domains, only this many pairs of them are searched after one window, and they rotate.
MAX_PAIRS = 6
# Under a deadline, a setting must be in time even if it is this many standard deviations slower.
SAFETY_STDDEVS = 1.5
# A saved value keeps this share of its prior's standard deviation, and more if it is borrowed.
SAVED_STDDEV_SCALE = 0.15
BORROWED_STDDEV_SCALE = 0.3
# The cost is the power times this power of a step's period. A deadline fixes the period.
_TIME_EXPONENTS = {"energy": 1, "edp": 2}


class Optimizer:
    """Searches for the cheapest setting by Bayesian optimisation, for one space and step size.

    There are too many settings to try, so a time model and a power model predict the cost of those
    near the present one. It picks the one with the lowest confidence bound, or under a deadline the
    cheapest that is safely in time. A log cost is ln(a setting's cost / the present setting's).
    """

    def __init__(
        self,
        objective: Objective,
        space: SettingSpace,
        saved: Mapping[str, float],
        is_borrowed: bool,
    ) -> None:
        """Start from a profile's `saved` values, which may be borrowed from other step sizes."""
        # This is true while no setting is expected to meet the deadline safely.
        self.has_no_safe_setting = False
        # A mean step is expected to take this long under the setting that was last chosen.
        self.expected_step_s = 0.0
        self._objective = objective
        self._space = space
        stddev_scale = BORROWED_STDDEV_SCALE if is_borrowed else SAVED_STDDEV_SCALE
        self._time_model = TimeModel(space, saved, stddev_scale)
        self._power_model = PoolPowerModel(space, saved, stddev_scale)
        self._previous: WindowSummary | None = None
        self._unchanged_windows = 0
        self._adjustable_domains = [
            index for index, domain in enumerate(space.domains) if domain.action_count > 1
        ]
        self._domain_pairs = deque(itertools.combinations(self._adjustable_domains, 2))

    def choose(self, summary: WindowSummary, margin: float, is_comparable: bool) -> Setting:
        """Learn from a window, and return the setting for the next.

        Under a deadline, ln(deadline / mean step) must be at least `margin`. The window is
        comparable if the program has done the same work in it as in the one before.
        """
        self._time_model.learn(self._previous if is_comparable else None, summary)
        self._power_model.learn(summary)
        self._previous = summary
        present = self._smoothed(summary)
        settings = self._candidates(present.setting)
        log_times, time_stddevs = self._time_model.predict(present, settings)
        scores = self._scores(present, settings, log_times, time_stddevs, margin)
        scores[0] -= SWITCHING_COST
        best = scores.argmin()
        if best == 0:
            self._unchanged_windows = min(self._unchanged_windows + 1, MAX_GROWTH_WINDOWS)
        else:
            self._unchanged_windows = 0
        self.expected_step_s = present.step_s * math.exp(log_times[best])
        return tuple(settings[best].tolist())

    def speed_ratios(self, old: Setting, new: Setting) -> list[float]:
        """Predict by which factor a change of setting multiplies each domain's speed."""
        speeds = self._time_model.worker_speeds
        ratios: list[float] = (speeds(new) / speeds(old)).tolist()
        return ratios

    def profile_values(self) -> dict[str, float]:
        """Return what both models have learned, or nothing if the setting has never changed."""
        time_values = self._time_model.profile_values()
        return time_values | self._power_model.profile_values() if time_values else {}

    def _smoothed(self, summary: WindowSummary) -> WindowSummary:
        """Move a window's times towards those that were expected, to damp their noise."""
        residual = math.log(summary.step_s / (self.expected_step_s or summary.step_s))
        gain = min(MIN_SMOOTHING_GAIN + abs(residual) / RESIDUAL_SCALE, 1.0)
        step_s = summary.step_s * math.exp((gain - 1) * residual)
        return summary._replace(step_s=step_s, busy_s=summary.busy_s * step_s / summary.step_s)

    def _candidates(self, present: Setting) -> SettingArray:
        """List the present setting, those that differ in one or two domains, and the top one."""
        space = self._space
        blocks = [np.array([present])]
        singles = [(index,) for index in self._adjustable_domains]
        self._domain_pairs.rotate(MAX_PAIRS)
        for changed in [*singles, *itertools.islice(self._domain_pairs, MAX_PAIRS)]:
            ranges = [range(space.domains[index].action_count) for index in changed]
            actions = list(itertools.product(*ranges))
            block = np.tile(present, (len(actions), 1))
            block[:, changed] = actions
            blocks.append(block)
        settings = np.vstack([*blocks, space.top_setting])
        freqs = space.relative_freqs(settings)
        is_allowed = (freqs >= MIN_FREQ_RATIO * freqs[0]) | (space.active_workers(settings) == 0)
        allowed: SettingArray = settings[is_allowed.all(axis=1)]
        return allowed

    def _scores(
        self,
        present: WindowSummary,
        settings: SettingArray,
        log_times: FloatArray,
        time_stddevs: FloatArray,
        margin: float,
    ) -> FloatArray:
        """Score each setting, lowest for the best. `log_times` are relative to the present one."""
        deadline_s = self._objective.deadline_s
        if deadline_s:
            period_s = np.full(len(settings), max(deadline_s, present.step_s + present.pause_s))
        else:
            period_s = present.step_s * np.exp(log_times) + present.pause_s
        busy_cores = self._time_model.busy_s(present, settings) / period_s[:, None]
        power_w, power_stddevs_w = self._power_model.predict_w(settings, busy_cores)
        exponent = _TIME_EXPONENTS.get(self._objective.name, 0)
        log_costs = np.log(power_w / power_w[0]) + exponent * np.log(period_s / period_s[0])
        if not deadline_s:
            cost_stddevs = np.hypot(power_stddevs_w / power_w, exponent * time_stddevs)
            return self._lower_confidence_bounds(settings, log_costs, cost_stddevs)
        slack = math.log(deadline_s / present.step_s) - margin
        is_safe = log_times + SAFETY_STDDEVS * time_stddevs <= slack
        self.has_no_safe_setting = not is_safe.any()
        if not self.has_no_safe_setting:
            return np.where(is_safe, log_costs, np.inf)
        # It explores for a faster setting only if the steps are late anyway.
        if slack < -margin / 2:
            return self._lower_confidence_bounds(settings, log_times, time_stddevs)
        return log_times

    def _lower_confidence_bounds(
        self, settings: SettingArray, means: FloatArray, stddevs: FloatArray
    ) -> FloatArray:
        """Subtract an exploration bonus from the means, and rule out the risky settings.

        As in ISLT, only a few frequencies of each domain are probes, and only probes get the bonus.
        """
        is_probe = np.ones(len(settings), np.bool_)
        for actions, domain in zip(settings.T, self._space.domains, strict=True):
            is_probe &= np.isin(actions, [*domain.probe_actions, domain.idle_action, actions[0]])
        factor = EXPLORATION_STDDEVS + EXPLORATION_GROWTH * self._unchanged_windows
        bonus = np.where(is_probe, factor * np.maximum(stddevs - NEGLIGIBLE_STDDEV, 0), 0.0)
        return np.where(means + stddevs <= MAX_RISK, means - bonus, np.inf)
