"""Reads the busy time of CPUs from `/proc/stat`."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from joulepace.hal import sysfs
from joulepace.hal.board import CpuTime

# Columns past the eighth repeat guest time, which the first two include.
_LINE = re.compile(r"(cpu[0-9]*)((?: +[0-9]{1,20}){8}(?= )|(?: +[0-9]{1,20}){4,8} *$)")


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
            by_label[label] = CpuTime(sum(ticks) - idle_and_waiting, sum(ticks))
    sums: list[CpuTime | None] = []
    for cpus in groups:
        online = [by_label[f"cpu{cpu}"] for cpu in cpus if f"cpu{cpu}" in by_label]
        busy = sum(times.busy for times in online)
        total = sum(times.total for times in online)
        sums.append(CpuTime(busy, total) if online else None)
    return sums
