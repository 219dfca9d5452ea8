"""The interface that real hardware and the mock board both offer."""

import math
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Protocol


class Cluster(Protocol):
    """CPUs that share one clock."""

    cpus: tuple[int, ...]
    # Ascending.
    freqs_khz: tuple[int, ...]

    def current_khz(self) -> int | None:
        """What really runs, which a cap may hold below what was set."""

    def set_khz(self, freq_khz: int) -> None:
        """Take over from the kernel's governor. The value is rounded up to one of `freqs_khz`."""

    def save(self) -> dict[str, str]:
        """Everything that `set_khz` can change."""

    def restore(self, saved: Mapping[str, str]) -> None:
        """Put back what `save` returned. It tries every setting before it raises."""


def round_up(freqs_khz: Sequence[int], freq_khz: int) -> int:
    return next((each for each in freqs_khz if each >= freq_khz), freqs_khz[-1])


@dataclass(frozen=True)
class SensorFile:
    """A file that holds one number, proportional to power."""

    path: Path
    watts_per_unit: float


def power_cell() -> "array[float]":
    """Watts in memory, NaN when unknown. Single precision cannot tear on a 32-bit board."""
    return array("f", [math.nan])


@dataclass(frozen=True)
class Rail:
    """Describes where a power reading is, so that the sampler can take it without Python."""

    name: str
    source: "SensorFile | array[float]"
    # How often the reading changes.
    period_s: float


class CpuTime(NamedTuple):
    """Two counters in any one unit, summed over some CPUs."""

    busy: float
    total: float


def utilisation(before: CpuTime | None, after: CpuTime | None) -> float | None:
    if before is None or after is None or after.total <= before.total or after.busy < before.busy:
        return None
    return (after.busy - before.busy) / (after.total - before.total)


@dataclass(frozen=True)
class Board:
    name: str
    clusters: Sequence[Cluster]
    rails: Sequence[Rail]
    # None without rails.
    basis: Literal["measured", "modelled"] | None
    # One per cluster.
    cpu_times: Callable[[], Sequence[CpuTime | None]]
    temperature_c: Callable[[], float | None]
    # Modelled rails need this called once in each of their periods.
    refresh: Callable[[], None] | None = None
    # What is missing, and how to mend it.
    problems: Sequence[str] = ()
