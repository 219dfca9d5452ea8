"""What `doctor` reports: the board as an agent would find it. Nothing is changed."""

import dataclasses
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from joulepace.agent.measurement import measuring
from joulepace.agent.saved_settings import SavedSettings
from joulepace.agent.topology import describe_clusters
from joulepace.board_configs import BoardChoice
from joulepace.common.errors import InputError
from joulepace.hal import cpufreq, linux
from joulepace.hal.checkup import checkup
from joulepace.hal.sysfs import Problem

# Long enough for a counter to give a power.
WATCH_S = 0.25


@dataclass(frozen=True)
class ClusterFinding:
    name: str
    cpus: tuple[int, ...]
    freqs_khz: tuple[int, ...]
    current_khz: int | None
    governor: str | None
    driver: str | None
    # How a frequency would be set.
    method: str
    # Whether a policy picks its frequency. If not, it is held at its top.
    steered: bool


@dataclass(frozen=True)
class RailFinding:
    name: str
    power_w: float | None
    sensor: str
    counted: bool
    # The other machine that it feeds.
    node: str | None


@dataclass(frozen=True)
class Diagnosis:
    # What `--board` would take. None for a machine known by discovery alone.
    board: str | None
    model: str
    clusters: list[ClusterFinding]
    basis: str | None
    power_w: float | None
    rails: list[RailFinding]
    temperature_c: float | None
    problems: list[str]


def diagnose(root: Path, choice: BoardChoice, state_dir: Path) -> Diagnosis:
    board = linux.open_board(root, choice.spec)
    clusters = cpufreq.find_clusters(root, choice.spec.firmware_clock)
    harmless = dataclasses.replace(board, feeds=[each for each in board.feeds if not each.writes])
    undone = [each.problem for each in board.feeds if each.writes and each.problem]
    with measuring(
        dataclasses.replace(harmless, power_problems=[*board.power_problems, *undone])
    ) as used:
        time.sleep(WATCH_S if board.rails else 0)
    others = [*checkup(root, choice.spec, clusters), *_lease(root, state_dir)]
    return Diagnosis(
        board=choice.board,
        model=board.name,
        clusters=[
            ClusterFinding(
                info.name,
                each.cpus,
                each.freqs_khz,
                each.current_khz(),
                each.governor(),
                each.driver,
                each.method(),
                info.actions_khz is not None,
            )
            for each, info in zip(clusters, describe_clusters(board, choice.spec), strict=False)
        ],
        basis=board.basis,
        power_w=used.power_w,
        rails=[
            RailFinding(rail.name, energy.power_w, rail.sensor, rail.counted, rail.node)
            for rail, energy in zip(board.rails, used.rails, strict=True)
        ],
        temperature_c=board.temperature_c(),
        problems=[*map(str, board.frequency_problems), *used.problems, *map(str, others)],
    )


def _lease(root: Path, state_dir: Path) -> Iterator[Problem]:
    try:
        if SavedSettings.of_machine(root, state_dir).load():
            what = "an agent has changed this board's frequency settings"
            yield Problem(what, "if none is running, put them back with `joulepace restore`")
    except (InputError, OSError) as error:
        yield Problem(f"a lease cannot be read: {error}", "run `joulepace restore` as root")
