from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from joulepace.pool.blocking import Blocking
from joulepace.pool.execution._runner import CallRunner
from joulepace.pool.runtime import PoolRuntime
from joulepace.pool.scheduling._autotuner import Autotuner
from joulepace.pool.scheduling._observer import LoopObserver
from joulepace.pool.shipping_runtime import ShippingRuntime

# Given a call's size, this gives a function that is told how many iterations are done.
_OpenProgress = Callable[[int], AbstractContextManager[Callable[[int], object]]] | None

class LoopRunner:
    """Runs the calls of one loop. The head of `_call.pyx` says how a call goes."""

    def __init__(
        self,
        runtime: PoolRuntime,
        runner: CallRunner,
        blocking: Blocking | None,
        timeout_s: float | None,
        open_progress: _OpenProgress,
    ) -> None: ...
    def __call__(self, n: int, *args: Any, **kwargs: Any) -> Any:
        """Run iterations 0 to n - 1, and return their rows in order, or their reduction."""

    def _call_with_progress(
        self, n: int, args: tuple[Any, ...], open_progress: _OpenProgress
    ) -> Any: ...

class StepBlock:
    """The `with` block of `Pool.step`. It holds no lock inside, so other threads may call loops."""

    def __init__(self, runtime: PoolRuntime) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

class ShippingRunner(CallRunner):
    """Runs calls on the processes of a back end, to which it sends the body and its arguments."""

    def __init__(
        self,
        runtime: ShippingRuntime,
        name: str,
        body: Callable[..., Any],
        autotuner: Autotuner,
        observers: Sequence[LoopObserver],
        timeout_s: float | None,
    ) -> None: ...
