"""`Loop`, the object that a program calls in each time step."""

from collections.abc import Callable
from functools import partial
from typing import Any

from joulepace.common.public import public
from joulepace.pool._call import LoopRunner
from joulepace.pool.blocking import Blocking
from joulepace.pool.progress import Progress, open_progress
from joulepace.pool.runtime import PoolRuntime
from joulepace.pool.scheduling._autotuner import Autotuner
from joulepace.pool.shipping_runtime import ShippingRuntime
from joulepace.pool.stats import LoopStats

Body = Callable[..., Any]


@public
class Loop(LoopRunner):
    """One parallel loop of a program. `Pool.loop` makes it, and it is called as `loop(n, *args)`.

    The call runs iterations 0 to n - 1, and returns their rows in order. A loop keeps what it
    learns about its schedule from call to call, so make it once, outside of the time steps.
    """

    def __init__(
        self,
        runtime: PoolRuntime,
        body: Body,
        name: str,
        autotuner: Autotuner,
        timeout_s: float | None = None,
        progress: Progress = None,
        blocking: Blocking | None = None,
    ) -> None:
        self._definition = name, autotuner.limits, body, blocking
        self._stats, observers = runtime.create_observers(self, name, autotuner)
        opener = partial(open_progress, progress, name) if progress else None
        dispatched: Any = blocking.body if blocking else body
        runner = runtime.create_runner(name, dispatched, autotuner, observers, timeout_s)
        super().__init__(runtime, runner, blocking, timeout_s, opener)

    @property
    def stats(self) -> LoopStats:
        """The calls, time, techniques and energy of this loop so far."""
        return self._stats.stats()

    def __getstate__(self) -> tuple[Any, ...]:
        # A body that is a method takes along its object, which may well hold this loop.
        return self._definition

    def __setstate__(self, definition: tuple[Any, ...]) -> None:
        """Make the copy a serial loop, since a worker has no workers of its own."""
        name, limits, body, blocking = definition
        runtime = ShippingRuntime.serial()
        autotuner = runtime.create_autotuner("static", limits)
        Loop.__init__(self, runtime, body, name, autotuner, blocking=blocking)
