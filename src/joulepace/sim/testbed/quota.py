"""Emulates a lower frequency: a cgroup of our own gets f / f_max of one core.

Unlike a slower clock, a quota also slows the waits for memory.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from joulepace.common.errors import JoulepaceError
from joulepace.hal import sysfs
from joulepace.hal.mock import MockCluster

CGROUPS = Path("/sys/fs/cgroup")
# With a longer period, a request that follows a pause fits in one quota and is hardly slowed.
PERIOD_US = 10_000
MIN_QUOTA_US = 1000
POLL_INTERVAL_S = 0.01


class Quota:
    """This is the CPU quota of one cgroup, under version 1 or 2 of the cgroup interface."""

    def __init__(self, root: Path, name: str) -> None:
        self._is_v2 = (root / "cgroup.controllers").exists()
        # In version 1, limiting and counting may be two hierarchies or one.
        hierarchies = [root] if self._is_v2 else [root / "cpu", root / "cpuacct"]
        self.folders = list(dict.fromkeys(hierarchy.resolve() / name for hierarchy in hierarchies))

    def add(self, pid: int) -> None:
        """Move a process into the cgroup."""
        for folder in self.folders:
            sysfs.write(folder / "cgroup.procs", pid)

    def limit(self, share: float) -> None:
        """Allow the cgroup this share of one core."""
        quota_us = max(MIN_QUOTA_US, round(share * PERIOD_US))
        if self._is_v2:
            sysfs.write(self.folders[0] / "cpu.max", f"{quota_us} {PERIOD_US}")
        else:
            sysfs.write(self.folders[0] / "cpu.cfs_period_us", PERIOD_US)
            sysfs.write(self.folders[0] / "cpu.cfs_quota_us", quota_us)

    def runnable(self, proc: Path = Path("/proc")) -> int:
        """Return how many of the cgroup's threads run or wait to, also for their quota."""
        listed = sysfs.read_text(self.folders[0] / ("cgroup.threads" if self._is_v2 else "tasks"))
        paths = (proc / thread / "task" / thread / "stat" for thread in (listed or "").split())
        stats = (sysfs.read_text(path) or "" for path in paths)
        # The state follows the name, which may itself hold brackets.
        return len([stat for stat in stats if stat.rpartition(") ")[2].startswith("R")])

    def used_s(self) -> float:
        """Return the CPU time that the cgroup has used so far."""
        if self._is_v2:
            words = (sysfs.read_text(self.folders[0] / "cpu.stat") or "").split()
            return int(words[words.index("usage_usec") + 1]) / 1e6
        return (sysfs.read_int(self.folders[-1] / "cpuacct.usage") or 0) / 1e9


@contextlib.contextmanager
def open_quota(cluster: MockCluster) -> Iterator[Quota]:
    """Make a cgroup whose quota follows the cluster's frequency, and whose tasks load it.

    Its processes must end before the block does, since only an empty cgroup can be removed.
    """
    quota = Quota(CGROUPS, f"joulepace-{os.getpid()}")
    stop = threading.Event()
    with contextlib.ExitStack() as stack:
        try:
            for folder in quota.folders:
                folder.mkdir()
                stack.callback(folder.rmdir)
            quota.limit(1.0)
        except OSError as error:
            raise JoulepaceError(
                f"cannot make a cgroup ({error}); real workloads need root, and the cpu controller"
            ) from None
        thread = threading.Thread(
            target=_follow_frequency, args=(quota, cluster, stop), daemon=True
        )
        thread.start()
        stack.callback(thread.join)
        stack.callback(stop.set)
        yield quota


def _follow_frequency(quota: Quota, cluster: MockCluster, stop: threading.Event) -> None:
    share = 1.0
    used_s = quota.used_s()
    while not stop.wait(POLL_INTERVAL_S):
        before_s = used_s
        used_s = quota.used_s()
        cluster.add_work((used_s - before_s) / share)
        cluster.set_runnable(quota.runnable())
        new_share = cluster.current_khz() / cluster.freqs_khz[-1]
        if new_share != share:
            share = new_share
            quota.limit(share)
