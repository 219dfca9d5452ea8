"""What a pool's nodes draw at any setting and load, learned from their readings."""

from collections.abc import Mapping

import numpy as np

from joulepace.learning.regression import Regression
from joulepace.pool.energy.frequency_domains import FrequencyDomains, NodeType, Settings, Table
from joulepace.pool.energy.measurement_window import Evidence

# All are shares of a node's first reading. For the fastest kind of core: the weights of its speed
# and of the cube of that, while it idles and then on top of that while it works.
PRIOR = (0.05, 0.05, 0.1, 0.25)
DEVIATIONS = (0.05, 0.08, 0.15, 0.25)
# Each further kind is expected to draw this share of the one before.
SLOWER_KIND = 0.35
# How far a probed frequency may lie off the smooth curve, and a window's reading off the truth.
ROUGHNESS = 0.008
NOISE = 0.01


class Power:
    def __init__(self, layout: FrequencyDomains, memory: Mapping[str, float], doubt: float) -> None:
        self._layout = layout
        self._curves = [_Curve(layout, make, memory, doubt) for make in layout.makes]

    def learn(self, seen: Evidence) -> None:
        busy = seen.busy_s[None] / (seen.step_s + seen.gap_s)
        for curve, power_w in zip(self._curves, seen.power_w, strict=True):
            if power_w:
                curve.learn(np.array([seen.setting]), busy, power_w)

    def predict_w(self, settings: Settings, busy: Table) -> tuple[Table, Table]:
        """Of all nodes, and its deviation from the first setting's. `busy` is in cores."""
        known_w = [curve.unit_w for curve in self._curves if curve.unit_w]
        total_w, variance = np.zeros((2, len(settings)))
        for make, curve in zip(self._layout.makes, self._curves, strict=True):
            unit_w = curve.unit_w or max(known_w, default=10.0)
            features = curve.features(settings, busy)
            shares = np.maximum(curve.regression.predict(features)[0], 0.01)
            total_w += len(make.nodes) * (unit_w * shares + make.unmetered_w)
            # What cannot be read cannot be found out by trying.
            if curve.unit_w:
                doubt = curve.regression.predict(features - features[0])[1]
                variance += (len(make.nodes) * unit_w) ** 2 * np.abs(doubt)
        return total_w, np.sqrt(variance)

    def memory(self) -> dict[str, float]:
        return {key: value for curve in self._curves for key, value in curve.memory().items()}


class _Curve:
    """One make's."""

    def __init__(
        self, layout: FrequencyDomains, make: NodeType, memory: Mapping[str, float], doubt: float
    ) -> None:
        self._layout, self._make = layout, make
        groups = [layout.groups[at] for at in make.groups]
        self._hats = [group.hats() for group in groups]
        self._cores = np.array([group.cores for group in groups])
        scales = np.array([SLOWER_KIND**group.rank for group in groups])
        prior = np.outer(PRIOR, scales).ravel().tolist()
        prior = [1 - sum(prior), *prior]
        deviations = [0.4, *np.outer(DEVIATIONS, scales).ravel().tolist()]
        self._keys = [f"{make.key} power {at}" for at in range(len(prior))]
        self.unit_w = memory.get(f"{make.key} watts")
        if self.unit_w and self.unit_w > 0 and all(key in memory for key in self._keys):
            prior = [memory[key] for key in self._keys]
            deviations[1:] = [each * doubt for each in deviations[1:]]
        else:
            self.unit_w = None
        hats = sum(len(group.probes) for group in groups)
        self.regression = Regression(
            prior + [0.0] * hats, deviations + [ROUGHNESS] * hats, drift=0.002, jump=0.05
        )

    def features(self, settings: Settings, busy: Table) -> Table:
        own = self._make.groups
        speed, share = self._layout.speeds(settings)[:, own], busy[:, own] / self._cores
        share, cube = np.minimum(share, 1.0), speed**3
        hats = [each[settings[:, at]] for at, each in zip(own, self._hats, strict=True)]
        return np.hstack(
            [np.ones((len(speed), 1)), speed, cube, share * speed, share * cube, *hats]
        )

    def learn(self, settings: Settings, busy: Table, power_w: float) -> None:
        self.unit_w = self.unit_w or power_w
        self.regression.update(self.features(settings, busy)[0], power_w / self.unit_w, NOISE**2)

    def memory(self) -> dict[str, float]:
        if not self.unit_w:
            return {}
        values = self.regression.coefficients.tolist()
        return {
            f"{self._make.key} watts": self.unit_w,
            **dict(zip(self._keys, values, strict=False)),
        }
