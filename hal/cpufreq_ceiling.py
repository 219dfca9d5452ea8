"""Keeps a cpufreq policy under a ceiling through its limits, which bind every governor."""

import math
import time
from collections.abc import Callable

from joulepace.hal.cap_watch import ROUNDING_SHARE
from joulepace.hal.cpufreq_limits import CpufreqLimits

# The kernel shows a new limit within this time.
SETTLING_S = 0.1


class CpufreqCeiling:
    """One ceiling, with the user's own limits, which it lowers and never raises."""

    def __init__(self, limits: CpufreqLimits, own_khz: tuple[int, int], khz: int) -> None:
        self.khz = khz
        self._limits = limits
        self._own_khz = own_khz
        # This is infinite until a write has succeeded.
        self._written_s = math.inf

    @property
    def limits_khz(self) -> tuple[int, int]:
        """The minimum and the maximum that it asks for."""
        return min(self._own_khz[0], self.khz), min(self._own_khz[1], self.khz)

    @property
    def is_settling(self) -> bool:
        """Whether the files may not show what it asks for."""
        return time.monotonic() < self._written_s + SETTLING_S

    def is_in_force(self, own_khz: tuple[int, int], khz: int) -> bool:
        """Return whether it is the ceiling that is described, and the files show it."""
        if (own_khz, khz) != (self._own_khz, self.khz) or self._written_s == math.inf:
            return False
        return self.is_settling or self._limits.read() == self.limits_khz

    def write(self) -> None:
        """Write the limits, or raise `HardwareError`."""
        self._written_s = math.inf
        self._limits.write(*self.limits_khz)
        self._written_s = time.monotonic()

    def find_own_khz(self, is_throttled: Callable[[], bool]) -> tuple[int, int]:
        """Return the user's own limits, with a maximum that the user has set since the write."""
        if self.is_settling:
            return self._own_khz
        asked_khz, shown_khz = self.limits_khz[1], self._limits.read()[1]
        if abs(shown_khz - asked_khz) <= ROUNDING_SHARE * asked_khz:
            return self._own_khz
        if shown_khz < asked_khz and is_throttled():
            return self._own_khz
        return min(self._own_khz[0], shown_khz), shown_khz
