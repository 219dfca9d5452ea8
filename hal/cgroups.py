"""Reads cgroups of either version: their CPU time, and how they share the CPUs."""

import re
from pathlib import Path, PurePosixPath

from joulepace.hal import sysfs

FOLDER = "sys/fs/cgroup"
# Version 1 has a tree for each controller, and these two usually share one.
_V1_ACCOUNTING = ("cpu,cpuacct", "cpuacct,cpu", "cpuacct")
_V1_SCHEDULING = ("cpu,cpuacct", "cpuacct,cpu", "cpu")
_USAGE = re.compile(r"^usage_usec ([0-9]{1,20})$", re.MULTILINE)


def read_cpu_s(root: Path, cgroup: str) -> tuple[float, int] | None:
    """Return the CPU time of a cgroup, and a number that changes when it is made anew."""
    base, name = root / FOLDER, cgroup.strip("/")
    try:
        for tree in ("", *_V1_ACCOUNTING, "unified"):
            folder = base / tree / name
            if match := _USAGE.search(sysfs.read_text(folder / "cpu.stat") or ""):
                return int(match[1]) / 1e6, folder.stat().st_ino
            text = sysfs.read_text(folder / "cpuacct.usage") or ""
            if re.fullmatch("[0-9]{1,20}", text):
                return int(text) / 1e9, folder.stat().st_ino
    except OSError:
        pass
    return None


def own_cpu_cgroup(root: Path) -> tuple[Path, PurePosixPath]:
    """Return the top of the tree that has the CPU controller, and this process's path in it."""
    base, unified = root / FOLDER, ""
    for line in (sysfs.read_text(root / "proc/self/cgroup") or "").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if "cpu" in controllers.split(","):
            tree = next((base / name for name in _V1_SCHEDULING if (base / name).is_dir()), base)
            return tree, PurePosixPath(path.strip("/"))
        if not controllers:
            unified = path
    return base, PurePosixPath(unified.strip("/"))


def scheduling_group(tree: Path, cgroup: PurePosixPath) -> PurePosixPath:
    """Return the nearest cgroup, from this one upwards, that has a share of the CPUs of its own."""
    for group in (cgroup, *cgroup.parents):
        if any(sysfs.read_text(tree / group / name) for name in ("cpu.weight", "cpu.shares")):
            return group
    return PurePosixPath()


def is_idle(folder: Path) -> bool:
    """Return whether a cgroup gets at most a fiftieth of the usual share."""
    return (
        sysfs.read_int(folder / "cpu.idle") == 1
        or (sysfs.read_int(folder / "cpu.weight") or 100) <= 2
        or (sysfs.read_int(folder / "cpu.shares") or 1024) <= 20
    )


def make_idle(folder: Path) -> None:
    """Give a cgroup the least share that the kernel offers, or raise `HardwareError`."""
    # The first file came with Linux 5.15, and the last is that of version 1.
    for name, value in (("cpu.idle", 1), ("cpu.weight", 1)):
        if (folder / name).exists():
            sysfs.write(folder / name, value)
            return
    sysfs.write(folder / "cpu.shares", 2)
