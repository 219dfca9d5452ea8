"""CPU frequency through the kernel's cpufreq files and its `userspace` governor.

The limits, `scaling_min_freq` and `scaling_max_freq`, are never written. Reading the maximum gives
the effective cap, thermal throttling included, so "restoring" it could make a throttle permanent.
An operator's own limits therefore stay in force.
"""

import os
from collections.abc import Mapping
from pathlib import Path

from joulepace.hal import sysfs
from joulepace.hal.board import round_up
from joulepace.hal.sysfs import HardwareError

CPU_FOLDER = "sys/devices/system/cpu"
GOVERNOR = "scaling_governor"
SET_SPEED = "scaling_setspeed"
# For drivers that have no frequency list.
STEP_KHZ = 100_000


class CpufreqCluster:
    """One cpufreq policy."""

    def __init__(
        self, root: Path, folder: Path, cpus: tuple[int, ...], freqs_khz: tuple[int, ...]
    ) -> None:
        self.cpus = cpus
        self.freqs_khz = freqs_khz
        self._folder = folder
        self._shared_folder = root / CPU_FOLDER / "cpufreq"

    def current_khz(self) -> int | None:
        for name in ("scaling_cur_freq", "cpuinfo_cur_freq"):
            freq_khz = sysfs.read_int(self._folder / name)
            if freq_khz is not None and 0 < freq_khz <= 2 * self.freqs_khz[-1]:
                return freq_khz
        return None

    def set_khz(self, freq_khz: int) -> None:
        # Checked every time, since boot scripts and other daemons change the governor too.
        if sysfs.read_text(self._folder / GOVERNOR) != "userspace":
            self._take_over()
        sysfs.write(self._folder / SET_SPEED, round_up(self.freqs_khz, freq_khz))

    def save(self) -> dict[str, str]:
        governor = sysfs.read_text(self._folder / GOVERNOR)
        if not governor:
            raise HardwareError(f"cannot read {self._folder / GOVERNOR}; are its CPUs offline?")
        saved = {GOVERNOR: governor}
        if governor == "userspace" and (
            speed_khz := sysfs.read_int(self._folder / SET_SPEED) or self.current_khz()
        ):
            saved[SET_SPEED] = str(speed_khz)
        # The kernel forgets a governor's tuning when its last cluster leaves it.
        for path in sorted(self._tunables_folder(governor).glob("*")):
            if path.stat().st_mode & 0o200 and (value := sysfs.read_text(path)):
                saved[f"{governor}/{path.name}"] = value
        return saved

    def restore(self, saved: Mapping[str, str]) -> None:
        failures = []
        # The governor goes first: the other files only work under it.
        for key in sorted(saved, key=lambda key: key != GOVERNOR):
            governor, _, name = key.rpartition("/")
            path = (self._tunables_folder(governor) if governor else self._folder) / name
            try:
                if key == SET_SPEED or sysfs.read_text(path) != saved[key]:
                    sysfs.write(path, saved[key])
            except HardwareError as error:
                failures.append(str(error))
        if failures:
            raise HardwareError("; ".join(failures))

    def problem(self) -> str | None:
        path = self._folder / GOVERNOR
        if os.access(path, os.W_OK):
            return None
        return f"{path} is not writable, so frequency cannot be set; run the agent as root"

    def _take_over(self) -> None:
        # The list of available governors is no guide: this write loads the module.
        try:
            sysfs.write(self._folder / GOVERNOR, "userspace")
        except HardwareError as error:
            driver = sysfs.read_text(self._folder / "scaling_driver")
            raise HardwareError(
                f"{error}; the driver ({driver}) must offer the userspace governor: try "
                "`modprobe cpufreq_userspace`, or put intel_pstate or amd-pstate in passive mode"
            ) from None

    def _tunables_folder(self, governor: str) -> Path:
        own = self._folder / governor
        return own if own.is_dir() else self._shared_folder / governor


def find_clusters(root: Path) -> list[CpufreqCluster]:
    """The online policies, by lowest CPU. Old kernels have `cpuK/cpufreq` and no `policyN`."""
    base = root / CPU_FOLDER
    found: dict[tuple[int, ...], CpufreqCluster] = {}
    for folder in [*sorted(base.glob("cpufreq/policy*")), *sorted(base.glob("cpu[0-9]*/cpufreq"))]:
        cpus = tuple(sorted(sysfs.read_ints(folder / "related_cpus")))
        if cpus and cpus not in found and (freqs_khz := _frequencies(folder)):
            found[cpus] = CpufreqCluster(root, folder, cpus, freqs_khz)
    return [found[cpus] for cpus in sorted(found)]


def _frequencies(folder: Path) -> tuple[int, ...]:
    listed = sysfs.read_ints(folder / "scaling_available_frequencies")
    low_khz = sysfs.read_int(folder / "cpuinfo_min_freq")
    high_khz = sysfs.read_int(folder / "cpuinfo_max_freq")
    if not listed and low_khz and high_khz:
        listed = [*range(low_khz, high_khz, STEP_KHZ), high_khz]
    return tuple(sorted({each for each in listed if each > 0}))
