"""Puts a `Board` together from what the kernel shows under a root."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path

from joulepace.hal import cpufreq, ina231, sysfs, thermal
from joulepace.hal.board import Board, Rail, SensorFile
from joulepace.hal.cpu_time import read_cpu_times
from joulepace.hal.power_model import ModelledRails
from joulepace.hal.spec import BoardSpec


def identify(root: Path, specs: Sequence[BoardSpec]) -> BoardSpec | None:
    """Whole strings are compared, because "XU3" is also the start of "XU3 Lite"."""
    for tree in (root / "sys/firmware/devicetree/base", root / "proc/device-tree"):
        compatible = (sysfs.read_text(tree / "compatible") or "").split("\0")[0]
        model = sysfs.read_text(tree / "model")
        for spec in specs:
            if spec.compatible == compatible or spec.name == model:
                return spec
    return None


def boot_id(root: Path) -> str | None:
    return sysfs.read_text(root / "proc/sys/kernel/random/boot_id")


def open_board(root: Path, spec: BoardSpec | None) -> Board:
    clusters = cpufreq.find_clusters(root)
    problems = [problem for cluster in clusters if (problem := cluster.problem())]
    if not clusters:
        problems.append(
            f"no cpufreq policy under {root / cpufreq.CPU_FOLDER}, so frequency cannot be set; "
            "to try joulepace without one, pass --mock odroid-xu3"
        )
    cpu_times = functools.partial(read_cpu_times, root, [each.cpus for each in clusters])
    rails = ina231.find_rails(root, spec.ina231 if spec else ())
    problems += _sensor_problems(rails, spec)
    model = ModelledRails(spec, clusters, cpu_times) if spec and clusters and not rails else None
    return Board(
        name=spec.name if spec else "unknown board",
        clusters=clusters,
        rails=model.rails if model else rails,
        basis="measured" if rails else "modelled" if model else None,
        cpu_times=cpu_times,
        temperature_c=functools.partial(thermal.hottest_c, thermal.find_zones(root)),
        refresh=model.refresh if model else None,
        problems=problems,
    )


def _sensor_problems(rails: Sequence[Rail], spec: BoardSpec | None) -> list[str]:
    problems = [
        f"{rail.source.path} cannot be read; let this user read it, or run the agent as root"
        for rail in rails
        if isinstance(rail.source, SensorFile) and not os.access(rail.source.path, os.R_OK)
    ]
    found = {rail.name for rail in rails}
    if spec and (missing := [each.rail for each in spec.ina231 if each.rail not in found]):
        problems.append(
            f"no INA231 found for {', '.join(missing)}; load the ina2xx driver, "
            "or pass --board odroid-xu4 if this is an XU4 on an XU3 device tree"
        )
    if not spec and not rails:
        problems.append("no power sensor and no board file, so energy is unknown")
    return problems
