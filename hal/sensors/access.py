"""Finds the sensors that this user may not use, and words a remedy that survives a reboot."""

import os
from collections.abc import Sequence
from pathlib import Path

from joulepace.hal import sysfs
from joulepace.hal.rails import Cell, Feed, Rail, SensorFile
from joulepace.hal.sensors.ina231_vendor import EnableSwitch
from joulepace.hal.sysfs import Problem

# For each driver: what udev matches, and the files to open up.
_RULES = {
    "rapl": ('SUBSYSTEM=="powercap"', "energy_uj"),
    "ina2xx": ('SUBSYSTEM=="hwmon"', "power1_input"),
    "ina3221": ('SUBSYSTEM=="iio|hwmon"', "*_input /sys%p/rail_name_*"),
    "ina231-vendor": ('SUBSYSTEM=="i2c", DRIVER=="INA231"', "sensor_W /sys%p/enable"),
}


def find_access_problem(rails: Sequence[Rail], feeds: Sequence[Feed]) -> Problem | None:
    """Return the first sensor file that this user lacks the rights to, with a remedy."""
    for rail in rails:
        source = rail.source
        if isinstance(source, Cell):
            if source.device and _is_denied(source.device, os.R_OK | os.W_OK):
                what = f"this user may not open {source.device}"
                return Problem(what, "add it to that file's group, which is usually dialout")
            continue
        current_path = source.current_path if isinstance(source, SensorFile) else None
        for path in filter(None, (source.path, current_path)):
            if _is_denied(path, os.R_OK):
                return Problem(f"this user may not read {path}", _udev_remedy(rail.sensor, "g+r"))
    if any(rail.sensor == "ina231-vendor" for rail in rails):
        for path in (
            path for feed in feeds if isinstance(feed, EnableSwitch) for path in feed.switched_off()
        ):
            if _is_denied(path, os.W_OK):
                what = f"this user may not write {path}, and the sensor reads zero until it is 1"
                return Problem(what, _udev_remedy("ina231-vendor", "g+rw"))
    return None


def _is_denied(path: Path, mode: int) -> bool:
    return sysfs.may(path, os.F_OK) and not sysfs.may(path, mode)


def _udev_remedy(sensor: str, mode: str) -> str:
    match, files = _RULES[sensor]
    commands = f"chgrp {os.getegid()} /sys%p/{files}; chmod {mode} /sys%p/{files}"
    return (
        "run as root, or put this udev rule in /etc/udev/rules.d/60-power.rules and run "
        f"`udevadm trigger`: {match}, RUN+=\"/bin/sh -c '{commands}'\""
    )
