"""Reduces the course of one policy's run to few enough points to save and to plot."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Annotated, NamedTuple

from joulepace.common.schema import FieldError, between
from joulepace.controller.governor.policies.parameters import LearningSettings
from joulepace.controller.governor.policies.reward import reward

MAX_POINTS = 240

# Anything larger is damage, and would overflow in a plot.
Figure = Annotated[float, between(-1e30, 1e30)]
_Column = tuple[Figure | None, ...]


class Moment(NamedTuple):
    """This summarises one interval of a run. An idle interval has no latency."""

    latency_ms: float | None
    target_ms: float
    requests: int
    power_w: float | None = None
    freq_khz: float | None = None


@dataclass(frozen=True)
class Series:
    """A series has a point for each interval, or for several in a row. None means unknown."""

    # These three are totals, up to the end of the point.
    intervals: _Column
    time_s: _Column
    reward: _Column
    # These are means.
    latency_ms: _Column
    target_ms: _Column
    requests_per_s: _Column
    power_w: _Column
    freq_khz: _Column
    # This is the worst latency that missed the target, if any did.
    missed_ms: _Column

    def __post_init__(self) -> None:
        for name, column in vars(self).items():
            if len(column) != len(self.intervals):
                raise FieldError("it must be as long as intervals", name)


def series_of(intervals: Sequence[Moment], interval_s: float, learning: LearningSettings) -> Series:
    """Average consecutive intervals into a series of at most `MAX_POINTS`."""
    point_size = math.ceil(len(intervals) / MAX_POINTS)
    points = []
    total_reward = 0.0
    for start in range(0, len(intervals), point_size):
        group = intervals[start : start + point_size]
        latencies_ms, targets_ms, requests, powers_w, freqs_khz = zip(*group, strict=True)
        pairs = zip(latencies_ms, targets_ms, strict=True)
        judged = [(ms, target_ms) for ms, target_ms in pairs if ms is not None]
        total_reward += sum(reward(ms, target_ms, learning) for ms, target_ms in judged)
        done = start + len(group)
        figures = (
            done * interval_s,
            total_reward,
            mean_of_known(latencies_ms),
            mean_of_known(targets_ms),
            mean_of_known(count / interval_s for count in requests),
            mean_of_known(powers_w),
            mean_of_known(freqs_khz),
            max((ms for ms, target_ms in judged if ms > target_ms), default=None),
        )
        points.append((done, *map(rounded, figures)))
    return Series(*zip(*points, strict=True))


def mean_of_known(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not None, if there are any."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def rounded(value: float | None) -> float | None:
    """Round to six significant digits, which keeps a saved series short."""
    return None if value is None else float(f"{value:.6g}")
