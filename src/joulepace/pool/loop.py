"""`Loop`, the object that a program calls in each time step."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from joulepace.common.public import public
from joulepace.pool._call import LoopRunner
from joulepace.pool.runtime import PoolRuntime
from joulepace.pool.scheduling._autotuner import Autotuner
from joulepace.pool.scheduling.chunk_limits import ChunkLimits
from joulepace.pool.stats import LoopStats

Body = Callable[..., Any]
Progress = Callable[[int, int], object] | bool | None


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
        items: Sequence[Any] | None = None,
    ) -> None:
        self._definition = name, autotuner.limits, body
        self._stats, observers = runtime.create_observers(self, name, autotuner)
        open_progress = partial(_open_progress, progress, name) if progress else None
        super().__init__(runtime, body, items, autotuner, observers, timeout_s, open_progress)

    @property
    def stats(self) -> LoopStats:
        """The calls, time, techniques and energy of this loop so far."""
        return self._stats.stats()

    def __getstate__(self) -> tuple[str, ChunkLimits, Body]:
        # A body that is a method takes along its object, which may well hold this loop.
        return self._definition

    def __setstate__(self, definition: tuple[str, ChunkLimits, Body]) -> None:
        """Make the copy a serial loop, since a worker has no workers of its own."""
        name, limits, body = definition
        runtime = PoolRuntime.serial()
        Loop.__init__(self, runtime, body, name, runtime.create_autotuner("static", limits))


@contextlib.contextmanager
def _open_progress(progress: Progress, name: str, n: int) -> Iterator[Callable[[int], object]]:
    """Give a function that takes the number of finished iterations of one call."""
    if callable(progress):
        yield lambda done: progress(done, n)
        return
    import rich.console
    import rich.markup
    import rich.progress

    with rich.progress.Progress(console=rich.console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task(rich.markup.escape(name), total=n)
        yield lambda done: bar.update(task, completed=done)
