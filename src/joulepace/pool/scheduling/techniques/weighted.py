"""Factoring by halves: a batch shares out half of what remains, by the workers' speeds.

The techniques differ in how they know those speeds.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from joulepace.pool.scheduling.techniques.base import MIN_TIME_S, Technique, Timing, Turn, ceil_div


class Paces:
    """Each worker's speed, with its q-th stretch of work given the weight q."""

    @dataclass
    class _Sums:
        stretches: int = 0
        iterations: int = 0
        seconds: float = 0.0

    def __init__(self) -> None:
        self._sums: defaultdict[int, Paces._Sums] = defaultdict(self._Sums)
        self._speeds: list[float] = []

    def add(self, worker: int, iterations: int, seconds: float) -> None:
        sums = self._sums[worker]
        sums.stretches += 1
        sums.iterations += sums.stretches * iterations
        sums.seconds += sums.stretches * seconds
        self._speeds += [0.0] * (worker + 1 - len(self._speeds))
        self._speeds[worker] = sums.iterations / max(sums.seconds, MIN_TIME_S)

    def rescale(self, ratios: Sequence[float]) -> None:
        for worker, sums in self._sums.items():
            sums.seconds /= ratios[worker]
            self._speeds[worker] *= ratios[worker]

    def speeds(self, workers: int) -> list[float] | None:
        """None until every worker has reported."""
        return self._speeds.copy() if len(self._sums) >= workers else None


class Fac2(Technique):
    """All workers count as equal."""

    # Otherwise the sizes are renewed at every request.
    _batched = True

    def size(self, turn: Turn) -> int:
        if turn.opens_batch or not self._batched:
            self._batch_speeds = self._speeds(turn.workers)
            self._mean_speed = sum(self._batch_speeds or ()) / turn.workers
            self._half_share = ceil_div(turn.remaining, 2 * turn.workers)
        if self._batch_speeds is None:
            return turn.probe_size
        return math.ceil(self._batch_speeds[turn.worker] / self._mean_speed * self._half_share)

    def _speeds(self, workers: int) -> Sequence[float] | None:
        """None asks for chunks of the probe size."""
        return [1.0] * workers


class Awf(Fac2):
    """Adaptive weighted factoring: speeds from all earlier executions, the later ones most."""

    def __init__(self) -> None:
        self._paces = Paces()
        self._totals: dict[int, tuple[int, float]] = {}

    def start(self) -> None:
        for worker, total in self._totals.items():
            self._paces.add(worker, *total)
        self._totals = {}

    def record(self, timing: Timing) -> None:
        iterations, seconds = self._totals.get(timing.worker, (0, 0.0))
        self._totals[timing.worker] = iterations + timing.iterations, seconds + timing.computing_s

    def rescale(self, ratios: Sequence[float]) -> None:
        """Between executions, each worker's speed has been multiplied by its ratio."""
        self.start()
        self._paces.rescale(ratios)

    def _speeds(self, workers: int) -> Sequence[float]:
        return self._paces.speeds(workers) or [1.0] * workers


class Wf(Awf):
    """Weighted factoring: speeds that are given, or else measured once and then kept."""

    def __init__(self, speeds: Sequence[float] | None = None) -> None:
        super().__init__()
        self._kept = speeds

    def rescale(self, ratios: Sequence[float]) -> None:
        super().rescale(ratios)
        if self._kept:
            self._kept = [speed * ratio for speed, ratio in zip(self._kept, ratios, strict=True)]

    def _speeds(self, workers: int) -> Sequence[float]:
        self._kept = self._kept or self._paces.speeds(workers)
        return self._kept or [1.0] * workers


class AwfB(Fac2):
    """Speeds from this execution's chunks, renewed when a batch opens."""

    _counts_overhead = False

    def start(self) -> None:
        self._paces = Paces()

    def record(self, timing: Timing) -> None:
        seconds = timing.computing_s + (timing.overhead_s if self._counts_overhead else 0.0)
        self._paces.add(timing.worker, timing.iterations, seconds)

    def _speeds(self, workers: int) -> Sequence[float] | None:
        return self._paces.speeds(workers)


class AwfC(AwfB):
    _batched = False


class AwfD(AwfB):
    _counts_overhead = True


class AwfE(AwfD):
    _batched = False
