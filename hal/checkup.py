"""Looks for what would disturb a governed board. It only reads."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from joulepace.hal import cpufreq, sysfs, thermal
from joulepace.hal.cpufreq import CpufreqCluster
from joulepace.hal.cpufreq_limits import MAX
from joulepace.hal.sensors import devices, pmic
from joulepace.hal.spec import CHIPS, BoardSpec
from joulepace.hal.sysfs import HardwareError, Problem

# Services that set governors or limits, by the 15 characters that the kernel keeps of their name.
_COMPETING_DAEMONS = {
    "auto-cpufreq": "auto-cpufreq",
    "cpufreqd": "cpufreqd",
    "power-profiles-": "power-profiles-daemon",
    "tuned": "tuned",
}
# Services that do the same, but run at boot or on events and then exit.
_COMPETING_UNITS = ("ondemand", "tlp", "cpupower")
# The low bits of `vcgencmd get_throttled`.
_FIRMWARE_FLAGS = ("under-voltage", "a capped clock", "throttling", "the soft temperature limit")


def checkup(root: Path, spec: BoardSpec, clusters: Sequence[CpufreqCluster]) -> list[Problem]:
    """Return every problem that would disturb governing, each with its remedy."""
    return [
        *_offline_cpus(root),
        *_caps(root, clusters),
        *_competing_programs(root),
        *_unbound_sensors(root, spec),
        *_firmware_throttling(spec),
        *_numbered_ports(spec),
    ]


def _offline_cpus(root: Path) -> Iterator[Problem]:
    names = (path.name.removeprefix("cpu") for path in (root / cpufreq.CPU_FOLDER).glob("cpu*"))
    cpus = [int(name) for name in names if name.isdecimal()]
    offline = [cpu for cpu in cpus if not cpufreq.is_cpu_online(root, cpu)]
    if offline:
        yield Problem(
            f"CPU {sysfs.cpu_list(offline)} is offline, and will be left out",
            f"to use it, write 1 to /{cpufreq.CPU_FOLDER}/cpuN/online before the agent starts",
        )


def _caps(root: Path, clusters: Sequence[CpufreqCluster]) -> Iterator[Problem]:
    capped: dict[tuple[int, bool], list[int]] = {}
    for cluster in clusters:
        cap_khz = sysfs.read_int(cluster.folder / MAX)
        if cap_khz and cap_khz < cluster.freqs_khz[-1]:
            is_hot = thermal.is_throttling(root, cluster.cpus)
            capped.setdefault((cap_khz, is_hot), []).extend(cluster.cpus)
    for (cap_khz, is_hot), cpus in capped.items():
        what = f"CPU {sysfs.cpu_list(cpus)} is capped at {cap_khz / 1000:g} MHz"
        if is_hot:
            yield Problem(f"{what} by thermal throttling", "improve the board's cooling")
        else:
            yield Problem(what, f"raise its {MAX}, unless you or a running agent meant this")


def _competing_programs(root: Path) -> Iterator[Problem]:
    running = {sysfs.read_text(path) for path in (root / "proc").glob("[0-9]*/comm")}
    wanted = root / "etc/systemd/system/multi-user.target.wants"
    units = [unit for name, unit in _COMPETING_DAEMONS.items() if name in running]
    units += [unit for unit in _COMPETING_UNITS if (wanted / f"{unit}.service").is_symlink()]
    for unit in units:
        yield Problem(f"{unit} also sets CPU frequencies", f"run `systemctl disable --now {unit}`")
    settings = sysfs.read_text(root / "etc/default/cpufrequtils") or ""
    if re.search(r"^ENABLE=[\"']?true", settings, re.MULTILINE):
        yield Problem(
            "/etc/default/cpufrequtils sets a governor and limits at boot",
            "set ENABLE=false there, or start the agent after it",
        )
    if match := re.search(r"(?<!\S)governor=(\S+)", sysfs.read_text(root / "proc/cmdline") or ""):
        yield Problem(
            f"on Hardkernel's images, {match[0]} on the kernel's command line is applied again "
            "a minute after boot",
            "remove it from boot.ini",
        )


def _unbound_sensors(root: Path, spec: BoardSpec) -> Iterator[Problem]:
    """Find the sensors that the device tree declares and no hwmon driver has taken."""
    declared = {sensor.i2c_address for sensor in spec.ina231}
    working = {(chip.bus, chip.address) for chip in devices.hwmon_chips(root, CHIPS)}
    for device in sorted((root / "sys/bus/i2c/devices").glob("*-*")):
        location, kind = devices.i2c_location(device.name), sysfs.read_text(device / "name")
        if location and kind in CHIPS and location not in working and location[1] not in declared:
            yield Problem(
                f"the device tree has an {kind} at {location[1]:#x}, and hwmon does not",
                "run `modprobe ina2xx`, blacklist ina2xx_adc, and look for I2C errors in dmesg",
            )


def _firmware_throttling(spec: BoardSpec) -> Iterator[Problem]:
    # Without the tool there is nothing to learn, and a Pi 5's sensor driver reports its absence.
    with contextlib.suppress(HardwareError):
        answer = pmic.vcgencmd("get_throttled") if spec.firmware_clock else ""
        if match := re.search(r"throttled=0x([0-9a-f]+)", answer):
            # Bits 16 to 19 remember what bits 0 to 3 have been since boot.
            bits = int(match[1], 16) | int(match[1], 16) >> 16
            flags = [flag for bit, flag in enumerate(_FIRMWARE_FLAGS) if bits >> bit & 1]
            if flags:
                yield Problem(
                    f"since boot, the firmware has seen {' and '.join(flags)}",
                    "use a stronger supply for under-voltage, and better cooling for the rest",
                )


def _numbered_ports(spec: BoardSpec) -> Iterator[Problem]:
    for meter in spec.meter:
        if re.fullmatch(r"/dev/tty(USB|ACM)\d+", meter.port):
            yield Problem(
                f"{meter.port} may get another number when it is plugged in again",
                "give its name under /dev/serial/by-id or /dev/serial/by-path instead",
            )
