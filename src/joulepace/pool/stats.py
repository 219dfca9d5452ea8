"""Keeps a pool's loops for a report, also those that the program has let go."""

import dataclasses
import threading
import weakref
from typing import Any, NamedTuple

from joulepace.pool.loop import Loop
from joulepace.pool.scheduling.autotuner import Autotuner

# Of the loops that are gone, at least so many are kept: those that took the longest.
KEPT_ENDED = 32


class _Entry(NamedTuple):
    name: str
    scheduler: Autotuner
    # Weak, since a loop holds its body, and a map its items.
    loop: "weakref.ref[Loop]"


class Journal:
    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._forgotten = 0
        self._lock = threading.Lock()
        self._sweep_at = 2 * KEPT_ENDED

    def enrol(self, name: str, scheduler: Autotuner, loop: Loop) -> None:
        with self._lock:
            if len(self._entries) >= self._sweep_at:
                self._sweep()
            self._entries.append(_Entry(name, scheduler, weakref.ref(loop)))

    def told(self) -> dict[str, Any]:
        """Fit for JSON: each loop's `stats` and its history."""
        loops = [
            dataclasses.asdict(scheduler.stats(name))
            | {"history": dataclasses.asdict(scheduler.recorder.history())}
            for name, scheduler, _ in self._entries
        ]
        return {"loops": loops, "forgotten_loops": self._forgotten}

    def _sweep(self) -> None:
        ended = [each.scheduler for each in self._entries if each.loop() is None]
        dropped = set(sorted(ended, key=lambda each: -each.seconds)[KEPT_ENDED:])
        self._entries = [each for each in self._entries if each.scheduler not in dropped]
        self._forgotten += len(dropped)
        self._sweep_at = 2 * len(self._entries)
