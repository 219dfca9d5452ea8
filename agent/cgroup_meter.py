"""Measures how many cores each of a node's services keeps busy, by its cgroup."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from joulepace.hal import cgroups


class _Look(NamedTuple):
    time_s: float
    cpu_s: float
    incarnation: int


class CgroupMeter:
    """Turns the cgroups' counters of CPU time into means between two calls."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._looks: dict[str, _Look] = {}

    def take(self, paths: Sequence[str], now_s: float) -> tuple[dict[str, float], list[str]]:
        """Return the busy cores since the last call, and the problems. A new path has neither."""
        earlier, self._looks = self._looks, {}
        cores, problems = {}, []
        for path in dict.fromkeys(paths):
            reading = cgroups.read_cpu_s(self._root, path)
            if reading is None:
                problems.append(
                    f"it finds no CPU time for the cgroup {path} in {self._root / cgroups.FOLDER}; "
                    "check that the service runs, and under that name"
                )
                continue
            new = self._looks[path] = _Look(now_s, *reading)
            old = earlier.get(path)
            if old and now_s > old.time_s:
                # A service that restarts gets a new cgroup, which counts from zero.
                has_restarted = new.incarnation != old.incarnation or new.cpu_s < old.cpu_s
                cores[path] = (new.cpu_s - (0 if has_restarted else old.cpu_s)) / (
                    now_s - old.time_s
                )
        return cores, problems
