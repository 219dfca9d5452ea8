"""Reads what a process has used. CPU time, unlike wall time, leaves out other programs' turns."""

import contextlib
import os
import statistics
import time
from collections.abc import Sequence
from pathlib import Path


def cpu_s(pid: int) -> float:
    """Return the CPU time of all threads of a process, in the kernel too."""
    # This is the clock that `clock_getcpuclockid` would return.
    return time.clock_gettime(~pid << 3 | 2)


def machine_cpu_s() -> float:
    """Return the time for which the machine's cores have been busy, added up."""
    user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


def resident_mb(pid: int) -> float:
    """Return the resident memory of a process. Shared libraries count in full."""
    return _memory_mb(pid, "Rss:")


def private_mb(pid: int) -> float:
    """Return the memory that a forked process adds to its parent's."""
    return _memory_mb(pid, "Private_")


def forks_of(pid: int) -> list[int]:
    """Return the other processes that have the same command line."""
    words = Path(f"/proc/{pid}/cmdline").read_bytes()
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if int(folder.name) != pid and (folder / "cmdline").read_bytes() == words:
                found.append(int(folder.name))
    return found


def _memory_mb(pid: int, prefix: str) -> float:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(prefix)) * 1024 / 1e6


def spread(values: Sequence[float], form: str) -> str:
    """Format two cells of a table: the median, and the quartiles."""
    low, middle, high = statistics.quantiles(values)
    return f"{middle:{form}} | {low:{form}} to {high:{form}}"


def heading(*titles: str) -> None:
    """Print the head of a Markdown table."""
    print(f"\n| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
