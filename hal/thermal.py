"""Temperature from the kernel's thermal zones."""

from collections.abc import Sequence
from pathlib import Path

from joulepace.hal import sysfs


def find_zones(root: Path) -> list[Path]:
    """The temperature files of the CPU's zones, or of all zones if none is named for the CPU."""
    zones = sorted((root / "sys/class/thermal").glob("thermal_zone*"))
    types = {zone: (sysfs.read_text(zone / "type") or "").lower() for zone in zones}
    on_cpu = [zone for zone in zones if "cpu" in types[zone] or "pkg" in types[zone]]
    return [zone / "temp" for zone in on_cpu or zones]


def hottest_c(zones: Sequence[Path]) -> float | None:
    readings = [value / 1000 for zone in zones if (value := sysfs.read_int(zone)) is not None]
    return max(readings, default=None)
