"""Implements FAC2 and its weighted variants, in which a batch gets half of what remains.

A batch is shared in proportion to the workers' speeds. The variants differ in how they know those.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

from joulepace.pool.scheduling.techniques.base import MIN_TIME_S, Technique, Timing, Turn, ceil_div


class _WeightedSums:
    """Sums one worker's samples, of which the k-th has the weight k."""

    def __init__(self) -> None:
        self._samples = 0
        self._iterations = 0
        self._seconds = 0.0

    def add(self, iterations: int, seconds: float) -> float:
        """Add a sample, and return the weighted iterations per second."""
        self._samples += 1
        self._iterations += self._samples * iterations
        self._seconds += self._samples * seconds
        return self._iterations / max(self._seconds, MIN_TIME_S)

    def rescale(self, speed_ratio: float) -> None:
        self._seconds /= speed_ratio


class SpeedEstimator:
    """Estimates each worker's iterations per second, with the most weight on its latest samples."""

    def __init__(self) -> None:
        self._sums: defaultdict[int, _WeightedSums] = defaultdict(_WeightedSums)
        self._speeds: list[float] = []

    def add(self, rank: int, iterations: int, seconds: float) -> None:
        """Add a sample, in which the worker with this rank ran `iterations` in `seconds`."""
        self._speeds += [0.0] * (rank + 1 - len(self._speeds))
        self._speeds[rank] = self._sums[rank].add(iterations, seconds)

    def rescale(self, ratios: Sequence[float]) -> None:
        """Multiply the speed of the worker at each rank by its ratio."""
        for rank, sums in self._sums.items():
            sums.rescale(ratios[rank])
            self._speeds[rank] *= ratios[rank]

    def speeds(self, workers: int) -> list[float] | None:
        """Return the speed at each rank, or None until every worker has a sample."""
        return self._speeds.copy() if len(self._sums) >= workers else None


class Fac2(Technique):
    """Factoring by halves gives each worker an equal part of a batch."""

    # If this is false, the sizes are computed anew at every request.
    _is_batched = True

    def __init__(self) -> None:
        # These hold for the present batch.
        self._batch_speeds: Sequence[float] | None = None
        self._mean_speed = 0.0
        self._mean_size = 0

    def size(self, turn: Turn) -> int:
        if turn.opens_batch or not self._is_batched:
            self._batch_speeds = self._speeds(turn.workers)
            self._mean_speed = sum(self._batch_speeds or ()) / turn.workers
            self._mean_size = ceil_div(turn.remaining, 2 * turn.workers)
        if self._batch_speeds is None:
            return turn.probe_size
        return math.ceil(self._batch_speeds[turn.worker] / self._mean_speed * self._mean_size)

    def _speeds(self, workers: int) -> Sequence[float] | None:
        """Return the speed at each rank, or None to hand out chunks of the probe size."""
        return [1.0] * workers


class Awf(Fac2):
    """Adaptive weighted factoring takes the speeds from all earlier calls, the later ones most."""

    def __init__(self) -> None:
        super().__init__()
        self._estimator = SpeedEstimator()
        # By rank, this has the iterations and the seconds of the present call.
        self._call_totals: dict[int, tuple[int, float]] = {}

    def start(self) -> None:
        self._add_call_totals()

    def record(self, timing: Timing) -> None:
        rank = timing.worker
        iterations, seconds = self._call_totals.get(rank, (0, 0.0))
        self._call_totals[rank] = (iterations + timing.iterations, seconds + timing.computing_s)

    def rescale(self, ratios: Sequence[float]) -> None:
        """Multiply the speed of the worker at each rank by its ratio, between two calls."""
        self._add_call_totals()
        self._estimator.rescale(ratios)

    def _add_call_totals(self) -> None:
        for rank, (iterations, seconds) in self._call_totals.items():
            self._estimator.add(rank, iterations, seconds)
        self._call_totals = {}

    def _speeds(self, workers: int) -> Sequence[float]:
        return self._estimator.speeds(workers) or [1.0] * workers


class Wf(Awf):
    """Weighted factoring uses speeds that are given, or else measured once and then kept."""

    def __init__(self, speeds: Sequence[float] | None = None) -> None:
        super().__init__()
        self._fixed_speeds = speeds

    def rescale(self, ratios: Sequence[float]) -> None:
        super().rescale(ratios)
        if self._fixed_speeds:
            pairs = zip(self._fixed_speeds, ratios, strict=True)
            self._fixed_speeds = [speed * ratio for speed, ratio in pairs]

    def _speeds(self, workers: int) -> Sequence[float]:
        self._fixed_speeds = self._fixed_speeds or self._estimator.speeds(workers)
        return self._fixed_speeds or [1.0] * workers


class AwfB(Fac2):
    """AWF-B takes the speeds from the chunks of the present call, anew for each batch."""

    _counts_overhead = False

    def __init__(self) -> None:
        super().__init__()
        self._estimator = SpeedEstimator()

    def start(self) -> None:
        self._estimator = SpeedEstimator()

    def record(self, timing: Timing) -> None:
        seconds = timing.computing_s
        if self._counts_overhead:
            seconds += timing.overhead_s
        self._estimator.add(timing.worker, timing.iterations, seconds)

    def _speeds(self, workers: int) -> Sequence[float] | None:
        return self._estimator.speeds(workers)


class AwfC(AwfB):
    """AWF-C is AWF-B with the speeds and the sizes computed anew at every request."""

    _is_batched = False


class AwfD(AwfB):
    """AWF-D is AWF-B with each chunk's overhead counted in its time."""

    _counts_overhead = True


class AwfE(AwfD):
    """AWF-E is AWF-D with the speeds and the sizes computed anew at every request."""

    _is_batched = False
