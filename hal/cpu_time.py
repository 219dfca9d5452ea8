"""Reads the busy time of CPUs and the number of runnable tasks from `/proc/stat`."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from joulepace.hal import sysfs
from joulepace.hal.board import CpuTime

# Columns past the eighth repeat guest time, which the first two include.
_LINE = re.compile(r"(cpu[0-9]*)((?: +[0-9]{1,20}){8}(?= )|(?: +[0-9]{1,20}){4,8} *$)")
_RUNNABLE = re.compile(r"^procs_running +([0-9]{1,6}) *$", re.MULTILINE)


def read_cpu_times(root: Path, groups: Iterable[Sequence[int | str]]) -> list[CpuTime | None]:
    """Return the summed times of each group of CPUs, or None for a group that is all offline.

    The CPU "" stands for the whole machine.
    """
    by_label = {}
    for line in (sysfs.read_text(root / "proc/stat") or "").splitlines():
        if match := _LINE.match(line):
            label = match[1]
            ticks = [int(word) for word in match[2].split()]
            idle_and_waiting = sum(ticks[3:5])
            by_label[label] = CpuTime(sum(ticks) - idle_and_waiting, sum(ticks), ticks[1])
    sums: list[CpuTime | None] = []
    for cpus in groups:
        online = [by_label[f"cpu{cpu}"] for cpu in cpus if f"cpu{cpu}" in by_label]
        sums.append(CpuTime(*map(sum, zip(*online, strict=True))) if online else None)
    return sums


def read_runnable(root: Path) -> int | None:
    """Return the number of runnable tasks other than the caller, or None if it is unknown."""
    path = root / "proc/stat"
    match = _RUNNABLE.search(sysfs.read_text(path) or "")
    if not match:
        return None
    # A sandbox's kernel may always show zero, although the reader is running.
    count = int(match[1]) - (1 if counts_reader(path) else 0)
    return count if count >= 0 else None


def counts_reader(path: Path) -> bool:
    """Return whether a file is the kernel's own, which counts the task that reads it."""
    try:
        return path.stat().st_dev == Path("/proc/stat").stat().st_dev
    except OSError:
        return False


def quick_count_path(root: Path) -> Path | None:
    """Return the kernel's `loadavg`, if that has the same count of tasks as `proc/stat`."""
    paths = [root / "proc/stat", Path("/proc/loadavg"), Path("/proc/self")]
    try:
        # In a container, either file may be an imitation that is mounted over the kernel's.
        return paths[1] if len({path.stat().st_dev for path in paths}) == 1 else None
    except OSError:
        return None
