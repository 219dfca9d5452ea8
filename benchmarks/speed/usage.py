"""What a process has used. CPU time, unlike wall time, leaves out the turns of other programs."""

import contextlib
import statistics
import time
from collections.abc import Sequence
from pathlib import Path


def cpu_s(pid: int) -> float:
    """Of all its threads, in the kernel too. The clock is that of `clock_getcpuclockid`."""
    return time.clock_gettime(~pid << 3 | 2)


def resident_mb(pid: int) -> float:
    """Shared libraries count in full."""
    return _memory_mb(pid, "Rss:")


def private_mb(pid: int) -> float:
    """What a forked process adds to its parent's."""
    return _memory_mb(pid, "Private_")


def forks_of(pid: int) -> list[int]:
    """The other processes with its command line."""
    words, found = Path(f"/proc/{pid}/cmdline").read_bytes(), []
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if int(folder.name) != pid and (folder / "cmdline").read_bytes() == words:
                found.append(int(folder.name))
    return found


def _memory_mb(pid: int, prefix: str) -> float:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(prefix)) * 1024 / 1e6


def spread(values: Sequence[float], form: str) -> str:
    """Two cells of a table: the median, and the quartiles."""
    low, middle, high = statistics.quantiles(values)
    return f"{middle:{form}} | {low:{form}} to {high:{form}}"


def heading(*titles: str) -> None:
    print(f"\n| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
