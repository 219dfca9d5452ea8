"""The statistics of loops and pools, as `stats` and `Pool.save_stats` give them."""

import dataclasses
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from joulepace.common.public import public
from joulepace.pool.energy.usage import EnergyUsage
from joulepace.pool.history import HistoryRecorder

# Of the loops that the program has dropped, at least this many are kept: the longest running.
KEPT_ENDED = 32


@public
@dataclass(frozen=True)
class LoopStats(EnergyUsage):
    """What a loop has done so far, with the energy that its nodes used during its calls."""

    name: str
    schedule: str
    calls: int = 0
    seconds: float = 0.0
    chunks: int = 0
    # The mean over the calls of 1 - (mean finishing time of the workers) / (the latest).
    imbalance: float = 0.0
    # The number of calls with each technique. A call in the caller alone counts as "serial".
    techniques: dict[str, int] = field(default_factory=dict)
    last_technique: str | None = None


@public
@dataclass(frozen=True)
class PoolStats(EnergyUsage):
    """What a pool has done so far, with the energy of its nodes, between the steps too."""

    objective: str
    steps: int
    # The steps that took longer than the deadline.
    late_steps: int


class StatsRecorder:
    """Makes the statistics of one loop from the totals of its `observer`, and from its energy."""

    def __init__(self, name: str, schedule: str, energy_usage: Callable[[], EnergyUsage]) -> None:
        self._name = name
        self._schedule = schedule
        self._energy_usage = energy_usage
        self._history = HistoryRecorder()
        self.observer = self._history.counter

    def stats(self) -> LoopStats:
        """Return the statistics up to the latest call."""
        counter = self.observer
        return LoopStats(
            name=self._name,
            schedule=self._schedule,
            calls=counter.calls,
            seconds=counter.seconds,
            chunks=counter.chunks,
            imbalance=counter.imbalance_sum / max(counter.calls, 1),
            techniques=counter.calls_by_technique(),
            last_technique=counter.last_technique,
            **vars(self._energy_usage()),
        )

    def to_json(self) -> dict[str, Any]:
        """Return the statistics with the history, as JSON values."""
        history = dataclasses.asdict(self._history.history())
        return {**dataclasses.asdict(self.stats()), "history": history}


class _ArchivedLoop(NamedTuple):
    recorder: StatsRecorder
    # The reference is weak, since a loop holds its body, and a map its items.
    loop: "weakref.ref[object]"


class StatsArchive:
    """Keeps the statistics of a pool's loops for a report, also of loops that were dropped."""

    def __init__(self) -> None:
        self._loops: list[_ArchivedLoop] = []
        self._forgotten = 0
        self._lock = threading.Lock()
        self._prune_at = 2 * KEPT_ENDED

    def add(self, recorder: StatsRecorder, loop: object) -> None:
        """Keep a recorder for as long as its loop lives, and afterwards if there is room."""
        with self._lock:
            if len(self._loops) >= self._prune_at:
                self._prune()
            self._loops.append(_ArchivedLoop(recorder, weakref.ref(loop)))

    def to_json(self) -> dict[str, Any]:
        """Return each loop that was kept, and the number of those that were not."""
        loops = [archived.recorder.to_json() for archived in self._loops]
        return {"loops": loops, "forgotten_loops": self._forgotten}

    def _prune(self) -> None:
        ended = [archived.recorder for archived in self._loops if archived.loop() is None]
        dropped = set(sorted(ended, key=lambda recorder: -recorder.observer.seconds)[KEPT_ENDED:])
        self._loops = [archived for archived in self._loops if archived.recorder not in dropped]
        self._forgotten += len(dropped)
        self._prune_at = 2 * len(self._loops)
