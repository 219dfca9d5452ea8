"""Fits a service's CPU time, latency and power as functions of frequency and load.

Throughout, `speed` is the frequency over the top frequency, and `log_slowdown` is -ln(speed).
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from joulepace.controller.governor.interval import NodeView
from joulepace.controller.governor.policies.model.power import PowerCurve
from joulepace.learning.regression import Regression, Vector

# Above this, utilisation says nothing about the length of the queue.
SATURATED_UTILISATION = 0.97
# The queueing term has at least this weight, so that saturation looks slow whatever the fit says.
MIN_QUEUEING_COEFFICIENT = 0.1


def _with_intercept(*columns: Any) -> Vector:
    """Stack basis functions after a constant 1. Numbers give one row, and arrays one for each."""
    return np.array([columns[0] * 0 + 1, *columns]).T


def _curvature(log_slowdown: Any) -> Any:
    # This is zero at both ends of the Odroids' range, so it hardly competes with the linear term.
    return log_slowdown * (log_slowdown - 1.2)


def _cost_basis(log_slowdown: Any, utilisation: Any) -> Vector:
    return _with_intercept(log_slowdown, _curvature(log_slowdown), utilisation)


def _latency_basis(log_slowdown: Any, utilisation: Any) -> Vector:
    utilisation = np.minimum(utilisation, SATURATED_UTILISATION)
    square = utilisation * utilisation
    # This is -ln(1 - utilisation) without the first two terms of its series.
    queueing = -np.log1p(-utilisation) - utilisation - square / 2
    return _with_intercept(log_slowdown, _curvature(log_slowdown), square, queueing)


class Curves:
    """Three small fits describe a service at every frequency and load.

    So each sample improves the prediction for all of them, where a table would learn one cell.
    """

    def __init__(self) -> None:
        # This predicts ln(core seconds for each request).
        self._cost = Regression([0, 0.8, 0, 0], [10, 0.2, 0.1, 0.1], drift=0.005, jump=0.2)
        # This predicts ln(the target's statistic, in ms).
        self._latency = Regression(
            [0, 0.8, 0, 0.1, 0.4], [10, 0.2, 0.1, 0.2, 0.3], drift=0.005, jump=0.2
        )
        self._power_by_board: dict[str, PowerCurve] = {}

    @property
    def knows_cost(self) -> bool:
        """Return whether the CPU time of a request has ever been measured."""
        return bool(self._cost.updates)

    @property
    def latency_updates(self) -> int:
        """Return the number of measurements behind the latency curve."""
        return self._latency.updates

    @property
    def latency_noise_scale(self) -> float:
        """Return the learned factor on the variance that `learn_latency` is given."""
        return self._latency.noise_scale

    def allow_jump(self) -> None:
        """Let the cost and the latency jump, because the service may have changed."""
        self._cost.allow_jump()
        self._latency.allow_jump()

    def learn_cost(
        self, log_slowdown: float, utilisation: float, core_s: float, requests: int
    ) -> None:
        """Learn from the `core_s` of CPU time that so many requests took."""
        # Whatever else runs on a node weighs most when the requests are few.
        variance = 0.2 / requests + 0.01**2 + (0.01 / utilisation) ** 2
        log_cost = math.log(core_s / requests)
        previous_intercept = self._cost.coefficients[0]
        changed = self._cost.update(_cost_basis(log_slowdown, utilisation), log_cost, variance)
        if changed:
            # A request that costs more takes longer, and that is not worth a miss to find out.
            self._latency.allow_jump()
            if self._latency.updates:
                rise = max(0.0, self._cost.coefficients[0] - previous_intercept)
                self._latency.shift_intercept(rise)

    def learn_latency(
        self, log_slowdown: float, utilisation: float, latency_ms: float, variance: float
    ) -> None:
        """Learn from a measured statistic, whose logarithm has that `variance`."""
        basis = _latency_basis(log_slowdown, utilisation)
        self._latency.update(basis, math.log(latency_ms), variance)
        self._latency.raise_coefficient_to(-1, MIN_QUEUEING_COEFFICIENT)

    def learn_power(self, nodes: Sequence[NodeView], top_khz: int) -> None:
        """Learn from the power of the leased nodes of each type of board."""
        readings_by_board = defaultdict(list)
        for node in nodes:
            # Under its own governor, a node's mean power is not that of the frequency last seen.
            if node.leased and node.power_w and node.freq_khz and node.utilisation is not None:
                reading = node.power_w, node.freq_khz / top_khz, node.utilisation
                readings_by_board[node.board].append(reading)
        for board, readings in readings_by_board.items():
            # The median node stands for them all, so that one wrong sensor changes nothing.
            power_w, speed, utilisation = sorted(readings)[(len(readings) - 1) // 2]
            self._power_by_board.setdefault(board, PowerCurve()).learn(speed, utilisation, power_w)

    def utilisation(self, log_slowdown: Vector, rps_per_core: float, z_score: float) -> Vector:
        """Predict utilisation, `z_score` standard deviations high. Above 1, a backlog grows."""
        if not self._cost.updates:
            return np.zeros_like(log_slowdown)
        # The cost depends on the utilisation, so a first guess takes the cores as half busy.
        intercept, slope, _, contention = self._cost.coefficients.tolist()
        rough_cost_s = np.exp(slope * log_slowdown + (intercept + contention / 2))
        guess = np.minimum(1.0, rough_cost_s * rps_per_core)
        mean, variance = self._cost.predict(_cost_basis(log_slowdown, guess))
        result: Vector = rps_per_core * np.exp(mean + z_score * np.sqrt(np.abs(variance)))
        return result

    def saturated_cost_s(self, log_slowdown: Vector) -> Vector:
        """Predict a request's core seconds while all cores are busy, or 0 if they are unknown."""
        if not self._cost.updates:
            return np.zeros_like(log_slowdown)
        mean, _ = self._cost.predict(_cost_basis(log_slowdown, np.ones_like(log_slowdown)))
        return np.exp(mean)

    def log_latency(self, log_slowdown: Vector, utilisation: Vector) -> tuple[Vector, Vector]:
        """Predict the mean and the variance of ln(the target's statistic, in ms)."""
        return self._latency.predict(_latency_basis(log_slowdown, utilisation))

    def power_w(
        self, board: str, speed: Vector, utilisation: Vector, z_score: float = 0.0
    ) -> Vector | None:
        """Predict one node's power, or None if that board has had too few readings."""
        curve = self._power_by_board.get(board)
        return curve.predict_w(speed, utilisation, z_score) if curve else None

    def lacks_power_at(self, speed: float) -> bool:
        """Return whether there are power readings, but none lately near that speed."""
        curves = self._power_by_board.values()
        return bool(curves) and not any(curve.has_seen(speed) for curve in curves)

    def export(self) -> dict[str, Any]:
        """Return the fits in a form that JSON can hold. Power is learned anew within seconds."""
        return {"cost": self._cost.export(), "latency": self._latency.export()}

    def load(self, saved: dict[str, Any]) -> None:
        """Restore what `export` returned, allowing that the service has changed since."""
        self._cost.load(saved["cost"])
        self._latency.load(saved["latency"])
        self.allow_jump()
