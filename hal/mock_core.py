"""Makes a process compute as if it ran on one core of a mock board."""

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
        cluster.add_work(0.0)

    def run(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `work`, and return its result when the mock core would have finished."""
        started_s = time.perf_counter()
        result = work(*args, **kwargs)
        speed = self._speed_per_khz * self._cluster.current_khz()
        if speed < 0.999:
            time.sleep((time.perf_counter() - started_s) * (1 / speed - 1))
        self._cluster.add_work(time.perf_counter() - started_s)
        return result
