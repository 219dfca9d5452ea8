"""Puts a `Board` together from what the kernel shows under a root."""

import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from joulepace.hal import cpufreq, sysfs, thermal
from joulepace.hal.board import Board
from joulepace.hal.cpu_time import read_cpu_times
from joulepace.hal.cpufreq import CpufreqCluster
from joulepace.hal.power_model import ModelledRails
from joulepace.hal.sensors.access import denial
from joulepace.hal.sensors.discovery import survey
from joulepace.hal.spec import BoardSpec
from joulepace.hal.sysfs import Problem


def _device_tree(root: Path, name: str) -> str | None:
    trees = (root / "sys/firmware/devicetree/base", root / "proc/device-tree")
    return next(filter(None, (sysfs.read_text(tree / name) for tree in trees)), None)


def _model(root: Path) -> str:
    """Cut down to what a message may carry."""
    text = (_device_tree(root, "model") or "")[:200]
    return "".join(each if each.isprintable() else " " for each in text).strip()


def identify(root: Path, specs: Mapping[str, BoardSpec]) -> str | None:
    """The key of the spec that fits. Whole strings are compared: "XU3" also starts "XU3 Lite"."""
    # The most specific entry comes first.
    for entry in (_device_tree(root, "compatible") or "").split("\0"):
        for key, spec in specs.items():
            if entry in spec.compatible:
                return key
    model = _model(root)
    cpu_info = sysfs.read_text(root / "proc/cpuinfo") or ""
    vendor = re.search(r"^vendor_id\s*: *(\S+)", cpu_info, re.MULTILINE)
    for key, spec in specs.items():
        if (model and spec.name == model) or (vendor and vendor[1] in spec.cpu_vendors):
            return key
    return None


def boot_id(root: Path) -> str | None:
    return sysfs.read_text(root / "proc/sys/kernel/random/boot_id")


def open_board(root: Path, spec: BoardSpec, *, own_sensors: bool = True) -> Board:
    """It changes nothing. An empty `spec` leaves everything to discovery."""
    clusters = cpufreq.find_clusters(root, spec.firmware_clock)
    cpu_times = functools.partial(read_cpu_times, root, [each.cpus for each in clusters])
    found = survey(root, spec, own_sensors=own_sensors)
    steered = {known.name for each in clusters if (known := spec.cluster_of(each.cpus))} & {
        each.name for each in spec.cluster if each.actions_mhz or each.steered
    }
    # A small cluster can idle below a sensor's resolution. A big one that is online cannot.
    rails = [
        replace(each, never_zero=True) if each.name in steered else each for each in found.rails
    ]
    denied = denial([each for each in rails if each.counted or each.node], found.feeds)
    board = Board(
        name=spec.name or _model(root) or "unknown board",
        clusters=clusters,
        rails=rails,
        basis="measured",
        cpu_times=cpu_times,
        temperature_c=functools.partial(thermal.hottest_c, thermal.find_zones(root)),
        feeds=found.feeds,
        frequency_problems=list(_frequency_problems(root, clusters, spec)),
        power_problems=[denied] if denied else found.problems,
        denied=denied,
    )
    if spec.metered_by or any(each.counted for each in rails):
        return board
    if clusters and all(spec.has_model_for(each.cpus) for each in clusters):
        model = ModelledRails(spec, clusters, cpu_times)
        modelled = {each.name for each in model.rails}
        rails = [*model.rails, *(each for each in rails if each.name not in modelled)]
        return replace(board, basis="modelled", rails=rails, feeds=[model, *found.feeds])
    remedy = "attach a meter and pass --meter, or give a board file a power model"
    if spec.cpu_vendors:
        remedy = f"run `modprobe intel_rapl_msr` (virtual machines have no RAPL), {remedy}"
    unknown = Problem("there is no power sensor and no model, so energy is unknown", remedy)
    return replace(board, basis=None, power_problems=[*board.power_problems, unknown])


def _frequency_problems(
    root: Path, clusters: Sequence[CpufreqCluster], spec: BoardSpec
) -> Iterator[Problem]:
    if not clusters:
        yield Problem(
            f"there is no cpufreq policy under {root / cpufreq.CPU_FOLDER}, so no frequency to set",
            "on a server, let the OS control power in the BIOS; in a virtual machine, "
            "try joulepace with `agent --mock odroid-xu3`",
        )
    # systemd-tmpfiles expands no wildcard right under a link, as cpuK/cpufreq is on newer kernels.
    is_old = any(each.folder.name == "cpufreq" for each in clusters)
    folders = "cpu*/cpufreq" if is_old else "cpufreq/policy*"
    grant = (
        "run as root, use `joulepace deploy`, or put this in /etc/tmpfiles.d/cpufreq.conf and run "
        f"`systemd-tmpfiles --create`: z /{cpufreq.CPU_FOLDER}/{folders}/scaling_[gms]* "
        f"0664 root {os.getegid()}"
    )
    if shut := [path for cluster in clusters for path in cluster.unwritable()]:
        yield Problem(f"{shut[0]} is not writable, so frequency cannot be set", grant)
    elif any(each.method() == "userspace" and each.would_lose_tuning() for each in clusters):
        yield Problem("this user could not put the governor's tuning back after a lease", grant)
    if strays := [each for each in clusters if spec.cluster and not spec.cluster_of(each.cpus)]:
        yield Problem(
            f"the board file for {spec.name} has no cluster with {strays[0].label}",
            "check --board, or add that cluster to the file",
        )
