"""Polls a source on a thread, so that a frozen one cannot stall the controller."""

import threading
import time
from collections import deque
from collections.abc import Callable

from joulepace.controller.governor.traffic import Sample, SourceError
from joulepace.controller.sources.base import Source


class Poller:
    """A poller is a thread that samples one source at a fixed period, and queues the samples."""

    def __init__(
        self,
        source: Source,
        period_s: float,
        before_poll: Callable[[], None],
        after_poll: Callable[[], None],
    ) -> None:
        """Set up the thread, on which both callbacks will run."""
        # The error or warning of the last poll.
        self.problem: str | None = None
        self._source = source
        self._period_s = period_s
        self._before_poll = before_poll
        self._after_poll = after_poll
        self._samples: deque[tuple[Sample, float]] = deque()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    @property
    def has_samples(self) -> bool:
        return bool(self._samples)

    def take_samples(self) -> list[tuple[Sample, float]]:
        """Remove and return the queued samples, each with the monotonic time when it was taken."""
        return [self._samples.popleft() for _ in range(len(self._samples))]

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Ask the thread to end. This does not wait, since the source may be frozen."""
        self._stop.set()

    def _run(self) -> None:
        # Polls fall on multiples of the period, because intervals end on multiples of theirs.
        while not self._stop.wait(self._period_s - time.monotonic() % self._period_s):
            try:
                self._before_poll()
                self._samples.append((self._source.poll(), time.monotonic()))
                self.problem = self._source.warning
            except SourceError as error:
                self.problem = str(error)
            except Exception as error:
                # If the thread ended, the service would go ungoverned and nobody would know.
                self.problem = f"its source failed with {error!r}; please report this bug"
            self._after_poll()
