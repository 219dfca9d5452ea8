"""INA231 power sensors through the mainline `ina2xx` hwmon driver."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from joulepace.hal import sysfs
from joulepace.hal.board import Rail, SensorFile
from joulepace.hal.spec import SensorSpec

DEFAULT_PERIOD_MS = 35


def find_rails(root: Path, sensors: Sequence[SensorSpec]) -> list[Rail]:
    """Every INA231, named by its I2C address: hwmon and bus numbers move between boots."""
    chips = []
    for folder in (root / "sys/class/hwmon").glob("hwmon*"):
        device = re.fullmatch(r"(\d+)-([0-9a-f]{4})", (folder / "device").resolve().name)
        if device and sysfs.read_text(folder / "name") == "ina231":
            chips.append((int(device[2], 16), int(device[1]), folder))
    names = {sensor.i2c_address: sensor.rail for sensor in sensors}
    # An added sensor may have the address of a built-in one. The built-in ones share a bus.
    buses = Counter(bus for address, bus, _ in chips if address in names)
    own_bus = max(sorted(buses), key=buses.__getitem__, default=None)
    return [
        Rail(
            names[address] if bus == own_bus and address in names else f"ina231-{bus}-{address:x}",
            SensorFile(folder / "power1_input", watts_per_unit=1e-6),
            (sysfs.read_int(folder / "update_interval") or DEFAULT_PERIOD_MS) / 1000,
        )
        for address, bus, folder in sorted(chips)
    ]
