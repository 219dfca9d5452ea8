"""Reads the temperature, and whether the kernel is holding the clock down because of it."""

from collections.abc import Sequence
from pathlib import Path

from joulepace.hal import sysfs

_CPU_CHIPS = ("coretemp", "k10temp", "zenpower")


def find_zones(root: Path) -> list[Path]:
    """Return the CPU's temperature files, or those of all zones if none is named for the CPU."""
    zones = sorted((root / "sys/class/thermal").glob("thermal_zone*"))
    types = {zone: (sysfs.read_text(zone / "type") or "").lower() for zone in zones}
    on_cpu = [zone / "temp" for zone in zones if "cpu" in types[zone] or "pkg" in types[zone]]
    # AMD's processors have no zone.
    chips = [
        folder / "temp1_input"
        for folder in sorted((root / "sys/class/hwmon").glob("hwmon*"))
        if sysfs.read_text(folder / "name") in _CPU_CHIPS
    ]
    return on_cpu or chips or [zone / "temp" for zone in zones]


def hottest_c(zones: Sequence[Path]) -> float | None:
    """Return the highest plausible temperature in these files, or None."""
    readings = [value / 1000 for zone in zones if (value := sysfs.read_int(zone)) is not None]
    # A zone without a sensor gives absolute zero, or the limit of its register.
    return max((celsius for celsius in readings if -60 < celsius < 200), default=None)


def is_throttling(root: Path, cpus: Sequence[int]) -> bool:
    """Return whether a cooling device is slowing these CPUs.

    Only newer kernels say which CPUs a cooling device slows. On the others it counts for all.
    """
    ours = {f"cpufreq-cpu{cpu}" for cpu in cpus} | {"Processor"}
    for device in (root / "sys/class/thermal").glob("cooling_device*"):
        kind = sysfs.read_text(device / "type") or ""
        slows_us = kind in ours or kind.startswith("thermal-cpufreq")
        if slows_us and (sysfs.read_int(device / "cur_state") or 0) > 0:
            return True
    return False
