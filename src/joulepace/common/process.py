"""Helpers for long-running processes: file locks, exit statuses and stop signals."""

import contextlib
import fcntl
import os
import signal
import socket
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

from joulepace.common.errors import JoulepaceError

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


@contextlib.contextmanager
def exclusive_lock(path: Path, busy_message: str) -> Iterator[None]:
    """Lock a file or a folder, or raise `JoulepaceError(busy_message)` if it is locked already.

    A missing file is created. The kernel releases the lock however the process ends.
    """
    flags = os.O_RDONLY if path.is_dir() else os.O_RDONLY | os.O_CREAT
    descriptor = os.open(path, flags, 0o600)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise JoulepaceError(busy_message) from None
        yield
    finally:
        os.close(descriptor)


def describe_exit(status: int) -> str:
    """Turn a `subprocess` return code into words that complete "it has ended ..."."""
    if status < 0:
        return f"by signal {-status} ({signal.strsignal(-status)})"
    return f"with exit status {status}"


def heeded_stop_signals() -> list[signal.Signals]:
    """Return the signals that ask this process to stop. Under `nohup`, SIGHUP is not one."""
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (under_nohup and number is signal.SIGHUP)]


class Waker:
    """Wakes a loop that is blocked in a poll, from another thread or from a signal handler.

    The loop polls `fileno()` with its other descriptors, calls `clear()` after each poll, and runs
    until `stopping` is true. Only `stop()` sets `stopping`.
    """

    def __init__(self) -> None:
        self.stopping = False
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)

    def catch_stop_signals(self) -> None:
        """Make the stop signals call `stop()`. Only the main thread may call this."""
        for number in heeded_stop_signals():
            signal.signal(number, self._on_stop_signal)

    def fileno(self) -> int:
        return self._reader.fileno()

    def wake(self) -> None:
        """Make the descriptor readable."""
        # A full socket is readable already, and a closed one has no loop to wake.
        with contextlib.suppress(OSError):
            self._writer.send(b"!")

    def clear(self) -> None:
        """Discard the pending wake-ups, so that the next poll can block again."""
        with contextlib.suppress(BlockingIOError):
            self._reader.recv(4096)

    def stop(self) -> None:
        """Ask the polling loop to end, and wake it."""
        self.stopping = True
        self.wake()

    def close(self) -> None:
        self._reader.close()
        self._writer.close()

    def _on_stop_signal(self, number: int, frame: FrameType | None) -> None:
        self.stop()
