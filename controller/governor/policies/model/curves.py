"""What a service costs in CPU time, latency and power, at any frequency and load.

Three small regressions share all evidence. `slowness` is ln(top frequency / frequency).
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from joulepace.controller.governor.interval import NodeView
from joulepace.learning.regression import Regression, Vector

# Above this, utilisation says nothing about the length of the queue.
SATURATED = 0.97
# Whatever the fit says, saturation must look dangerous.
LEAST_KNEE = 0.1
# Power is taken this many deviations low, so that a frequency that may be cheaper gets tried.
OPTIMISM = 1.0


def _stack(*columns: Any) -> Vector:
    """With a leading 1. Numbers give one row of features, and arrays a row for each element."""
    return np.array([columns[0] * 0 + 1, *columns]).T


def _cost_features(slowness: Any, busy: Any) -> Vector:
    # The bend is zero at both ends of the Odroids' range, so it hardly competes with the slope.
    return _stack(slowness, slowness * (slowness - 1.2), busy)


def _latency_features(slowness: Any, busy: Any) -> Vector:
    busy = np.minimum(busy, SATURATED)
    square = busy * busy
    knee = -np.log1p(-busy) - busy - square / 2
    return _stack(slowness, slowness * (slowness - 1.2), square, knee)


def _power_features(speed: Any, busy: Any) -> Vector:
    cube = speed**3
    return _stack(speed, cube, busy, busy * speed, busy * cube)


class Curves:
    def __init__(self) -> None:
        # ln(core seconds for each request).
        self.cost = Regression([0, 0.8, 0, 0], [10, 0.2, 0.1, 0.1], drift=0.005, jump=0.2)
        # ln(the target's statistic, in ms).
        self.latency = Regression(
            [0, 0.8, 0, 0.1, 0.4], [10, 0.2, 0.1, 0.2, 0.3], drift=0.005, jump=0.2
        )
        # A node's power over its first reading, for each kind of board.
        self._power: dict[str, tuple[float, Regression]] = {}

    def doubt(self) -> None:
        """The service may have changed."""
        self.cost.doubt()
        self.latency.doubt()

    def learn_cost(self, slowness: float, busy: float, core_s: float, requests: int) -> None:
        # Whatever else runs on a node weighs most when the requests are few.
        variance = 0.2 / requests + 0.01**2 + (0.01 / busy) ** 2
        value = math.log(core_s / requests)
        before = self.cost.coefficients[0]
        if self.cost.update(_cost_features(slowness, busy), value, variance):
            # A request that costs more takes longer, and that is not worth a miss to find out.
            self.latency.doubt()
            if self.latency.updates:
                self.latency.coefficients[0] += max(0.0, self.cost.coefficients[0] - before)

    def learn_latency(
        self, slowness: float, busy: float, latency_ms: float, variance: float
    ) -> None:
        self.latency.update(_latency_features(slowness, busy), math.log(latency_ms), variance)
        self.latency.coefficients[-1] = max(self.latency.coefficients[-1], LEAST_KNEE)

    def learn_power(self, nodes: Sequence[NodeView], top_khz: int) -> None:
        readings = defaultdict(list)
        for node in nodes:
            # Under its own governor, a node's mean power is not that of the frequency last seen.
            if node.leased and node.power_w and node.freq_khz and node.utilisation is not None:
                readings[node.board].append(
                    (node.freq_khz / top_khz, node.utilisation, node.power_w)
                )
        for board, rows in readings.items():
            speed, busy, power_w = np.array(rows).T
            if board not in self._power:
                self._power[board] = float(power_w.mean()), _power_regression()
            unit_w, regression = self._power[board]
            features = _power_features(speed, busy).sum(axis=0) / len(rows)
            regression.update(features, float(power_w.sum()) / len(rows) / unit_w, 0.01**2)

    def busy(self, slowness: Vector, rps_per_core: float, caution: float) -> Vector:
        """Utilisation, raised by `caution` deviations. Above 1, a backlog grows."""
        if not self.cost.updates:
            return np.zeros_like(slowness)
        base, slope, _, contention = self.cost.coefficients.tolist()
        guess = np.minimum(1.0, np.exp(slope * slowness + (base + contention / 2)) * rps_per_core)
        mean, variance = self.cost.predict(_cost_features(slowness, guess))
        result: Vector = rps_per_core * np.exp(mean + caution * np.sqrt(np.abs(variance)))
        return result

    def saturated_cost_s(self, slowness: Vector) -> Vector:
        """Core seconds for each request while all cores are busy. Zero if they are unknown."""
        if not self.cost.updates:
            return np.zeros_like(slowness)
        return np.exp(self.cost.predict(_cost_features(slowness, np.ones_like(slowness)))[0])

    def log_latency(self, slowness: Vector, busy: Vector) -> tuple[Vector, Vector]:
        return self.latency.predict(_latency_features(slowness, busy))

    def power_w(self, board: str, speed: Vector, busy: Vector) -> Vector | None:
        if board not in self._power:
            return None
        unit_w, regression = self._power[board]
        mean, variance = regression.predict(_power_features(speed, np.minimum(busy, 1.0)))
        result: Vector = unit_w * (mean - OPTIMISM * np.sqrt(np.abs(variance)))
        return result

    def memory(self) -> dict[str, Any]:
        power = {board: [unit_w, each.memory()] for board, (unit_w, each) in self._power.items()}
        return {"cost": self.cost.memory(), "latency": self.latency.memory(), "power": power}

    def recall(self, memory: dict[str, Any]) -> None:
        self.cost.recall(memory["cost"])
        self.latency.recall(memory["latency"])
        for board, (unit_w, saved) in memory["power"].items():
            self._power[board] = float(unit_w), _power_regression()
            self._power[board][1].recall(saved)
        self.doubt()


def _power_regression() -> Regression:
    """Until readings say otherwise, slower is cheaper."""
    return Regression(
        [0.6, 0.05, 0.15, 0, 0.1, 0.3], [0.5, 0.2, 0.3, 0.2, 0.3, 0.5], drift=0.001, jump=0.05
    )
