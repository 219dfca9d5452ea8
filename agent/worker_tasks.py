"""Finds the threads of an agent's workers and of their children, and reads their CPU time."""

import contextlib
import os
import pwd
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from joulepace.hal import sysfs

# Workers are real processes, whichever folder stands for the board.
PROC = Path("/proc")
# Each thread that is watched takes a descriptor, and a read in each period of a rule.
MAX_WATCHED_THREADS = 400


@contextlib.contextmanager
def as_owner(user: pwd.struct_passwd | None) -> Iterator[None]:
    """Open files as the workers' user on this thread, since only that user may use theirs in /proc.

    An agent that starts workers as another user has the right to that.
    """
    if user is None or os.geteuid() == 0:
        yield
        return
    import ctypes

    libc = ctypes.CDLL(None)
    libc.setfsgid(user.pw_gid)
    libc.setfsuid(user.pw_uid)
    try:
        yield
    finally:
        libc.setfsuid(os.geteuid())
        libc.setfsgid(os.getegid())


def find_processes(leaders: Collection[int]) -> dict[int, list[int]]:
    """Return the processes in each leader's session. A worker's children stay in that."""
    found: dict[int, list[int]] = {leader: [] for leader in leaders}
    for pid in _numbers_in(PROC) if leaders else ():
        with contextlib.suppress(OSError, KeyError):
            found[os.getsid(pid)].append(pid)
    return found


def threads_of(pid: int) -> list[int]:
    return _numbers_in(PROC / f"{pid}/task")


def is_network_thread(thread_id: int) -> bool:
    """Return whether a thread is one of ZeroMQ's own."""
    return (sysfs.read_text(PROC / f"{thread_id}/comm") or "").startswith("ZMQbg/")


def _numbers_in(folder: Path) -> list[int]:
    try:
        # Making a `Path` of every process would cost more than the rest of the search.
        return [int(name) for name in os.listdir(folder) if name.isdecimal()]  # noqa: PTH208
    except OSError:
        return []


def _cpu_s(pid: int) -> float:
    """Return the CPU time of a process, with that of the children that it has waited for."""
    fields = (sysfs.read_text(PROC / f"{pid}/stat") or "").rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


class WorkerTasks:
    """Follows all that runs in the sessions of some workers.

    `on_threads` gets an open `stat` file of each thread, which stays open until its next call.
    """

    def __init__(
        self, user: pwd.struct_passwd | None, on_threads: Callable[[Sequence[int]], None] | None
    ) -> None:
        self._user = user
        self._on_threads = on_threads
        self._processes: dict[int, list[int]] = {}
        self._counted_s: dict[int, float] = {}
        self._descriptors: dict[int, int] = {}

    def refresh(self, leaders: Collection[int]) -> None:
        """Search for the processes and the threads anew."""
        with as_owner(self._user):
            self._processes = find_processes(leaders)
            if self._on_threads:
                self._watch_threads(self._on_threads)

    def take_cpu_s(self) -> float:
        """Return the CPU time that they have used since the last call."""
        if not self._processes:
            self._counted_s = {}
            return 0.0
        earlier = self._counted_s
        with as_owner(self._user):
            # The sum dips between a child's end and the moment at which its parent waits for it.
            self._counted_s = {
                leader: max(sum(map(_cpu_s, pids)), earlier.get(leader, 0.0))
                for leader, pids in self._processes.items()
            }
        return sum(cpu_s - earlier.get(leader, 0.0) for leader, cpu_s in self._counted_s.items())

    def _watch_threads(self, on_threads: Callable[[Sequence[int]], None]) -> None:
        pids = [pid for pids in self._processes.values() for pid in pids]
        threads = [(pid, thread) for pid in pids for thread in threads_of(pid)]
        # Main threads come first, as they are the likeliest to run.
        threads.sort(key=lambda pair: pair[0] != pair[1])
        old, self._descriptors = self._descriptors, {}
        for pid, thread in threads[:MAX_WATCHED_THREADS]:
            with contextlib.suppress(OSError):
                self._descriptors[thread] = (
                    old.pop(thread)
                    if thread in old
                    else os.open(PROC / f"{pid}/task/{thread}/stat", os.O_RDONLY)
                )
        on_threads(list(self._descriptors.values()))
        for descriptor in old.values():
            os.close(descriptor)
