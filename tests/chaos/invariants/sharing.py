"""The users of a node share it fairly: their watts add up, and workers get only the slack."""

import contextlib
import math
import os

from chaos.invariants import Invariant
from chaos.plan import BORROWERS, WITH_IDLE_WORKERS

# A worker starts at normal priority, until it has greeted its program. This counts only time in
# which it can.
START_S = 12.0
# Searching for processes is the dearest thing that the suite does.
SEARCH_EVERY_S = 0.5


class SharingInvariant(Invariant):
    """Checks the parts of each node's power in `status`, and asks the kernel about workers."""

    name = "sharing"

    def __init__(self, rack):
        super().__init__(rack)
        self._unsearched_s = 0.0
        # For each worker, this is how long it has been at normal priority.
        self._normal_s = {}
        self._idle = set()

    def on_status(self, reading):
        for node in reading.status.nodes:
            parts_w = node.power_by_user_w
            if parts_w or (node.services and node.power_w is not None):
                self.require(
                    min(parts_w.values(), default=0.0) >= 0
                    and math.isclose(sum(parts_w.values()), node.power_w or 0.0, abs_tol=1e-6),
                    f"{node.name} draws {node.power_w} W, and its parts are {parts_w}",
                )
                self.counts[f"readings split in {len(parts_w)}"] += 1

    def on_tick(self, step_s):
        self._unsearched_s += step_s
        if self._unsearched_s < SEARCH_EVERY_S:
            return
        span_s, self._unsearched_s = self._unsearched_s, 0.0
        before_s, self._normal_s = self._normal_s, {}
        for name in WITH_IDLE_WORKERS:
            can_greet = not self.rack.is_hindered(name, *BORROWERS)
            for worker in self.rack.hosts[name].processes("joulepace.worker"):
                if _is_idle(worker.pid):
                    self._idle.add(worker.pid)
                    continue
                seconds = before_s.get(worker.pid, 0.0) + (span_s if can_greet else 0.0)
                self._normal_s[worker.pid] = seconds
                self.record_time("at normal priority", seconds)
                self.require(
                    seconds <= START_S and worker.pid not in self._idle,
                    f"a worker on {name} is at normal priority after {seconds:.1f} s",
                )
        self.counts["workers seen at idle priority"] = len(self._idle)


def _is_idle(pid):
    """Return whether a process has idle priority, or has just ended."""
    with contextlib.suppress(ProcessLookupError):
        return os.sched_getscheduler(pid) & ~os.SCHED_RESET_ON_FORK == os.SCHED_IDLE
    return True
