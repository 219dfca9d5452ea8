"""Lets a run save its state on SIGTERM, which by default ends Python with no clean-up."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


class _Terminated(KeyboardInterrupt):
    pass


def _unwind(number: int, frame: FrameType | None) -> None:
    raise _Terminated


@contextlib.contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """SIGTERM unwinds the block as Ctrl-C does, and then ends the process as it would have.

    A program's own handler is left alone, and only the main thread can have one.
    """
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, _unwind)
    try:
        yield
    except _Terminated:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
        # Process 1 of a container survives that.
        raise
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
