"""A thread that answers the workers while the caller computes a long chunk of its own."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

# A call needs the thread if it is expected to take longer than this.
MIN_DISPATCH_THREAD_S = 0.05
# The thread polls at intervals of a hundredth of the call's time so far, within these bounds.
MIN_INTERVAL_S = 0.002
MAX_INTERVAL_S = 0.05


class DispatchThread:
    """Calls `dispatch` from time to time, but only inside a `dispatching` block.

    Outside of such a block the caller dispatches, so the two never use the dispatcher at once.
    """

    def __init__(self, dispatch: Callable[[], object]) -> None:
        self._dispatch = dispatch
        self._lock = threading.Lock()
        self._is_active = False
        self._closed = threading.Event()
        self._error: BaseException | None = None
        threading.Thread(target=self._run, name="joulepace", daemon=True).start()

    @contextlib.contextmanager
    def dispatching(self) -> Iterator[None]:
        """Let the thread dispatch during the block, and wait for it to stop afterwards."""
        self._is_active = True
        try:
            yield
        finally:
            self._pause()

    def raise_if_failed(self) -> None:
        """Raise, in the caller, the exception that has ended the thread's dispatching."""
        if self._error is not None:
            raise self._error

    def close(self) -> None:
        self._closed.set()
        self._pause()

    def _pause(self) -> None:
        self._is_active = False
        # Taking the lock waits for a dispatch that is under way.
        with self._lock:
            pass

    def _run(self) -> None:
        started_s = time.monotonic()
        interval_s = MIN_INTERVAL_S
        while not self._closed.wait(interval_s) and self._error is None:
            with self._lock:
                try:
                    if self._is_active:
                        self._dispatch()
                except BaseException as error:
                    self._error = error
            elapsed_s = time.monotonic() - started_s
            interval_s = min(max(MIN_INTERVAL_S, elapsed_s / 100), MAX_INTERVAL_S)
