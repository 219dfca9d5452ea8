"""A second process that ends the lease of an agent which is killed or frozen, and so cannot."""

import contextlib
import logging
import os
import select
import signal
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from joulepace.agent.lease import Lease
from joulepace.agent.saved_settings import SavedSettings
from joulepace.common.errors import JoulepaceError
from joulepace.common.process import STOP_SIGNALS
from joulepace.hal.board import Cluster
from joulepace.hal.sysfs import HardwareError
from joulepace.wire.agent_messages import HEARTBEAT_S, SILENCE_S

log = logging.getLogger(__name__)

# An agent that runs has ended the lease itself, a heartbeat earlier.
PATIENCE_S = SILENCE_S + 2 * HEARTBEAT_S
_RENEWED, _DISMISSED = b"+", b"."

Lock = Callable[[], contextlib.AbstractContextManager[object]]


class _Watchdog:
    """It is a fork, which costs little memory, so make it before any thread.

    `lock` is what makes an agent the board's only master.
    """

    def __init__(self, clusters: Sequence[Cluster], originals: SavedSettings, lock: Lock) -> None:
        reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        if not (child := os.fork()):
            _detach(reader, lambda: _watch(reader, Lease(clusters, originals), lock))
        os.close(reader)
        # Whoever started us may have left SIGCHLD ignored.
        with contextlib.suppress(ChildProcessError):
            os.waitpid(child, 0)

    def renew(self) -> None:
        try:
            os.write(self._writer, _RENEWED)
        except BlockingIOError:
            pass
        except BrokenPipeError:
            raise HardwareError(
                "its watchdog process has ended, so a crash would leave the frequencies set; "
                "restart the agent"
            ) from None

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.write(self._writer, _DISMISSED)
        os.close(self._writer)


@contextlib.contextmanager
def watched_lease(
    clusters: Sequence[Cluster], originals: SavedSettings, lock: Lock
) -> Iterator[Lease]:
    """With a predecessor's leftovers put back, and released at the end. Hold `lock` around it."""
    with contextlib.closing(_Watchdog(clusters, originals, lock)) as watchdog:
        lease = Lease(clusters, originals, watchdog.renew)
        lease.recover()
        try:
            yield lease
        finally:
            lease.release()


def _detach(reader: int, work: Callable[[], None]) -> NoReturn:
    """Out of reach of what a terminal sends to the agent, and holding none of its locks."""
    try:
        os.setsid()
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        if not os.fork():
            os.closerange(3, reader)
            os.closerange(reader + 1, os.sysconf("SC_OPEN_MAX"))
            work()
    except Exception as error:
        log.error("the watchdog has failed: %s", error)
    finally:
        os._exit(0)


def _watch(reader: int, lease: Lease, lock: Lock) -> None:
    pipe, patience_ms = select.poll(), None
    pipe.register(reader, select.POLLIN)
    while True:
        if not pipe.poll(patience_ms):
            lease.stand_in()
            patience_ms = None
        elif not (news := os.read(reader, 4096)):
            break
        elif _DISMISSED in news:
            return
        else:
            patience_ms = 1000 * PATIENCE_S
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(lock())
        except (JoulepaceError, FileNotFoundError):
            # A successor has seen to it, or the board is gone.
            return
        lease.recover()
