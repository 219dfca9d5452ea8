"""Learns from their readings what a pool's nodes draw at any setting and load."""

from collections.abc import Mapping

import numpy as np

from joulepace.learning.regression import Regression
from joulepace.pool.energy.frequency_domains import FloatArray, NodeType, SettingArray, SettingSpace
from joulepace.pool.energy.measurement_window import WindowSummary

# All of these are shares of a node type's reference power. With a relative frequency f and a
# utilisation u, the fastest kind of core has this prior for the weights of f, f^3, u f and u f^3.
PRIOR_MEANS = (0.05, 0.05, 0.1, 0.25)
PRIOR_STDDEVS = (0.05, 0.08, 0.15, 0.25)
INTERCEPT_STDDEV = 0.4
# Each slower kind of core is expected to draw this share of what the one before it draws.
SLOWER_KIND_SHARE = 0.35
# The power at a probed frequency may lie about this far off the smooth curve.
PROBE_OFFSET_STDDEV = 0.008
# The mean reading of a window lies about this far off the truth.
READING_STDDEV = 0.01


class PoolPowerModel:
    """Predicts the power of all of a pool's nodes, so that most settings need never be tried.

    It sums one Bayesian linear regression for each node type.
    """

    def __init__(
        self, space: SettingSpace, saved: Mapping[str, float], saved_stddev_scale: float
    ) -> None:
        """Start from a profile's `saved` values, whose prior standard deviations are scaled."""
        self._models = [
            _NodeTypePowerModel(space, node_type, saved, saved_stddev_scale)
            for node_type in space.node_types
        ]

    def learn(self, summary: WindowSummary) -> None:
        """Learn from the power of each node type that a window has measured."""
        busy_cores = summary.busy_s[None] / (summary.step_s + summary.pause_s)
        for model, power_w in zip(self._models, summary.power_w, strict=True):
            if power_w:
                model.learn(np.array([summary.setting]), busy_cores, power_w)

    def predict_w(
        self, settings: SettingArray, busy_cores: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return each setting's power, and the standard deviation of its excess over the first's.

        `busy_cores` has the mean number of busy cores, by setting and by domain.
        """
        known_w = [model.reference_w for model in self._models if model.reference_w]
        total_w = np.zeros(len(settings))
        variance_w2 = np.zeros(len(settings))
        for model in self._models:
            node_count = len(model.node_type.nodes)
            reference_w = model.reference_w or max(known_w, default=10.0)
            shares, variance = model.predict(settings, busy_cores)
            total_w += node_count * (reference_w * shares + model.node_type.unmetered_w)
            # Without readings, a probe would teach nothing, so the uncertainty must not invite one.
            if model.reference_w:
                variance_w2 += (node_count * reference_w) ** 2 * variance
        return total_w, np.sqrt(variance_w2)

    def profile_values(self) -> dict[str, float]:
        """Return what has been learned, for a profile."""
        return {
            key: value for model in self._models for key, value in model.profile_values().items()
        }


class _NodeTypePowerModel:
    """Models the power of one node of a type, as a share of the type's reference power."""

    def __init__(
        self,
        space: SettingSpace,
        node_type: NodeType,
        saved: Mapping[str, float],
        saved_stddev_scale: float,
    ) -> None:
        self.node_type = node_type
        # This is the first power that was ever read, or None until there is one.
        self.reference_w: float | None = None
        self._space = space
        domains = [space.domains[index] for index in node_type.domain_indices]
        self._interpolation_weights = [domain.interpolation_weights() for domain in domains]
        self._cores = np.array([domain.cores for domain in domains])
        kind_scales = np.array([SLOWER_KIND_SHARE**domain.kind_index for domain in domains])
        weights = np.outer(PRIOR_MEANS, kind_scales).ravel().tolist()
        # The intercept makes the prior sum to 1 at full speed and full load.
        means = [1 - sum(weights), *weights]
        weight_stddevs = np.outer(PRIOR_STDDEVS, kind_scales).ravel().tolist()
        self._keys = [f"{node_type.key} power {index}" for index in range(len(means))]
        saved_reference_w = saved.get(f"{node_type.key} watts", 0.0)
        if saved_reference_w > 0 and all(key in saved for key in self._keys):
            self.reference_w = saved_reference_w
            means = [saved[key] for key in self._keys]
            weight_stddevs = [stddev * saved_stddev_scale for stddev in weight_stddevs]
        probe_count = sum(len(domain.probe_actions) for domain in domains)
        self._regression = Regression(
            means + [0.0] * probe_count,
            [INTERCEPT_STDDEV, *weight_stddevs] + [PROBE_OFFSET_STDDEV] * probe_count,
            drift=0.002,
            jump=0.05,
        )

    def learn(self, settings: SettingArray, busy_cores: FloatArray, power_w: float) -> None:
        """Learn from the power that was measured under the one setting in `settings`."""
        self.reference_w = self.reference_w or power_w
        features = self._features(settings, busy_cores)[0]
        self._regression.update(features, power_w / self.reference_w, READING_STDDEV**2)

    def predict(
        self, settings: SettingArray, busy_cores: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return each setting's share of the reference, and its variance against the first's."""
        features = self._features(settings, busy_cores)
        shares, _ = self._regression.predict(features)
        _, variance = self._regression.predict(features - features[0])
        return np.maximum(shares, 0.01), np.abs(variance)

    def profile_values(self) -> dict[str, float]:
        if not self.reference_w:
            return {}
        # The probes' offsets come last, and have no keys because they are not saved.
        coefficients = zip(self._keys, self._regression.coefficients.tolist(), strict=False)
        return {f"{self.node_type.key} watts": self.reference_w, **dict(coefficients)}

    def _features(self, settings: SettingArray, busy_cores: FloatArray) -> FloatArray:
        indices = self.node_type.domain_indices
        freq = self._space.relative_freqs(settings)[:, indices]
        # Dynamic power grows with f x voltage^2, and the voltage about in proportion to f.
        cube = freq**3
        utilisation = np.minimum(busy_cores[:, indices] / self._cores, 1.0)
        probe_weights = [
            weights[settings[:, index]]
            for index, weights in zip(indices, self._interpolation_weights, strict=True)
        ]
        ones = np.ones((len(settings), 1))
        return np.hstack([ones, freq, cube, utilisation * freq, utilisation * cube, *probe_weights])
