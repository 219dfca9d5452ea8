"""Makes a process compute as if it ran on one core of a mock board."""

import os
import time
from collections.abc import Callable
from typing import Any

from joulepace.hal.mock import MockCluster


class MockCore:
    """Slows a worker's calls to the speed of a mock cluster, and adds them to its load.

    All of the work counts as bound by the clock. It is slowed by sleeping afterwards.
    """

    def __init__(self, cluster: MockCluster, top_speed: float) -> None:
        """Attach to `cluster`, whose `top_speed` is given as a share of the fastest cluster's."""
        self._cluster = cluster
        self._speed_per_khz = top_speed / cluster.freqs_khz[-1]
        self._was_stopped = False
        cluster.add_work(0.0)

    def on_continued(self) -> None:
        """Note that the process was stopped for a while, which must not count as work."""
        self._was_stopped = True

    def run(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `work`, and return its result when the mock core would have finished."""
        self._was_stopped = False
        started_s, started_cpu_s = time.perf_counter(), time.process_time()
        result = work(*args, **kwargs)
        work_s = time.perf_counter() - started_s
        if self._was_stopped:
            work_s = time.process_time() - started_cpu_s
        speed = self._speed_per_khz * self._cluster.current_khz()
        if speed < 0.999:
            time.sleep(work_s * (1 / speed - 1))
        busy_s = work_s / speed if self._was_stopped else time.perf_counter() - started_s
        self._cluster.add_work(busy_s, is_niced=os.sched_getscheduler(0) == os.SCHED_IDLE)
        return result
