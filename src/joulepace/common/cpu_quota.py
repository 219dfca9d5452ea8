"""Counts the CPUs that this process may keep busy, which in a container are fewer than it sees."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path


def usable_cpus(root: Path = Path("/")) -> int:
    """Return the number of CPUs that the affinity and any cgroup's quota leave this process."""
    # A process for part of a CPU would use up the quota early, and stall all the others.
    quotas = [max(math.floor(quota), 1) for quota in _quotas_cpus(root)]
    return min([len(os.sched_getaffinity(0)), *quotas])


def _quotas_cpus(root: Path) -> Iterator[float]:
    """Yield the quota of this process's cgroup and of each one above it, under v1 or v2."""
    mounts = root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A container may have its own cgroup mounted as the top, which is the last of the parents.
        relative = Path(path.lstrip("/"))
        for mount in {mounts / controllers, mounts / "cpu"} if controllers else [mounts]:
            for folder in (mount / each for each in (relative, *relative.parents)):
                names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
                # No limit is written as "max" or as -1.
                with contextlib.suppress(ValueError):
                    quota_us, period_us = map(
                        int, " ".join(_read(folder / n) for n in names).split()
                    )
                    if quota_us > 0 and period_us > 0:
                        yield quota_us / period_us


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
