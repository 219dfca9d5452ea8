"""A board that exists only in software, with power that follows frequency and load.

Its registers are a memory-mapped file. So, as on hardware, a setting outlives the process that
made it, and other processes (workers, a testbed's back end) can run at its speed and load it.
Until something does, the board is as busy as the machine that it runs on.
"""

import math
import mmap
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from joulepace.hal.board import Board, CpuTime, SaveMore, round_up, utilisation
from joulepace.hal.cpu_time import read_cpu_times
from joulepace.hal.power_model import PERIOD_S, ModelledRails
from joulepace.hal.rails import Feed
from joulepace.hal.spec import BoardSpec
from joulepace.hal.sysfs import Problem

REGISTERS_FILE = "mock-board"
# These index each cluster's registers. Zero means "not set".
_REQUEST_KHZ, _CAP_KHZ, _LANES_USED, _BUSY_CORE_S = range(4)
# Each process that loads a cluster counts in a lane of its own: a back end, and 1,024 workers.
_REGISTERS = _BUSY_CORE_S + 1025

# A line through the XU3 measurements of Walker et al. (docs/boards.md). The lag is a guess.
IDLE_C = 45.0
HEATING_C_PER_W = 5.1
THERMAL_LAG_S = 10.0


class MockCluster:
    """A `Cluster` of a mock board. Left alone, it runs at its top, as under `performance`."""

    def __init__(
        self, descriptor: int, index: int, freqs_khz: Iterable[int], cpus: tuple[int, ...] = ()
    ) -> None:
        """Map the cluster at `index` from an open file of registers."""
        self.cpus = cpus
        self.freqs_khz = tuple(sorted(freqs_khz))
        self._registers = memoryview(mmap.mmap(descriptor, 0)).cast("d")[
            index * _REGISTERS : (index + 1) * _REGISTERS
        ]

    def is_online(self) -> bool:
        return True

    def current_khz(self) -> int:
        top_khz = self.freqs_khz[-1]
        return int(
            min(self._registers[register] or top_khz for register in (_REQUEST_KHZ, _CAP_KHZ))
        )

    def set_khz(self, freq_khz: int, save_more: SaveMore | None = None) -> None:
        self._registers[_REQUEST_KHZ] = round_up(self.freqs_khz, freq_khz)

    def warnings(self) -> list[Problem]:
        return []

    def save(self) -> dict[str, str]:
        return {"request_khz": str(int(self._registers[_REQUEST_KHZ]))}

    def restore(self, saved: Mapping[str, str]) -> None:
        self._registers[_REQUEST_KHZ] = int(saved["request_khz"])

    def throttle(self, cap_khz: int | None) -> None:
        """Cap the frequency as thermal throttling would, or lift the cap with None."""
        self._registers[_CAP_KHZ] = cap_khz or 0

    def add_work(self, busy_core_s: float, lane: int = 0) -> None:
        """Add busy time to the cluster. No two processes may use one lane."""
        if lane >= self._registers[_LANES_USED]:
            self._registers[_LANES_USED] = lane + 1
        self._registers[_BUSY_CORE_S + lane] += busy_core_s

    @property
    def work_core_s(self) -> float | None:
        """The sum of all that `add_work` has added, or None if it was never called."""
        lanes = int(self._registers[_LANES_USED])
        return sum(self._registers[_BUSY_CORE_S : _BUSY_CORE_S + lanes]) if lanes else None


def mock_clusters(spec: BoardSpec, folder: Path) -> list[MockCluster]:
    """Open the clusters of the mock board in `folder`, and create it if need be."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / REGISTERS_FILE).open("a+b") as file:
        os.truncate(file.fileno(), 8 * _REGISTERS * len(spec.cluster))
        return [
            MockCluster(
                file.fileno(), index, (mhz * 1000 for mhz in cluster.freqs_mhz), cluster.cpus
            )
            for index, cluster in enumerate(spec.cluster)
        ]


class _MockFeed(Feed):
    """Computes a mock board's load, power and temperature as time passes."""

    period_s = PERIOD_S

    def __init__(self, spec: BoardSpec, folder: Path, root: Path, clock: Callable[[], float]):
        self.clusters = mock_clusters(spec, folder)
        self.temperature_c = IDLE_C
        self._root = root
        self._clock = clock
        self._refreshed_s = self._counted_s = clock()
        self._host_time: CpuTime | None = None
        self._host_busy_s = 0.0
        self._lock = threading.Lock()
        self.model = ModelledRails(spec, self.clusters, self.cpu_times)

    def cpu_times(self) -> list[CpuTime]:
        # Both the feed's thread and the reports ask.
        with self._lock:
            return self._count()

    def _count(self) -> list[CpuTime]:
        now_s = self._clock()
        work_core_s = [cluster.work_core_s for cluster in self.clusters]
        if all(work is None for work in work_core_s):
            [host_time] = read_cpu_times(self._root, [[""]])
            busy_share = utilisation(self._host_time, host_time) or 0.0
            self._host_busy_s += busy_share * (now_s - self._counted_s)
            self._host_time = host_time
        self._counted_s = now_s
        return [
            CpuTime(
                (work or 0.0) + self._host_busy_s * len(cluster.cpus), now_s * len(cluster.cpus)
            )
            for cluster, work in zip(self.clusters, work_core_s, strict=True)
        ]

    def refresh(self, now_s: float) -> None:
        self.model.refresh(now_s)
        settled_c = IDLE_C + HEATING_C_PER_W * self.model.processor_w()
        if math.isfinite(settled_c):
            kept = math.exp((self._refreshed_s - now_s) / THERMAL_LAG_S)
            self.temperature_c = settled_c + (self.temperature_c - settled_c) * kept
        self._refreshed_s = now_s


def open_mock_board(
    spec: BoardSpec, folder: Path, root: Path, clock: Callable[[], float] = time.monotonic
) -> Board:
    """Open the mock board in `folder`. Until it is given work, it has the load under `root`."""
    feed = _MockFeed(spec, folder, root, clock)
    return Board(
        name=f"{spec.name} (mock)",
        clusters=feed.clusters,
        rails=feed.model.rails,
        basis="modelled",
        cpu_times=feed.cpu_times,
        temperature_c=lambda: feed.temperature_c,
        feeds=[feed],
    )
