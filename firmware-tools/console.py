"""Reads a board's serial console, whose adapter may vanish whenever the board loses power."""

import contextlib
import errno
import logging
import os
import time
from collections.abc import Callable

import serial

from joulepace.common.errors import InputError
from joulepace.firmware_tools.boot_watch import BootWatch

log = logging.getLogger(__name__)

POLL_S = 0.05
# This is short, because U-Boot waits one second for its keys.
MAX_RETRY_S = 0.4

_REMEDIES = {
    errno.ENOENT: "plug the adapter in, and look for it in /dev/serial/by-id",
    errno.EACCES: "join the group dialout (sudo adduser $USER dialout), and log in again",
    errno.EAGAIN: "another program has it; close that first",
    errno.EBUSY: "another program has it; close that first",
}


class SerialConsole:
    """Holds a serial port open, and opens it again after it has been lost."""

    def __init__(self, device: str, baud: int) -> None:
        # This counts how often the port was lost.
        self.gaps = 0
        self._port = serial.Serial(baudrate=baud, timeout=POLL_S, write_timeout=1, exclusive=True)
        self._port.port = device
        # Some adapters wire these to the board's reset.
        self._port.dtr = self._port.rts = False
        try:
            self._port.open()
        except (OSError, ValueError) as error:
            number = getattr(error, "errno", None) or 0
            remedy = _REMEDIES.get(number, f"it must be a serial port that can do {baud} baud")
            reason = os.strerror(number) if number else error
            raise InputError(f"{device}: cannot be opened: {reason}; {remedy}") from None

    def follow(self, watch: BootWatch, seconds: float, on_data: Callable[[bytes], None]) -> None:
        """Pass all output to `on_data`, until the watch has finished or the time is up."""
        deadline_s = time.monotonic() + seconds
        retry_s = POLL_S
        while not watch.is_finished and time.monotonic() < deadline_s:
            data = b""
            try:
                if not self._port.is_open:
                    time.sleep(retry_s)
                    retry_s = min(2 * retry_s, MAX_RETRY_S)
                    self._port.open()
                    retry_s = POLL_S
                    log.info("%s is back", self._port.port)
                data = self._port.read(self._port.in_waiting or 1)
                keys = watch.on_bytes(data, time.monotonic())
                if keys:
                    self._port.write(keys)
            except OSError:
                if self._port.is_open:
                    self.gaps += 1
                    log.warning("%s is lost; waiting for it", self._port.port)
                    self.close()
            if data:
                on_data(data)

    def close(self) -> None:
        """Close the port, even if it has vanished."""
        with contextlib.suppress(OSError):
            self._port.close()
