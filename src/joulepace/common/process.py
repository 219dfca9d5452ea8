"""What the daemons share: one owner per state file, and a poll that signals can wake."""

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
def exclusive_lock(path: Path, when_taken: str) -> Iterator[None]:
    """Lock a file, which is made if need be, or a folder. The kernel unlocks however we end."""
    descriptor = os.open(path, os.O_RDONLY | (0 if path.is_dir() else os.O_CREAT), 0o600)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise JoulepaceError(when_taken) from None
        yield
    finally:
        os.close(descriptor)


def describe_exit(status: int) -> str:
    """From a `subprocess` return code."""
    if status < 0:
        return f"by signal {-status} ({signal.strsignal(-status)})"
    return f"with exit status {status}"


def heeded_stop_signals() -> list[signal.Signals]:
    """The signals that ask us to stop. Under `nohup`, a hang-up is not one of them."""
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    return [each for each in STOP_SIGNALS if not (under_nohup and each is signal.SIGHUP)]


class Waker:
    """A descriptor that becomes readable when another thread rings or a stop signal arrives."""

    def __init__(self) -> None:
        self.stopping = False
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)

    def catch_stop_signals(self) -> None:
        for number in heeded_stop_signals():
            signal.signal(number, self._stop)

    def fileno(self) -> int:
        return self._reader.fileno()

    def wake(self) -> None:
        # A full buffer means that it is ringing already, and a closed one that nobody listens.
        with contextlib.suppress(OSError):
            self._writer.send(b"!")

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._reader.recv(4096)

    def stop(self) -> None:
        """Ask the polling loop to end, and wake it."""
        self.stopping = True
        self.wake()

    def close(self) -> None:
        self._reader.close()
        self._writer.close()

    def _stop(self, number: int, frame: FrameType | None) -> None:
        self.stop()
