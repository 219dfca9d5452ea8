from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from joulepace.pool.blocking import Blocking
from joulepace.pool.runtime import PoolRuntime
from joulepace.pool.scheduling._autotuner import Autotuner
from joulepace.pool.scheduling._observer import LoopObserver

# Given a call's size, this gives a function that is told how many iterations are done.
_OpenProgress = Callable[[int], AbstractContextManager[Callable[[int], object]]] | None

class LoopRunner:
    """Runs the calls of one loop. The head of `_call.pyx` says how a call goes."""

    def __init__(
        self,
        runtime: PoolRuntime,
        name: str,
        body: Callable[..., Any],
        blocking: Blocking | None,
        autotuner: Autotuner,
        observers: Sequence[LoopObserver],
        timeout_s: float | None,
        open_progress: _OpenProgress,
    ) -> None: ...
    def __call__(self, n: int, *args: Any, **kwargs: Any) -> Any:
        """Run iterations 0 to n - 1, and return their rows in order, or their reduction."""

    def _call_with_progress(
        self, n: int, args: tuple[Any, ...], open_progress: _OpenProgress
    ) -> Any: ...
