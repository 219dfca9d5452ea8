"""A thread that answers the workers while the caller is deep in a long chunk of its own."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

# It looks this often at first, and then a hundred times in the time that the call has taken.
FIRST_LOOK_S = 0.002
LAST_LOOK_S = 0.05


class DispatchThread:
    """Only one of the two ever dispatches: the thread within `away`, and else the caller."""

    def __init__(self, dispatch: Callable[[], object]) -> None:
        self._dispatch = dispatch
        self._turn = threading.Lock()
        self._is_away = False
        self._is_over = threading.Event()
        # What has ended its dispatching.
        self.error: BaseException | None = None
        threading.Thread(target=self._look, name="joulepace", daemon=True).start()

    @contextlib.contextmanager
    def away(self) -> Iterator[None]:
        self._is_away = True
        try:
            yield
        finally:
            self._come_back()

    def close(self) -> None:
        self._is_over.set()
        self._come_back()

    def _come_back(self) -> None:
        self._is_away = False
        with self._turn:
            pass

    def _look(self) -> None:
        started_s, wait_s = time.monotonic(), FIRST_LOOK_S
        while not (self._is_over.wait(wait_s) or self.error):
            with self._turn:
                try:
                    if self._is_away:
                        self._dispatch()
                except BaseException as error:
                    self.error = error
            wait_s = min(max(FIRST_LOOK_S, (time.monotonic() - started_s) / 100), LAST_LOOK_S)
