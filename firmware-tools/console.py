"""A board's serial console, which may lose its adapter whenever the board loses power."""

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
# Short, because U-Boot waits one second for its keys.
LONGEST_RETRY_S = 0.4

_REMEDIES = {
    errno.ENOENT: "plug the adapter in, and look for it in /dev/serial/by-id",
    errno.EACCES: "join the group dialout (sudo adduser $USER dialout), and log in again",
    errno.EAGAIN: "another program has it; close that first",
    errno.EBUSY: "another program has it; close that first",
}


class Console:
    def __init__(self, device: str, baud: int) -> None:
        # How often the port was lost.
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

    def follow(self, watch: BootWatch, seconds: float, keep: Callable[[bytes], None]) -> None:
        """Pass on all that arrives, until the watch is over or the time is up."""
        deadline_s = time.monotonic() + seconds
        retry_s = POLL_S
        while not watch.is_over and time.monotonic() < deadline_s:
            data = b""
            try:
                if not self._port.is_open:
                    time.sleep(retry_s)
                    retry_s = min(2 * retry_s, LONGEST_RETRY_S)
                    self._port.open()
                    retry_s = POLL_S
                    log.info("%s is back", self._port.port)
                data = self._port.read(self._port.in_waiting or 1)
                if keys := watch.on_bytes(data, time.monotonic()):
                    self._port.write(keys)
            except OSError:
                if self._port.is_open:
                    self.gaps += 1
                    log.warning("%s is lost; waiting for it", self._port.port)
                    self.close()
            if data:
                keep(data)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._port.close()
