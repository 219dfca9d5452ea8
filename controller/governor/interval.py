"""Gathers the samples of one control interval."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from joulepace.controller.governor.traffic import Sample, Traffic

LoadSignal = Literal["connections", "requests"]


@dataclass(frozen=True)
class NodeView:
    """What the control cycle knows of one online node."""

    name: str
    # What its steered clusters really run at.
    freq_khz: int | None
    leased: bool
    power_w: float | None
    # Of the steered clusters.
    utilisation: float | None = None
    cores: int = 0
    board: str = ""
    # False while it is parked.
    serving: bool = True


def load_of(sample: Sample, span_s: float, signal: LoadSignal) -> float:
    if signal == "connections":
        return sample.connections
    return sample.arrivals / span_s if span_s > 0 else 0.0


class IntervalAccumulator:
    def __init__(self, start_s: float, signal: LoadSignal) -> None:
        self.start_s = self.end_s = start_s
        self.traffic = Traffic()
        # The part of it since the source caught up with the frequency. None if it never lagged.
        self.after_lag: Traffic | None = None
        self.arrivals = 0
        self.broken = False
        # Whether requests were in flight at every sample.
        self.always_waiting = True
        self._signal = signal
        self._loads: list[float] = []
        self._spans_s: list[float] = []
        self._freqs_khz: Counter[int] = Counter()
        self._powers_w: list[float | None] = []
        self._leased_sets: set[frozenset[str]] = set()

    def add(self, sample: Sample, nodes: Sequence[NodeView], now_s: float, lagging: bool) -> None:
        if lagging:
            self.after_lag = Traffic()
        elif self.after_lag:
            self.after_lag.add(sample.traffic)
        span_s = now_s - self.end_s
        self.end_s = now_s
        self.traffic.add(sample.traffic)
        self.arrivals += sample.arrivals
        self.broken |= sample.broken
        self.always_waiting &= sample.in_flight > 0
        if not sample.broken and span_s > 0:
            self._loads.append(load_of(sample, span_s, self._signal))
            self._spans_s.append(span_s)
        leased = [node for node in nodes if node.leased and node.serving]
        self._freqs_khz.update(node.freq_khz for node in leased or nodes if node.freq_khz)
        self._leased_sets.add(frozenset(node.name for node in leased))
        powers_w = [node.power_w for node in nodes if node.power_w is not None]
        self._powers_w.append(sum(powers_w) if nodes and len(powers_w) == len(nodes) else None)

    @property
    def duration_s(self) -> float:
        return self.end_s - self.start_s

    @property
    def load(self) -> float | None:
        """Over the later half: one sample jumps about, and the earlier half is old news."""
        half = len(self._loads) // 2
        return fmean(self._loads[half:], self._spans_s[half:]) if self._loads else None

    @property
    def ran_khz(self) -> int | None:
        """The frequency that was reported most often."""
        return self._freqs_khz.most_common(1)[0][0] if self._freqs_khz else None

    @property
    def power_w(self) -> float | None:
        known_w = [each for each in self._powers_w if each is not None]
        return fmean(known_w) if known_w else None

    @property
    def steady_leases(self) -> bool:
        """Whether the same nodes, and at least one, obeyed from start to end."""
        return len(self._leased_sets) == 1 and frozenset() not in self._leased_sets
