"""Reads a SmartPower meter, whose channels may feed this machine or others."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

from joulepace.hal.rails import Cell, Feed, FoundSensors, Rail
from joulepace.hal.sensors.smartpower import ChannelWatts, Decoder
from joulepace.hal.spec import SELF, SOCKET_PREFIX, BoardSpec, MeterSpec
from joulepace.hal.sysfs import HardwareError, Problem

if TYPE_CHECKING:
    from joulepace.hal.sensors.serial_port import Port

# Both models send a line at least this often.
MAX_LINE_INTERVAL_S = 1.0
# With no good line for this long, something is wrong.
MAX_SILENCE_S = 3.0
# The wait before the port is opened again doubles from the first of these to the second.
FIRST_RETRY_S = 0.25
MAX_RETRY_S = 8.0

_WHEN_SILENT = {
    "smartpower2": "switch its output on; serial logging takes firmware 1.4 or later",
    "smartpower3": "logging is off as it ships, so choose an interval on its front panel",
}


class SmartPowerMeter(Feed):
    """A feed that follows a meter's log, and opens its port again whenever that fails."""

    # The lines of one period are averaged, which is cheaper than waking for each.
    period_s = 0.05

    def __init__(self, spec: MeterSpec) -> None:
        device = None if spec.port.startswith(SOCKET_PREFIX) else Path(spec.port)
        self.cells = {channel: Cell(device) for channel in spec.nodes}
        self._spec = spec
        self._port: Port | None = None
        self._decoder = Decoder(spec.model)
        self._retry_s = FIRST_RETRY_S
        self._open_due_s = self._last_line_s = self._last_noise_s = -math.inf
        self._reading: ChannelWatts | None = None
        self._line_interval_s = MAX_LINE_INTERVAL_S
        self._set_line_interval(MAX_LINE_INTERVAL_S)

    def refresh(self, now_s: float) -> None:
        try:
            if self._port is None and now_s >= self._open_due_s:
                self._open(now_s)
            if self._port:
                self._on_data(self._port.read(), now_s)
        except HardwareError as error:
            self.problem = Problem(str(error), "check the meter's cable and `port`")
            self._disconnect(now_s)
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
            self._disconnect(now_s)
            return
        self._port = Port(self._spec.port, self._spec.baud)
        self._decoder = Decoder(self._spec.model)
        self._last_line_s = now_s

    def _disconnect(self, now_s: float) -> None:
        self.close()
        self._open_due_s = now_s + self._retry_s
        self._retry_s = min(2 * self._retry_s, MAX_RETRY_S)

    def _on_data(self, data: bytes, now_s: float) -> None:
        """Take in what the port gave in one period, which may be nothing."""
        silence_s = now_s - self._last_line_s
        readings = self._decoder.feed(data)
        if readings:
            if self._reading and self._spec.model == "smartpower3":
                # Its interval is set on the meter. One early line must not make the next seem late.
                self._set_line_interval(
                    min(max(silence_s, self._line_interval_s / 2), MAX_LINE_INTERVAL_S)
                )
            self._reading = tuple(sum(watts) / len(watts) for watts in zip(*readings, strict=True))
            self._last_line_s = now_s
            self._retry_s = FIRST_RETRY_S
            self.problem = self._dead_channel_problem(self._reading)
            return
        if data:
            self._last_noise_s = now_s
        if silence_s > 1.5 * self._line_interval_s + 0.25:
            self._reading = None
            self._set_line_interval(MAX_LINE_INTERVAL_S)
        if silence_s > MAX_SILENCE_S:
            self.problem = self._silence_problem(
                is_noisy=now_s - self._last_noise_s < MAX_SILENCE_S
            )
            # A meter that has rebooted does not close its old connection.
            if self._spec.port.startswith(SOCKET_PREFIX):
                self._disconnect(now_s)

    def _set_line_interval(self, interval_s: float) -> None:
        self._line_interval_s = interval_s
        for cell in self.cells.values():
            cell.period_s = max(interval_s, self.period_s)

    def _dead_channel_problem(self, reading: ChannelWatts) -> Problem | None:
        for channel in self.cells:
            if not reading[channel]:
                what = f"channel {channel} of {self._spec.port} is off, or feeds nothing"
                return Problem(what, "check which channel each board is on")
        return None

    def _silence_problem(self, is_noisy: bool) -> Problem:
        spec = self._spec
        if not is_noisy:
            return Problem(f"the meter on {spec.port} is silent", _WHEN_SILENT[spec.model])
        return Problem(
            f"what arrives on {spec.port} is not the log of a {spec.model}",
            f"check the model, and that the meter's baud rate is {spec.baud} "
            "(SmartPower 3 firmware 1.2 and 1.3 use 500000)",
        )


def find(root: Path, spec: BoardSpec) -> FoundSensors:
    """Make a feed for each meter in the spec, and a rail for each channel in use."""
    found = FoundSensors()
    for index, meter_spec in enumerate(spec.meter):
        meter = SmartPowerMeter(meter_spec)
        found.feeds.append(meter)
        for channel, node in meter_spec.nodes.items():
            name = f"meter{index + 1 if index else ''}-ch{channel}"
            other = None if node == SELF else node
            cell = meter.cells[channel]
            rail = Rail(
                name,
                cell,
                meter.period_s,
                meter_spec.model,
                counted=other is None,
                never_zero=True,
                node=other,
            )
            found.rails.append(rail)
    return found
