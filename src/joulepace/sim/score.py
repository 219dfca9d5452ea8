"""Quality of service as the clients saw it, beside the energy that the agents reported."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from joulepace.controller.governor.traffic import LatencyTarget, Traffic
from joulepace.sim.series import Moment, mean_of_known


class Energy(NamedTuple):
    """Modelled joules: of whole boards, and of their processor and memory rails alone."""

    boards_j: float
    rails_j: float


@dataclass(frozen=True)
class Score:
    # Of the intervals that had requests, the share that met the target.
    qsr: float | None
    intervals: int
    requests: int
    failed: int
    # The target's statistic, over all the requests.
    latency_ms: float | None
    energy_j: float
    rail_energy_j: float


class Scorecard:
    """Books each request to the interval in which it was due."""

    def __init__(self, objective: LatencyTarget, interval_s: float) -> None:
        self._objective = objective
        self._interval_s = interval_s
        self._intervals: defaultdict[int, Traffic] = defaultdict(Traffic)
        self._freqs_khz: defaultdict[int, list[float]] = defaultdict(list)

    def add(self, due_s: float, latency_s: float, failed: bool = False) -> None:
        traffic = self._intervals[int(due_s / self._interval_s)]
        (traffic.failed_ms if failed else traffic.answered_ms)[round(latency_s * 1000)] += 1

    def add_traffic(self, time_s: float, traffic: Traffic) -> None:
        self._intervals[int(time_s / self._interval_s)].add(traffic)

    def add_freqs(self, time_s: float, freqs_khz: Iterable[int | None]) -> None:
        if mean_khz := mean_of_known(freqs_khz):
            self._freqs_khz[int(time_s / self._interval_s)].append(mean_khz)

    def moments(self, end_s: float) -> list[Moment]:
        objective = self._objective
        return [
            Moment(
                objective.latency_ms(traffic := self._intervals.get(index, Traffic())),
                objective.target_ms,
                traffic.requests,
                freq_khz=mean_of_known(self._freqs_khz.get(index, ())),
            )
            for index in range(round(end_s / self._interval_s))
        ]

    def latency_ms_at(self, time_s: float) -> float | None:
        traffic = self._intervals.get(int(time_s / self._interval_s), Traffic())
        return self._objective.latency_ms(traffic)

    def score(self, start_s: float, end_s: float, start: Energy, end: Energy) -> Score:
        first, last = (round(each / self._interval_s) for each in (start_s, end_s))
        busy = [traffic for index, traffic in self._intervals.items() if first <= index < last]
        whole = Traffic()
        met = 0
        for traffic in busy:
            whole.add(traffic)
            latency_ms = self._objective.latency_ms(traffic)
            met += (math.inf if latency_ms is None else latency_ms) <= self._objective.target_ms
        return Score(
            qsr=met / len(busy) if busy else None,
            intervals=len(busy),
            requests=whole.requests,
            failed=whole.failed,
            latency_ms=self._objective.latency_ms(whole),
            energy_j=end.boards_j - start.boards_j,
            rail_energy_j=end.rails_j - start.rails_j,
        )
