"""Finds the energy counters of Intel's and AMD's processors, through powercap."""

from collections import Counter
from pathlib import Path

from joulepace.hal import sysfs
from joulepace.hal.rails import CounterFile, FoundSensors, Rail, rail_name
from joulepace.hal.spec import BoardSpec

PERIOD_S = 0.1
# No zone draws more. So this bounds how soon a counter can wrap.
MAX_ZONE_W = 2000.0


def find(root: Path, spec: BoardSpec) -> FoundSensors:
    """Find the RAPL zones, and count those that do not overlap."""
    # The pattern leaves out intel-rapl-mmio, a second view of the same package.
    folders = sorted((root / "sys/class/powercap").glob("intel-rapl:*"))
    kinds = {
        folder.name: rail_name(sysfs.read_text(folder / "name") or folder.name)
        for folder in folders
    }
    has_package = any(kind.startswith("package") for kind in kinds.values())
    # `core` and `uncore` lie inside a package and `dram` does not. `psys` holds them all.
    counted = ("package", "dram") if has_package else ("psys",)
    repeats = Counter(kinds.values())
    found = FoundSensors()
    for folder in folders:
        kind = kinds[folder.name]
        parent = kinds.get(folder.name.rpartition(":")[0])
        name = f"{parent}-{kind}" if parent and repeats[kind] > 1 else kind
        range_uj = sysfs.read_positive(folder / "max_energy_range_uj") or 0
        period_s = min(PERIOD_S, range_uj / 1e6 / MAX_ZONE_W / 2) or PERIOD_S
        source = CounterFile(folder / "energy_uj", 1e-6, range_uj)
        found.rails.append(Rail(name, source, period_s, "rapl", kind.startswith(counted)))
    return found
