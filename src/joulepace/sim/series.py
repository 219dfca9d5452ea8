"""The course of one policy's run, in few enough points to save and to plot."""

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
    """One interval. The latency is None if it was idle."""

    latency_ms: float | None
    target_ms: float
    requests: int
    power_w: float | None = None
    freq_khz: float | None = None


@dataclass(frozen=True)
class Series:
    """Each point stands for one interval or for several in a row. None: unknown."""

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
    # The worst latency that missed the target, if any did.
    missed_ms: _Column

    def __post_init__(self) -> None:
        for name, column in vars(self).items():
            if len(column) != len(self.intervals):
                raise FieldError("it must be as long as intervals", name)


def series_of(moments: Sequence[Moment], interval_s: float, learning: LearningSettings) -> Series:
    size = math.ceil(len(moments) / MAX_POINTS)
    points, rewards = [], 0.0
    for start in range(0, len(moments), size):
        some = moments[start : start + size]
        judged = [(each.latency_ms, each.target_ms) for each in some if each.latency_ms is not None]
        rewards += sum(reward(*each, learning) for each in judged)
        latency_ms, target_ms, requests, power_w, freq_khz = zip(*some, strict=True)
        rates = [each / interval_s for each in requests]
        means = map(mean_of_known, (latency_ms, target_ms, rates, power_w, freq_khz))
        missed_ms = max((ms for ms, limit_ms in judged if ms > limit_ms), default=None)
        done = start + len(some)
        points.append((done, *map(rounded, (done * interval_s, rewards, *means, missed_ms))))
    return Series(*zip(*points, strict=True))


def mean_of_known(values: Iterable[float | None]) -> float | None:
    known = [each for each in values if each is not None]
    return fmean(known) if known else None


def rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.6g}")
