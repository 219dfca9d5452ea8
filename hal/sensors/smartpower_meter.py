"""A SmartPower meter on a serial port, whose channels may feed this machine or others."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

from joulepace.hal.rails import Cell, Feed, Found, Rail
from joulepace.hal.sensors.smartpower import ChannelWatts, Decoder
from joulepace.hal.spec import SELF, SOCKET_PREFIX, BoardSpec, MeterSpec
from joulepace.hal.sysfs import HardwareError, Problem

if TYPE_CHECKING:
    from joulepace.hal.sensors.serial_port import Port

# Both models send a line at least this often.
SLOWEST_S = 1.0
# With no good line for this long, something is wrong.
PATIENCE_S = 3.0
FIRST_RETRY_S, LAST_RETRY_S = 0.25, 8.0

_WHEN_SILENT = {
    "smartpower2": "switch its output on; serial logging takes firmware 1.4 or later",
    "smartpower3": "logging is off as it ships, so choose an interval on its front panel",
}


class SmartPowerMeter(Feed):
    # The lines of one period are averaged, which is cheaper than waking for each.
    period_s = 0.05

    def __init__(self, spec: MeterSpec) -> None:
        device = None if spec.port.startswith(SOCKET_PREFIX) else Path(spec.port)
        self.cells = {channel: Cell(device) for channel in spec.nodes}
        self._spec = spec
        self._port: Port | None = None
        self._decoder = Decoder(spec.model)
        self._retry_s = FIRST_RETRY_S
        self._open_due_s = self._heard_s = self._noise_s = -math.inf
        self._reading: ChannelWatts | None = None
        self._set_pace(SLOWEST_S)

    def refresh(self, now_s: float) -> None:
        try:
            if self._port is None and now_s >= self._open_due_s:
                self._open(now_s)
            if self._port:
                self._take(self._port.read(), now_s)
        except HardwareError as error:
            self.problem = Problem(str(error), "check the meter's cable and `port`")
            self._hang_up(now_s)
        for channel, cell in self.cells.items():
            cell.publish(self._reading[channel] if self._reading else math.nan)

    def close(self) -> None:
        if self._port:
            self._port.close()
        self._port = self._reading = None

    def _open(self, now_s: float) -> None:
        try:
            from joulepace.hal.sensors.serial_port import Port
        except ImportError:
            self.problem = Problem("a meter takes pyserial", "install python3-serial")
            self._hang_up(now_s)
            return
        self._port = Port(self._spec.port, self._spec.baud)
        self._decoder = Decoder(self._spec.model)
        self._heard_s = now_s

    def _hang_up(self, now_s: float) -> None:
        self.close()
        self._open_due_s = now_s + self._retry_s
        self._retry_s = min(2 * self._retry_s, LAST_RETRY_S)

    def _take(self, data: bytes, now_s: float) -> None:
        silence_s = now_s - self._heard_s
        if readings := self._decoder.feed(data):
            if self._reading and self._spec.model == "smartpower3":
                # Its interval is set on the meter. One early line must not make the next seem late.
                self._set_pace(min(max(silence_s, self._pace_s / 2), SLOWEST_S))
            self._reading = tuple(sum(each) / len(each) for each in zip(*readings, strict=True))
            self._heard_s, self._retry_s = now_s, FIRST_RETRY_S
            self.problem = self._dead_channel(self._reading)
            return
        if data:
            self._noise_s = now_s
        if silence_s > 1.5 * self._pace_s + 0.25:
            self._reading = None
            self._set_pace(SLOWEST_S)
        if silence_s > PATIENCE_S:
            self.problem = self._silence(is_noisy=now_s - self._noise_s < PATIENCE_S)
            # A meter that has rebooted does not close its old connection.
            if self._spec.port.startswith(SOCKET_PREFIX):
                self._hang_up(now_s)

    def _set_pace(self, pace_s: float) -> None:
        self._pace_s = pace_s
        for cell in self.cells.values():
            cell.period_s = max(pace_s, self.period_s)

    def _dead_channel(self, reading: ChannelWatts) -> Problem | None:
        for channel in self.cells:
            if not reading[channel]:
                what = f"channel {channel} of {self._spec.port} is off, or feeds nothing"
                return Problem(what, "check which channel each board is on")
        return None

    def _silence(self, is_noisy: bool) -> Problem:
        spec = self._spec
        if not is_noisy:
            return Problem(f"the meter on {spec.port} is silent", _WHEN_SILENT[spec.model])
        return Problem(
            f"what arrives on {spec.port} is not the log of a {spec.model}",
            f"check the model, and that the meter's baud rate is {spec.baud} "
            "(SmartPower 3 firmware 1.2 and 1.3 use 500000)",
        )


def find(root: Path, spec: BoardSpec) -> Found:
    found = Found()
    for index, each in enumerate(spec.meter):
        meter = SmartPowerMeter(each)
        found.feeds.append(meter)
        for channel, node in each.nodes.items():
            name = f"meter{index + 1 if index else ''}-ch{channel}"
            other = None if node == SELF else node
            cell = meter.cells[channel]
            found.rails.append(Rail(name, cell, meter.period_s, each.model, not other, True, other))
    return found
