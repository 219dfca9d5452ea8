"""Scores a live run by the latency its clients saw and the energy its agents report."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from joulepace.controller.governor.traffic import LatencyTarget, Traffic
from joulepace.sim.series import Moment, mean_of_known


class Energy(NamedTuple):
    """These are the modelled joules of whole boards, and of their processor and memory rails."""

    boards_j: float
    rails_j: float


@dataclass(frozen=True)
class Score:
    """A score gives the quality of service and the energy of some part of a run."""

    # This is the share of the intervals with requests that met the target.
    qsr: float | None
    intervals: int
    requests: int
    failed: int
    # This is the target's statistic over all the requests.
    latency_ms: float | None
    energy_j: float
    rail_energy_j: float


class Scorecard:
    """A scorecard counts each request in the interval in which it was due to be sent."""

    def __init__(self, target: LatencyTarget, interval_s: float) -> None:
        self._target = target
        self._interval_s = interval_s
        self._intervals: defaultdict[int, Traffic] = defaultdict(Traffic)
        self._freqs_khz: defaultdict[int, list[float]] = defaultdict(list)

    def add(self, due_s: float, latency_s: float, failed: bool = False) -> None:
        """Count one request."""
        traffic = self._intervals[int(due_s / self._interval_s)]
        counts_by_ms = traffic.failed_ms if failed else traffic.answered_ms
        counts_by_ms[round(latency_s * 1000)] += 1

    def add_traffic(self, time_s: float, traffic: Traffic) -> None:
        """Count many requests in the interval that holds `time_s`."""
        self._intervals[int(time_s / self._interval_s)].add(traffic)

    def add_freqs(self, time_s: float, freqs_khz: Iterable[int | None]) -> None:
        """Note the frequencies at which the nodes ran at one time."""
        mean_khz = mean_of_known(freqs_khz)
        if mean_khz:
            self._freqs_khz[int(time_s / self._interval_s)].append(mean_khz)

    def moments(self, end_s: float) -> list[Moment]:
        """Return a summary of each interval up to `end_s`."""
        summaries = []
        for index in range(round(end_s / self._interval_s)):
            traffic = self._intervals.get(index, Traffic())
            latency_ms = self._target.latency_ms(traffic)
            freq_khz = mean_of_known(self._freqs_khz.get(index, ()))
            summaries.append(
                Moment(latency_ms, self._target.target_ms, traffic.requests, freq_khz=freq_khz)
            )
        return summaries

    def latency_ms_at(self, time_s: float) -> float | None:
        """Return the target's statistic for the interval that holds `time_s`."""
        traffic = self._intervals.get(int(time_s / self._interval_s), Traffic())
        return self._target.latency_ms(traffic)

    def score(self, start_s: float, end_s: float, start: Energy, end: Energy) -> Score:
        """Score the intervals between two times, at which the energy counters read as given."""
        first = round(start_s / self._interval_s)
        last = round(end_s / self._interval_s)
        busy = [traffic for index, traffic in self._intervals.items() if first <= index < last]
        whole = Traffic()
        met = 0
        for traffic in busy:
            whole.add(traffic)
            latency_ms = self._target.latency_ms(traffic)
            if latency_ms is not None and latency_ms <= self._target.target_ms:
                met += 1
        return Score(
            qsr=met / len(busy) if busy else None,
            intervals=len(busy),
            requests=whole.requests,
            failed=whole.failed,
            latency_ms=self._target.latency_ms(whole),
            energy_j=end.boards_j - start.boards_j,
            rail_energy_j=end.rails_j - start.rails_j,
        )
