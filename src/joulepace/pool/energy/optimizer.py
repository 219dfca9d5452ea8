"""Chooses a pool's next setting, after each window. It serves one layout and one size of step."""

import itertools
import math
from collections import deque
from collections.abc import Mapping

import numpy as np

from joulepace.pool.energy.frequency_domains import FrequencyDomains, Setting, Settings, Table
from joulepace.pool.energy.measurement_window import Evidence
from joulepace.pool.energy.objective import Objective
from joulepace.pool.energy.power_model import Power
from joulepace.pool.energy.time_model import TimeModel

# All in ln(cost). A probe counts as this many deviations cheaper than expected, as far as its
# deviation is above what would be worth knowing.
OPTIMISM = 1.2
WORTH_KNOWING = 0.004
# A probe is brief and a wrong choice lasts, so optimism grows by this with each window in which the
# setting stays, for so many windows.
RESTLESSNESS, MOST_STAYS = 0.6, 5
WORTH_A_SWITCH = 0.005
# No setting is tried that may well cost this much more than the present one, or that cuts a
# frequency to less than this share of it.
RISK = 0.2
LEAST_SHARE = 0.5
# The weight of one window in the expected time of a step, and the surprise that gives it all.
LEVEL_GAIN = 0.3
LEVEL_JUMP = 0.15
# With many kinds of core, the pairs of them that may change together take turns.
MOST_PAIRS = 6
# Deviations of ln(time) that are kept in hand under a deadline.
CAUTION = 1.5
# The share of its first doubt that is left about what was learned at this size, and at others.
DOUBT_RECALLED, DOUBT_BORROWED = 0.15, 0.3


class Optimizer:
    def __init__(
        self,
        goal: Objective,
        layout: FrequencyDomains,
        memory: Mapping[str, float],
        is_borrowed: bool,
    ) -> None:
        self.layout = layout
        # Whether no setting is expected to meet the deadline safely.
        self.is_pressed = False
        # Of a mean step under the setting that was last chosen.
        self.expected_s = 0.0
        self._goal = goal
        doubt = DOUBT_BORROWED if is_borrowed else DOUBT_RECALLED
        self.timing = TimeModel(layout, memory, doubt)
        self._power = Power(layout, memory, doubt)
        self._last: Evidence | None = None
        self._stays = 0
        free = [at for at, group in enumerate(layout.groups) if group.actions > 1]
        self._pairs = deque(itertools.combinations(free, 2))

    def choose(self, seen: Evidence, margin: float, is_comparable: bool = True) -> Setting:
        """`margin` is how much longer than the mean a step may take, in ln(time).

        `seen` is comparable if the program has done the same work as in the window before.
        """
        self.timing.learn(self._last if is_comparable else None, seen)
        self._power.learn(seen)
        self._last = seen
        surprise = math.log(seen.step_s / (self.expected_s or seen.step_s))
        gain = min(LEVEL_GAIN + abs(surprise) / LEVEL_JUMP, 1.0)
        level_s = seen.step_s * math.exp((gain - 1) * surprise)
        seen = seen._replace(step_s=level_s, busy_s=seen.busy_s * level_s / seen.step_s)
        settings = self._candidates(seen.setting)
        growth, doubt = self.timing.predict(seen, settings)
        scores = self._scores(seen, settings, growth, doubt, margin)
        scores[0] -= WORTH_A_SWITCH
        best = scores.argmin()
        self._stays = 0 if best else min(self._stays + 1, MOST_STAYS)
        self.expected_s = level_s * math.exp(growth[best])
        return tuple(settings[best].tolist())

    def memory(self) -> dict[str, float]:
        known = self.timing.memory()
        return known and known | self._power.memory()

    def _candidates(self, setting: Setting) -> Settings:
        """The setting itself, and then those that differ from it in one group or two."""
        groups = self.layout.groups
        blocks = [np.array([setting])]
        singles = [(at,) for at, group in enumerate(groups) if group.actions > 1]
        self._pairs.rotate(MOST_PAIRS)
        for changed in [*singles, *itertools.islice(self._pairs, MOST_PAIRS)]:
            actions = list(itertools.product(*(range(groups[at].actions) for at in changed)))
            blocks.append(np.tile(setting, (len(actions), 1)))
            blocks[-1][:, changed] = actions
        settings = np.vstack([*blocks, self.layout.top])
        speeds, working = self.layout.speeds(settings), self.layout.working(settings)
        is_near = (speeds >= LEAST_SHARE * speeds[0]) | (working == 0)
        near: Settings = settings[is_near.all(axis=1)]
        return near

    def _scores(
        self, seen: Evidence, settings: Settings, growth: Table, doubt: Table, margin: float
    ) -> Table:
        deadline_s = self._goal.deadline_s
        if deadline_s:
            period_s = np.full(len(settings), max(deadline_s, seen.step_s + seen.gap_s))
        else:
            period_s = seen.step_s * np.exp(growth) + seen.gap_s
        busy = self.timing.busy_s(seen, settings) / period_s[:, None]
        power_w, doubt_w = self._power.predict_w(settings, busy)
        exponent = {"energy": 1, "edp": 2}.get(self._goal.objective, 0)
        cost = np.log(power_w / power_w[0]) + exponent * np.log(period_s / period_s[0])
        scores = self._hopeful(settings, cost, np.hypot(doubt_w / power_w, exponent * doubt))
        if not deadline_s:
            return scores
        room = math.log(deadline_s / seen.step_s) - margin
        is_safe = growth + CAUTION * doubt <= room
        self.is_pressed = not is_safe.any()
        if not self.is_pressed:
            return np.where(is_safe, cost, np.inf)
        # A faster setting is looked for only if the steps are late anyway.
        return self._hopeful(settings, growth, doubt) if room < -margin / 2 else growth

    def _hopeful(self, settings: Settings, cost: Table, doubt: Table) -> Table:
        """As in ISLT, only a few frequencies are tried for the sake of finding out."""
        is_probe = np.ones(len(settings), np.bool_)
        for actions, group in zip(settings.T, self.layout.groups, strict=True):
            is_probe &= np.isin(actions, [*group.probes, group.top + 1, actions[0]])
        optimism = OPTIMISM + RESTLESSNESS * self._stays
        hope = optimism * np.maximum(doubt - WORTH_KNOWING, 0) * is_probe
        return np.where(cost + doubt <= RISK, cost - hope, np.inf)
