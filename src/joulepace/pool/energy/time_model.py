"""Learns how the time of a step changes from one setting to another."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from joulepace.pool.energy.frequency_domains import (
    FloatArray,
    FrequencyDomain,
    Setting,
    SettingArray,
    SettingSpace,
)
from joulepace.pool.energy.measurement_window import WindowSummary

MAX_TRANSITIONS = 40
# The noise is the standard deviation of ln(time) between two windows under the same setting.
INITIAL_NOISE = 0.025
MIN_NOISE = 0.01
# This is the weight of one such pair of windows in the moving estimate of the noise.
NOISE_SMOOTHING = 0.15
# The weight of a transition's squared residual falls by this factor with each later window.
FORGETTING_FACTOR = 0.985
# The ln(time) at a probed frequency may lie about this far off the smooth curve.
PROBE_OFFSET_STDDEV = 0.012
# Derivatives are taken as forward differences over this distance.
DIFFERENCE_STEP = 1e-6


class _Prior(NamedTuple):
    """Holds the normal prior and the bounds of one parameter."""

    # This is the parameter's key in a profile, or None if it is not worth saving.
    key: str | None
    mean: float
    stddev: float
    low: float = -np.inf
    high: float = np.inf


class _Parameters(NamedTuple):
    """Names the columns of an array that has a vector of parameters in each row."""

    # By domain, this is the share of the work whose time depends on the clock, not on memory.
    clock_bound_share: FloatArray
    # By domain, this is ln(a worker's speed at the top frequency). Only differences count.
    log_speed: FloatArray
    # By domain, this is how much a low frequency slows a step while the domain has no chunks. Its
    # cores may still serve the network, or the program itself.
    idle_slowdown: FloatArray
    # This is 0 if work goes to whichever worker is free, and 1 if all get equal shares.
    static_share: FloatArray
    # This is the share of the time outside the bodies that grows with the time inside them.
    scaling_overhead_share: FloatArray
    # By probed frequency, this is how far ln(time) lies off the smooth curve.
    probe_offsets: FloatArray

    @classmethod
    def split(cls, vectors: FloatArray, domains: int) -> "_Parameters":
        """Split vectors that are in the order of `_priors`, for this many domains."""
        return cls(
            clock_bound_share=vectors[:, :domains],
            log_speed=vectors[:, domains : 2 * domains],
            idle_slowdown=vectors[:, 2 * domains : 3 * domains],
            static_share=vectors[:, 3 * domains, None],
            scaling_overhead_share=vectors[:, 3 * domains + 1, None],
            probe_offsets=vectors[:, 3 * domains + 2 :],
        )


def _priors(domains: Sequence[FrequencyDomain]) -> list[_Prior]:
    """List the priors in the order of `_Parameters`. Saved profiles depend on the keys."""
    return [
        *(_Prior(f"{domain.key} clock", 0.8, 0.3, 0.0, 1.1) for domain in domains),
        *(
            _Prior(f"{domain.key} speed", -0.8 * domain.kind_index, 0.4, -5, 5)
            for domain in domains
        ),
        *(_Prior(f"{domain.key} idle", 0.0, 0.04, -1, 1) for domain in domains),
        _Prior("rigidity", 0.1, 0.35, 0.0, 1.0),
        _Prior("drag", 0.6, 0.4, 0.0, 1.0),
        *(
            _Prior(None, 0.0, PROBE_OFFSET_STDDEV)
            for domain in domains
            for _ in domain.probe_actions
        ),
    ]


@dataclass(eq=False)
class _Transition:
    """Holds the windows just before and just after a change of setting."""

    before: WindowSummary
    after: WindowSummary
    # This counts the windows up to `after`, so that the transition's age is known.
    window_number: int


class TimeModel:
    """Predicts the ratio of a step's times under two settings, so that most need never be tried.

    It is fitted only to the windows on both sides of each change of setting, so that a program
    whose steps slowly grow does not make the earlier settings look faster. The fit is a robust
    nonlinear least squares with a normal prior, and its curvature gives the uncertainty.
    """

    def __init__(
        self, space: SettingSpace, saved: Mapping[str, float], saved_stddev_scale: float
    ) -> None:
        """Start from a profile's `saved` values, whose prior standard deviations are scaled."""
        self._space = space
        self._interpolation_weights = [domain.interpolation_weights() for domain in space.domains]
        priors = _priors(space.domains)
        self._keys = [prior.key for prior in priors]
        means, stddevs, low, high = np.array([prior[1:] for prior in priors]).T
        for index, key in enumerate(self._keys):
            if key and key in saved:
                means[index] = saved[key]
                stddevs[index] *= saved_stddev_scale
        self._bounds = (low, high)
        self._prior_means = means.clip(low, high)
        self._prior_stddevs = stddevs
        self._estimate = self._prior_means
        self._covariance = np.diag(stddevs**2)
        self._transitions: list[_Transition] = []
        self._noise = INITIAL_NOISE
        self._window_count = 0

    def learn(self, before: WindowSummary | None, after: WindowSummary) -> None:
        """Learn from a window. `before` is the one before it, or None if they did unlike work."""
        self._window_count += 1
        if before and before.setting != after.setting:
            if len(self._transitions) == MAX_TRANSITIONS:
                self._transitions.remove(min(self._transitions, key=self._information))
            self._transitions.append(_Transition(before, after, self._window_count))
        elif before:
            change = min(abs(math.log(after.step_s / before.step_s)), 3 * self._noise)
            variance = self._noise**2 + NOISE_SMOOTHING * (change**2 - self._noise**2)
            self._noise = max(math.sqrt(variance), MIN_NOISE)
        if self._transitions:
            self._fit()

    def predict(
        self, known: WindowSummary, settings: SettingArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the mean and the standard deviation of ln(each setting's time / the known one)."""
        busy_workers = known.busy_s[None] / known.step_s
        parameters = self._split(_with_perturbations(self._estimate))
        log_ratios = self._log_ratios(parameters, np.array([known.setting]), busy_workers, settings)
        jacobian = _forward_differences(log_ratios)
        variance = (jacobian @ self._covariance * jacobian).sum(axis=1)
        return log_ratios[0], np.sqrt(np.abs(variance))

    def busy_s(self, known: WindowSummary, settings: SettingArray) -> FloatArray:
        """Predict the time inside the bodies during one step, by setting and by domain."""
        parameters = self._split(self._estimate[None])
        work = (known.busy_s * self.worker_speeds(known.setting)).sum()
        speeds = self._worker_speeds(parameters, settings)[0]
        active = self._space.active_workers(settings)
        # These are one worker's times for a unit of work, under dynamic and static scheduling.
        dynamic = 1 / (active * speeds).sum(axis=1, keepdims=True)
        static = 1 / (active.sum(axis=1, keepdims=True) * speeds)
        busy_s: FloatArray = (
            work * active * (dynamic + parameters.static_share * (static - dynamic))
        )
        return busy_s

    def worker_speeds(self, setting: Setting) -> FloatArray:
        """Predict the speed of one worker of each domain. Only ratios of speeds have a meaning."""
        parameters = self._split(self._estimate[None])
        speeds: FloatArray = self._worker_speeds(parameters, np.array([setting]))[0, 0]
        return speeds

    def profile_values(self) -> dict[str, float]:
        """Return the fitted parameters for a profile, or nothing if the setting never changed."""
        if not self._transitions:
            return {}
        pairs = zip(self._keys, self._estimate.tolist(), strict=True)
        return {key: value for key, value in pairs if key}

    def _split(self, vectors: FloatArray) -> _Parameters:
        return _Parameters.split(vectors, len(self._space.domains))

    def _weight(self, transition: _Transition) -> float:
        """Return the factor on a transition's residuals, which falls with its error and its age."""
        error = math.hypot(
            transition.before.relative_error, transition.after.relative_error, self._noise
        )
        age = self._window_count - transition.window_number
        return float(FORGETTING_FACTOR ** (age / 2) / error)

    def _information(self, transition: _Transition) -> float:
        """Rate how much a transition tells, which is more the further the frequencies moved."""
        settings = np.array([transition.before.setting, transition.after.setting])
        old_freqs, new_freqs = self._space.relative_freqs(settings)
        return self._weight(transition) * float(np.abs(np.log(new_freqs / old_freqs)).sum())

    def _fit(self) -> None:
        transitions = self._transitions
        old_settings, old_step_s, old_busy_s = _columns([item.before for item in transitions])
        new_settings, new_step_s, new_busy_s = _columns([item.after for item in transitions])
        weights = np.array([self._weight(transition) for transition in transitions])
        busy_workers = old_busy_s / old_step_s[:, None]
        measured = np.log(new_step_s / old_step_s)

        def residuals(vectors: FloatArray) -> FloatArray:
            parameters = self._split(vectors)
            predicted = self._log_ratios(parameters, old_settings, busy_workers, new_settings)
            # A step is the same work at any speed, so these two should be equal.
            old_work = (old_busy_s * self._worker_speeds(parameters, old_settings)).sum(axis=2)
            new_work = (new_busy_s * self._worker_speeds(parameters, new_settings)).sum(axis=2)
            parts = [
                (predicted - measured) * weights,
                np.log((new_work + 1e-12) / (old_work + 1e-12)) * weights,
                (vectors - self._prior_means) / self._prior_stddevs,
            ]
            return np.concatenate(parts, axis=1)

        def jacobian(vector: FloatArray) -> FloatArray:
            return _forward_differences(residuals(_with_perturbations(vector)))

        fit = least_squares(
            lambda vector: residuals(vector[None])[0],
            self._estimate,
            jacobian,
            self._bounds,
            x_scale=self._prior_stddevs,
            loss="soft_l1",
            f_scale=2.0,
            ftol=1e-3,
            max_nfev=30,
        )
        self._estimate = fit.x
        # Each row is weighted as the loss weights it, so that an outlier adds little certainty.
        weighted = jacobian(fit.x) / (1 + (fit.fun[:, None] / 2) ** 2) ** 0.25
        self._covariance = np.linalg.pinv(weighted.T @ weighted, hermitian=True)

    def _worker_speeds(self, parameters: _Parameters, settings: SettingArray) -> FloatArray:
        """Return one worker's speed, by vector of parameters, by setting and by domain."""
        extra_cycle_time = 1 / self._space.relative_freqs(settings) - 1
        slowdown = 1 + parameters.clock_bound_share[:, None] * extra_cycle_time
        speeds: FloatArray = np.exp(parameters.log_speed[:, None]) / slowdown
        return speeds

    def _log_ratios(
        self,
        parameters: _Parameters,
        old_settings: SettingArray,
        busy_workers: FloatArray,
        new_settings: SettingArray,
    ) -> FloatArray:
        """Return ln(new time / old time) of a step, by vector of parameters and by new setting.

        `busy_workers` has each domain's mean number of busy workers under the old settings.
        """
        old_time = self._time_per_work(parameters, old_settings)
        new_time = self._time_per_work(parameters, new_settings)
        work_per_s = (busy_workers * self._worker_speeds(parameters, old_settings)).sum(axis=2)
        body_share = np.minimum(1.0, work_per_s * old_time)
        scaling_share = body_share + (1 - body_share) * parameters.scaling_overhead_share
        growth = (new_time / old_time - 1) * scaling_share
        log_ratios: FloatArray = (
            np.log1p(np.maximum(growth, -0.99))
            + self._log_corrections(parameters, new_settings)
            - self._log_corrections(parameters, old_settings)
        )
        return log_ratios

    def _time_per_work(self, parameters: _Parameters, settings: SettingArray) -> FloatArray:
        """Return the time in which all active workers together do one unit of work."""
        speeds = self._worker_speeds(parameters, settings)
        active = self._space.active_workers(settings)
        dynamic = 1 / (active * speeds).sum(axis=2)
        # With equal shares, all wait for the slowest.
        static = 1 / (active.sum(axis=1) * np.where(active > 0, speeds, np.inf).min(axis=2))
        time: FloatArray = dynamic + parameters.static_share * (static - dynamic)
        return time

    def _log_corrections(self, parameters: _Parameters, settings: SettingArray) -> FloatArray:
        """Return what the idle domains and the probes' offsets add to ln(time)."""
        is_idle = self._space.active_workers(settings) == 0
        idle_log_cycle_times = np.where(is_idle, -np.log(self._space.relative_freqs(settings)), 0.0)
        probe_weights = np.hstack(
            [
                weights[settings[:, index]]
                for index, weights in enumerate(self._interpolation_weights)
            ]
        )
        corrections: FloatArray = parameters.idle_slowdown @ idle_log_cycle_times.T
        corrections += parameters.probe_offsets @ probe_weights.T
        return corrections


def _columns(summaries: list[WindowSummary]) -> tuple[SettingArray, FloatArray, FloatArray]:
    """Return the settings, the step times and the busy times of some windows, as arrays."""
    return (
        np.array([summary.setting for summary in summaries]),
        np.array([summary.step_s for summary in summaries]),
        np.array([summary.busy_s for summary in summaries]),
    )


def _with_perturbations(vector: FloatArray) -> FloatArray:
    """Return a row with the vector, and then a row for each element with that one a step larger."""
    return vector + DIFFERENCE_STEP * np.eye(len(vector) + 1, len(vector), -1)


def _forward_differences(rows: FloatArray) -> FloatArray:
    """Return the Jacobian of a function from its values at the rows of `_with_perturbations`."""
    jacobian: FloatArray = (rows[1:] - rows[0]).T / DIFFERENCE_STEP
    return jacobian
