"""The watchdog is a second process that restores the board when the agent cannot.

An agent that is killed or frozen cannot end its own lease. So it writes to a pipe at each renewal,
and the watchdog acts on what it reads there:

    It reads           The agent             The watchdog
    a timeout          has renewed           waits that long for the next renewal
    nothing, in time   is frozen             restores the board, and keeps the saved settings
    the pipe's end     was killed            restores the board, deletes them, and exits
    `_EXIT`            is ending cleanly     exits

Under a power limit, it sets the limit's safe ceiling before it restores the board.
"""

import contextlib
import logging
import os
import select
import signal
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from joulepace.agent.ceiling import Ceiling
from joulepace.agent.lease import Lease
from joulepace.agent.rule_follower import RuleFollower
from joulepace.agent.saved_settings import SavedSettings
from joulepace.common.errors import JoulepaceError
from joulepace.common.process import STOP_SIGNALS
from joulepace.hal.board import Cluster
from joulepace.hal.sysfs import HardwareError
from joulepace.wire.timeouts import Timeouts

log = logging.getLogger(__name__)

# A record on the pipe is a timeout in seconds, or `_EXIT`. So small a write is never split.
_RECORD = struct.Struct("d")
_EXIT = -1.0
_READ_BYTES = 512 * _RECORD.size

# Calling this takes the lock that gives one agent the control of a board.
BoardLock = Callable[[], contextlib.AbstractContextManager[object]]


class _Watchdog:
    """The agent's handle on its watchdog process.

    The process is a fork, which costs little memory. It must be made before any thread is.
    """

    def __init__(
        self,
        clusters: Sequence[Cluster],
        saved: SavedSettings,
        lock: BoardLock,
        ceiling: Ceiling | None,
    ) -> None:
        reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        child_pid = os.fork()
        if child_pid == 0:
            _run_detached(reader, lambda: _watch(reader, clusters, saved, lock, ceiling))
        os.close(reader)
        # Whoever started us may have left SIGCHLD ignored.
        with contextlib.suppress(ChildProcessError):
            os.waitpid(child_pid, 0)

    def renew(self, timeouts: Timeouts) -> None:
        """Restart the watchdog's timer. Raises `HardwareError` if its process has ended."""
        # An agent that still runs ends the lease itself, at least a heartbeat before this.
        timeout_s = timeouts.silence_s + 2 * timeouts.heartbeat_s
        try:
            os.write(self._writer, _RECORD.pack(timeout_s))
        except BlockingIOError:
            pass
        except BrokenPipeError:
            raise HardwareError(
                "its watchdog process has ended, so a crash would leave the frequencies set; "
                "restart the agent"
            ) from None

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.write(self._writer, _RECORD.pack(_EXIT))
        os.close(self._writer)


@contextlib.contextmanager
def watched_lease(
    clusters: Sequence[Cluster],
    saved: SavedSettings,
    lock: BoardLock,
    follower: RuleFollower | None = None,
    ceiling: Ceiling | None = None,
) -> Iterator[Lease]:
    """Yield a lease that has a watchdog, and release it at the end.

    What an earlier agent left set is restored first, under the ceiling of any standing limit. The
    caller must hold `lock` throughout, and must not have started a thread yet.
    """
    with contextlib.closing(_Watchdog(clusters, saved, lock, ceiling)) as watchdog:
        if ceiling:
            ceiling.recover()
            ceiling.take_over()
        lease = Lease(clusters, saved, watchdog.renew, follower)
        lease.recover()
        try:
            yield lease
        finally:
            lease.release()


def _run_detached(reader: int, work: Callable[[], None]) -> NoReturn:
    """Run `work` in a grandchild that no terminal's signal reaches and that holds no lock."""
    try:
        os.setsid()
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        if os.fork() == 0:
            os.closerange(3, reader)
            os.closerange(reader + 1, os.sysconf("SC_OPEN_MAX"))
            work()
    except Exception as error:
        log.error("the watchdog has failed: %s", error)
    finally:
        os._exit(0)


def _watch(
    reader: int,
    clusters: Sequence[Cluster],
    saved: SavedSettings,
    lock: BoardLock,
    ceiling: Ceiling | None,
) -> None:
    """Follow the agent's renewals until it ends. This is the body of the watchdog process."""
    poller = select.poll()
    poller.register(reader, select.POLLIN)
    timeout_ms = None
    while True:
        if not poller.poll(timeout_ms):
            _restore_for_frozen_agent(clusters, saved, ceiling)
            timeout_ms = None
            continue
        records = os.read(reader, _READ_BYTES)
        if not records:
            _restore_for_killed_agent(Lease(clusters, saved), lock, ceiling)
            return
        (newest,) = _RECORD.unpack(records[-_RECORD.size :])
        if newest == _EXIT:
            return
        timeout_ms = 1000 * newest


def _restore_for_frozen_agent(
    clusters: Sequence[Cluster], saved: SavedSettings, ceiling: Ceiling | None
) -> None:
    with _logging_failure():
        if ceiling and ceiling.find_limit():
            # The agent may resume and lift the limit, so our own clusters must not remember it.
            ceiling, clusters = ceiling.fresh_copy()
            ceiling.recover()
    Lease(clusters, saved).restore_for_frozen_agent()


def _restore_for_killed_agent(lease: Lease, lock: BoardLock, ceiling: Ceiling | None) -> None:
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(lock())
        except (JoulepaceError, FileNotFoundError):
            # A new agent has restored the board already, or the board is gone.
            return
        if ceiling:
            with _logging_failure():
                ceiling.recover()
        lease.recover()


@contextlib.contextmanager
def _logging_failure() -> Iterator[None]:
    """Keep a ceiling that cannot be set from holding up the end of the lease."""
    try:
        yield
    except (JoulepaceError, OSError) as error:
        log.error("the watchdog cannot set the safe ceiling: %s", error)
