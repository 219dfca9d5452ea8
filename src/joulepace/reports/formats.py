"""What a report reads of the JSON that commands print and pools save. Other keys are skipped."""

from dataclasses import dataclass, field
from typing import Annotated, TypeVar

from joulepace.common.schema import Rule
from joulepace.learning.profiles import LoopProfile
from joulepace.pool.energy.usage import EnergyUsage
from joulepace.pool.history import LoopHistory
from joulepace.reports.packet_samples import Packet
from joulepace.sim.score import Score
from joulepace.sim.series import Figure, Series

FORMAT = 1

T = TypeVar("T")
_Few = Annotated[tuple[T, ...], Rule("a list of 1 to 100", lambda all: 0 < len(all) <= 100)]


def heading(kind: str) -> dict[str, object]:
    """What the output of a command starts with, for a report to know it by."""
    return {"format": FORMAT, "kind": kind}


@dataclass(frozen=True)
class Simulated:
    policy: str
    energy_j: Figure
    rail_energy_j: Figure
    saving: Figure
    qsr: Figure | None
    pnq: Figure | None
    pnr: Figure
    reward: Figure
    switches: Figure
    ci95: dict[str, Figure | None]
    series: Series


@dataclass(frozen=True)
class Simulation:
    workload: str
    load: str
    nodes: int
    seed: int
    seeds: int
    intervals: int
    event: str | None
    parking: str | None
    target_ms: Figure
    statistic: str
    results: _Few[Simulated]


@dataclass(frozen=True)
class Tested(Score):
    policy: str
    last_third: Score
    series: Series


@dataclass(frozen=True)
class Testbed:
    workload: str
    load: str
    nodes: int
    seconds: Figure
    target_ms: Figure
    statistic: str
    results: _Few[Tested]


@dataclass(frozen=True)
class Loop(EnergyUsage):
    name: str
    schedule: str
    calls: int
    seconds: Figure
    chunks: int
    imbalance: Figure
    history: LoopHistory


@dataclass(frozen=True)
class Loops(EnergyUsage):
    loops: tuple[Loop, ...]
    # Ended loops that the pool has not kept.
    forgotten_loops: int = field(default=0, kw_only=True)


@dataclass(frozen=True)
class Wave:
    particles: int
    steps: int
    mean_x: Figure
    width: Figure
    mean_y: Figure | None
    width_y: Figure | None
    transmission: Figure | None
    packet: Packet


@dataclass(frozen=True)
class Qtm(Loops, Wave):
    pass


@dataclass(frozen=True)
class Governed:
    policy: str
    days: _Few[Score]
    series: Series


@dataclass(frozen=True)
class Governing:
    target_ms: Figure
    results: _Few[Governed]


@dataclass(frozen=True)
class Demo:
    govern: Governing
    qtm: Qtm
    qtm_serial: Qtm


@dataclass(frozen=True)
class Lessons:
    loops: dict[str, tuple[LoopProfile, ...]]
