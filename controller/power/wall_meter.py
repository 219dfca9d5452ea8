"""Turns a plug's statuses into watts and a total of joules. It does no I/O."""

import math
from typing import NamedTuple

from joulepace.controller.power.plug import PlugStatus
from joulepace.controller.power.timings import Timings


class PlugReading(NamedTuple):
    """This is what a node draws at the wall."""

    power_w: float
    # This never falls. It starts at 0, and leaves out any time that nothing measured.
    energy_j: float
    # A new reading comes this often.
    refresh_s: float


class WallMeter:
    """The meter adds up energy from the plug's counter, or else from its watts.

    Only a counter can bridge a gap between two readings. Without one, the gap adds nothing.
    """

    def __init__(self, timings: Timings) -> None:
        self._timings = timings
        self._energy_j = 0.0
        self.forget_plug()

    def forget_plug(self) -> None:
        """Keep the total, and compare the next status with no earlier one."""
        self._power_w: float | None = None
        self._read_s = -math.inf
        self._counter_j: float | None = None
        self._was_reset = False

    def add(self, status: PlugStatus, now_s: float) -> None:
        """Take in a status."""
        counted_j = self._advance_counter(status.counter_j)
        elapsed_s = now_s - self._read_s
        if counted_j is not None:
            self._energy_j += counted_j
        elif self._is_fresh(now_s) and self._power_w is not None and status.power_w is not None:
            self._energy_j += (self._power_w + status.power_w) / 2 * elapsed_s
        self._power_w, self._read_s = status.power_w, now_s

    def reading(self, now_s: float) -> PlugReading | None:
        """Return the latest reading, if it is valid and fresh."""
        if self._power_w is None or not self._is_fresh(now_s):
            return None
        return PlugReading(self._power_w, self._energy_j, self._timings.poll_s)

    def _is_fresh(self, now_s: float) -> bool:
        return now_s - self._read_s <= self._timings.stale_s

    def _advance_counter(self, counter_j: float | None) -> float | None:
        """Return the counter's rise since the last status, if that is energy used."""
        before_j, self._counter_j = self._counter_j, counter_j
        if before_j is None or counter_j is None:
            return None
        if counter_j < before_j:
            self._was_reset = True
        elif not self._was_reset:
            return counter_j - before_j
        elif counter_j > before_j:
            # The first rise after a fall may be a restarted plug that has loaded its old total.
            self._was_reset = False
        return None
