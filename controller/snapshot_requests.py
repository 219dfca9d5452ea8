"""Where the web server gets snapshots from the control loop, which never waits for it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from joulepace.controller.snapshot import Snapshot


class SnapshotRequests:
    """A snapshot is taken only when one is wanted, so a page that nobody looks at costs nothing."""

    def __init__(self, wake: Callable[[], None], clock: Callable[[], float]) -> None:
        self._wake = wake
        self._clock = clock
        self._attended_s = clock()
        self._lock = threading.Lock()
        self._wanted: Future[Snapshot] | None = None

    @property
    def unattended_s(self) -> float:
        return self._clock() - self._attended_s

    def ask(self) -> Future[Snapshot]:
        with self._lock:
            wanted = self._wanted = self._wanted or Future()
        self._wake()
        return wanted

    def attend(self, take: Callable[[], Snapshot]) -> None:
        """The controller calls this at every turn of its loop."""
        self._attended_s = self._clock()
        with self._lock:
            wanted, self._wanted = self._wanted, None
        if wanted:
            try:
                wanted.set_result(take())
            except Exception as error:
                # A fault in showing must not end the governing.
                wanted.set_exception(error)
