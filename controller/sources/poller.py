"""Polls a latency source on a thread, so that a frozen one cannot stall the controller."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Protocol

from joulepace.controller.governor.traffic import Sample, SourceError


class Source(Protocol):
    warning: str | None

    def poll(self) -> Sample: ...


class Poller:
    def __init__(
        self, source: Source, period_s: float, chore: Callable[[], None], notify: Callable[[], None]
    ) -> None:
        """`chore` runs before each poll, and `notify` after it."""
        # With their monotonic times. The consumer pops from the left.
        self.samples: deque[tuple[Sample, float]] = deque()
        self.problem: str | None = None
        self._source = source
        self._period_s = period_s
        self._chore = chore
        self._notify = notify
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stop.set()

    def _run(self) -> None:
        # On multiples of the period, as intervals end on multiples of theirs.
        while not self._stop.wait(self._period_s - time.monotonic() % self._period_s):
            try:
                self._chore()
                self.samples.append((self._source.poll(), time.monotonic()))
                self.problem = self._source.warning
            except SourceError as error:
                self.problem = str(error)
            except Exception as error:
                # Ending the thread would leave the service ungoverned, and nobody told.
                self.problem = f"its source failed with {error!r}; please report this bug"
            self._notify()
