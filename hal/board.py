"""The interface that real hardware and the mock board both offer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from joulepace.hal.rails import Feed, Rail
from joulepace.hal.sysfs import Problem

# A callback that adds to the saved settings on disk, or raises `HardwareError`.
SaveMore = Callable[[Mapping[str, str]], None]
# Two counters for each frequency in kHz: the work done at it, and the time spent at it. Each has
# any one unit. The work stays zero where it is not known.
Residency = Mapping[int, tuple[float, float]]


class Cluster(Protocol):
    """A group of CPUs that share one clock, whose frequency can be set and restored."""

    cpus: tuple[int, ...]
    # The frequencies are in ascending order.
    freqs_khz: tuple[int, ...]

    def is_online(self) -> bool:
        """Return whether any of its CPUs is online. If none is, nothing can be read or set."""

    def current_khz(self) -> int | None:
        """Return the frequency that really runs, which a cap may hold below what was set."""

    def residency(self) -> Residency:
        """Return how work and time were spread over the frequencies, or nothing if unknown."""

    def save(self) -> dict[str, str]:
        """Return the current values of the settings that `set_khz` changes, without writing."""

    def set_khz(self, freq_khz: int, save_more: SaveMore) -> None:
        """Take over from the kernel's governor. The value is rounded up to one of `freqs_khz`.

        `save` comes first. A setting that it did not return goes to `save_more` before it changes.
        """

    def warnings(self) -> list[Problem]:
        """Return what works against the frequency that is set, such as a cap."""

    def restore(self, saved: Mapping[str, str]) -> None:
        """Put back what was saved. It tries every setting before it raises."""


def round_up(freqs_khz: Sequence[int], freq_khz: int) -> int:
    """Return the lowest of the ascending `freqs_khz` that is at least `freq_khz`, or the top."""
    return next((khz for khz in freqs_khz if khz >= freq_khz), freqs_khz[-1])


class CpuTime(NamedTuple):
    """The busy and total time of some CPUs, as two counters in any one unit."""

    busy: float
    total: float


def utilisation(before: CpuTime | None, after: CpuTime | None) -> float | None:
    """Return the busy share of the time between two readings, or None if it is unknown."""
    if before is None or after is None or after.total <= before.total or after.busy < before.busy:
        return None
    return (after.busy - before.busy) / (after.total - before.total)


@dataclass(frozen=True)
class Board:
    """Everything that joulepace can read or set on one machine.

    The agent sees hardware only through this, so it works alike on a real board
    (`linux.open_board`) and on a mock (`mock.open_mock_board`).
    """

    name: str
    clusters: Sequence[Cluster]
    rails: Sequence[Rail]
    # Whether the counted rails are measured or modelled. It is None if there are none.
    basis: Literal["measured", "modelled"] | None
    # This returns one reading for each cluster.
    cpu_times: Callable[[], Sequence[CpuTime | None]]
    temperature_c: Callable[[], float | None]
    feeds: Sequence[Feed] = ()
    # What stands in the way of setting a frequency, and of knowing the power.
    frequency_problems: Sequence[Problem] = ()
    power_problems: Sequence[Problem] = ()
    # The power problem, if any, of a counted sensor that only this user's rights make unreadable.
    denied: Problem | None = None
