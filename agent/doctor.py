"""Examines the board as an agent would find it, for `joulepace doctor`. It only reads."""

import dataclasses
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from joulepace.agent.ceiling import Ceiling
from joulepace.agent.measurement import measuring
from joulepace.agent.rule_follower import rule_obstacle
from joulepace.agent.saved_settings import SavedSettings
from joulepace.agent.stored_limit import describe
from joulepace.agent.topology import describe_clusters
from joulepace.board_configs import BoardChoice
from joulepace.common.errors import InputError
from joulepace.hal import cpufreq, linux
from joulepace.hal.checkup import checkup
from joulepace.hal.sysfs import Problem

# The sensors are watched for long enough that an energy counter gives a power.
WATCH_S = 0.25


@dataclass(frozen=True)
class ClusterFinding:
    """What the doctor has found out about one cluster."""

    name: str
    cpus: tuple[int, ...]
    freqs_khz: tuple[int, ...]
    current_khz: int | None
    governor: str | None
    driver: str | None
    # How a frequency would be set.
    method: str
    # Whether a policy picks its frequency. If not, it runs at its top whenever it has work.
    steered: bool


@dataclass(frozen=True)
class RailFinding:
    """What the doctor has found out about one rail."""

    name: str
    power_w: float | None
    sensor: str
    counted: bool
    # The other machine that it feeds.
    node: str | None


@dataclass(frozen=True)
class Diagnosis:
    """The doctor's whole report. Its fields are the keys under `--json`."""

    # The value that `--board` would take, or None for a machine known by discovery alone.
    board: str | None
    model: str
    clusters: list[ClusterFinding]
    basis: str | None
    power_w: float | None
    rails: list[RailFinding]
    temperature_c: float | None
    problems: list[str]
    # Why an agent could not follow a speed rule here, or None if it could.
    rule_obstacle: str | None


def diagnose(root: Path, choice: BoardChoice, state_dir: Path) -> Diagnosis:
    """Open the board, read its sensors briefly, and list every problem with its remedy."""
    board = linux.open_board(root, choice.spec)
    clusters = cpufreq.find_clusters(root, choice.spec.firmware_clock)
    # A feed that would change a setting is not run, so what it would mend remains a problem.
    unmended = [feed.problem for feed in board.feeds if feed.writes and feed.problem]
    read_only_board = dataclasses.replace(
        board,
        feeds=[feed for feed in board.feeds if not feed.writes],
        power_problems=[*board.power_problems, *unmended],
    )
    with measuring(read_only_board) as measurement:
        if board.rails:
            time.sleep(WATCH_S)
    others = [
        *checkup(root, choice.spec, clusters),
        *_lease_problems(root, state_dir),
        *_limit_problems(root, state_dir),
    ]
    infos = describe_clusters(board, choice.spec)
    return Diagnosis(
        board=choice.board,
        model=board.name,
        clusters=[
            ClusterFinding(
                info.name,
                cluster.cpus,
                cluster.freqs_khz,
                cluster.current_khz(),
                cluster.governor(),
                cluster.driver,
                cluster.method(),
                info.actions_khz is not None,
            )
            for cluster, info in zip(clusters, infos, strict=False)
        ],
        basis=board.basis,
        power_w=measurement.power_w,
        rails=[
            RailFinding(rail.name, energy.power_w, rail.sensor, rail.counted, rail.node)
            for rail, energy in zip(board.rails, measurement.rails, strict=True)
        ],
        temperature_c=board.temperature_c(),
        problems=[*map(str, board.frequency_problems), *measurement.problems, *map(str, others)],
        rule_obstacle=rule_obstacle(board, infos),
    )


def _limit_problems(root: Path, state_dir: Path) -> Iterator[Problem]:
    remedy = "it stays until the controller or `joulepace restore` lifts it"
    ceiling = Ceiling.of_machine((), root, state_dir)
    try:
        if found := ceiling.find_limit():
            yield Problem(f"this board keeps to {describe(*found)}", remedy)
        elif ceiling.is_set():
            yield Problem("a power limit has left a ceiling on this board's frequency", remedy)
    except (InputError, OSError) as error:
        yield Problem(f"a ceiling cannot be read: {error}", "run `joulepace restore` as root")


def _lease_problems(root: Path, state_dir: Path) -> Iterator[Problem]:
    try:
        if SavedSettings.of_machine(root, state_dir).load():
            what = "an agent has changed this board's frequency settings"
            yield Problem(what, "if none is running, put them back with `joulepace restore`")
    except (InputError, OSError) as error:
        yield Problem(f"a lease cannot be read: {error}", "run `joulepace restore` as root")
