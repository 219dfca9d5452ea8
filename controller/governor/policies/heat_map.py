"""What a policy has learned, laid out by load and frequency for people to look at."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from joulepace.controller.governor.interval import LoadSignal


@dataclass(frozen=True)
class Column:
    """One range of load. Its lists go by action."""

    load_from: float
    load_to: float
    # As in `LearnedState`.
    origin: str
    # None: a Q-value that was never set, or a latency that has no bound.
    values: Sequence[float | None]
    # What it would choose.
    best: int | None
    is_present: bool
    visits: int | None = None
    # The actions that were probed, or whose latency is little more than a guess.
    marked: Sequence[int] = ()


@dataclass(frozen=True)
class HeatMap:
    quantity: Literal["q", "latency_ms"]
    load: LoadSignal
    freqs_khz: Sequence[int]
    columns: Sequence[Column]
    # Ranges far from the present load, which did not fit.
    left_out: int = 0
