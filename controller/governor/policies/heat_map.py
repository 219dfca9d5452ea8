"""These records show what a policy has learned on the page, whose JSON has their field names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from joulepace.controller.governor.interval import LoadSignal


@dataclass(frozen=True)
class HeatMapColumn:
    """A column covers one range of load, and has a value for each action."""

    load_from: float
    load_to: float
    # This has the same meaning as in `LearnedState`.
    origin: str
    # None stands for a Q-value that was never set, or for a latency that has no bound.
    values: Sequence[float | None]
    # This is the action that the policy would choose.
    best: int | None
    # This says whether the present load lies in the range.
    is_present: bool
    visits: int | None = None
    # These are the actions that were probed, or whose latency is little more than a guess.
    marked: Sequence[int] = ()


@dataclass(frozen=True)
class HeatMap:
    """A heat map lays out Q-values or predicted latencies by load and frequency."""

    quantity: Literal["q", "latency_ms"]
    load: LoadSignal
    freqs_khz: Sequence[int]
    columns: Sequence[HeatMapColumn]
    # This counts the ranges far from the present load that did not fit.
    left_out: int = 0
