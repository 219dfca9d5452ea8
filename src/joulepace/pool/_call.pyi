from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from joulepace.pool.runtime import PoolRuntime
from joulepace.pool.scheduling._autotuner import Autotuner
from joulepace.pool.scheduling._observer import LoopObserver

class StepObserver(Protocol):
    """Is told when each time step of a program begins and ends."""

    def begin_step(self, now_s: float) -> None: ...
    def end_step(self, now_s: float, succeeded: bool) -> None: ...

class PoolState:
    """Knows whether a pool is usable, in a step or in a call, and counts its steps.

    A call outside of any marked step is a step by itself, and steps inside a step are part of it.
    All methods need the pool's lock.
    """

    # The steps that have ended without an exception.
    steps: int

    def __init__(self, observer: StepObserver | None) -> None: ...
    def begin_step(self) -> None: ...
    def end_step(self, succeeded: bool) -> None: ...
    def disable(self, reason: str) -> None:
        """Refuse all further calls for this reason, and tell the observer nothing more."""

class LoopRunner:
    """Runs the calls of one loop. The head of `_call.pyx` says how a call goes."""

    def __init__(
        self,
        runtime: PoolRuntime,
        body: Callable[..., Any],
        items: Sequence[Any] | None,
        autotuner: Autotuner,
        observers: Sequence[LoopObserver],
        timeout_s: float | None,
        open_progress: Callable[[int], AbstractContextManager[Callable[[int], object]]] | None,
    ) -> None:
        """`open_progress(n)` gives a function that is told how many iterations are done."""

    def __call__(self, n: int, *args: Any) -> Any:
        """Run iterations 0 to n - 1, and return their rows in order."""
