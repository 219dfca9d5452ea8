"""Opens a meter's port to listen only. This module alone imports pyserial."""

import contextlib
import errno
import fcntl
import termios

import serial

from joulepace.hal.sysfs import HardwareError


class Port:
    """A meter's serial port or TCP connection, which can only be read.

    It has no way to write, since one stray byte opens a SmartPower 3's menu and stops its log.
    """

    def __init__(self, address: str, baud: int) -> None:
        try:
            self._serial = serial.serial_for_url(
                address, baud, timeout=0, exclusive=True, do_not_open=True
            )
            # Linux raises DTR and RTS on opening. RTS without DTR resets an ESP32, which would
            # cut the board's power, and pyserial would lower DTR first. So RTS goes first.
            self._serial.rts = False
            self._serial.open()
        except (OSError, ValueError, termios.error) as error:
            raise HardwareError(f"cannot open {address}: {_reason(error)}") from None
        self._address = address
        with contextlib.suppress(OSError):
            self._serial.dtr = False
        # pyserial's lock only binds programs that ask for it.
        self._control(termios.TIOCEXCL)

    def read(self) -> bytes:
        """Return the bytes that have arrived, without waiting."""
        try:
            data: bytes = self._serial.read(1 << 16)
        except OSError:
            raise HardwareError(f"{self._address} was unplugged, or has another reader") from None
        return data

    def close(self) -> None:
        self._control(termios.TIOCNXCL)
        with contextlib.suppress(OSError):
            self._serial.close()

    def _control(self, request: int) -> None:
        with contextlib.suppress(OSError):
            fcntl.ioctl(self._serial.fileno(), request)


def _reason(error: Exception) -> str:
    number = getattr(error, "errno", None)
    if number in (errno.EAGAIN, errno.EBUSY):
        return "another program has it, perhaps the agent"
    return "it is not there" if number == errno.ENOENT else str(error)
