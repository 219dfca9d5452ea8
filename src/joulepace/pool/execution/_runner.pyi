import threading
from collections.abc import Callable, Container, Sequence
from typing import Any, Protocol

from joulepace.pool.backends.workers import WorkerSet
from joulepace.pool.scheduling._autotuner import Autotuner
from joulepace.pool.scheduling._observer import CallRecord, FinishedChunks, LoopObserver
from joulepace.pool.scheduling.techniques import AnyTechnique

# This is told how many iterations are done.
_Report = Callable[[int], object] | None
# A loop with blocks has the user's n, the size of a block and the number of the call.
_Layout = tuple[int, int, int] | None

class StepObserver(Protocol):
    """Is told when each time step of a program begins and ends."""

    def begin_step(self, now_s: float) -> None: ...
    def end_step(self, now_s: float, succeeded: bool) -> None: ...

class PoolState:
    """Knows whether a pool is usable, in a step or in a call, and counts its steps.

    A call outside of any marked step is a step by itself, and steps inside a step are part of it.
    All methods but `take_turn` need the pool's lock.
    """

    # The steps that have ended without an exception.
    steps: int
    is_in_call: bool
    why_unusable: str | None

    @property
    def is_in_body(self) -> bool:
        """Whether the thread that holds the pool's lock is inside a body."""

    def __init__(self, observer: StepObserver | None, worker_threads: Container[int] = ()) -> None:
        """The threads with these ids are the pool's own, and never get a turn during a call."""

    def begin_step(self) -> None: ...
    def end_step(self, succeeded: bool) -> None: ...
    def disable(self, reason: str) -> None:
        """Refuse all further calls for this reason, and tell the observer nothing more."""

    def take_turn(self, lock: threading.RLock, patience_s: float = 0) -> bool:
        """Acquire the pool's lock, or return False if that would never come free.

        That is so for a thread which a body has started and waits for. It shows in a body that has
        been idle for a moment, or for `patience_s`. Such a thread must compute alone.
        """

    def begin_call(self) -> bool:
        """Begin a call and its step, and return whether another call is under way already."""

    def end_call(self, was_nested: bool, succeeded: bool) -> None: ...
    def call_body(
        self, body: Callable[..., Any], start: int, stop: int, args: tuple[Any, ...]
    ) -> Any:
        """Call a body in the thread that holds the pool's lock, and return its checked rows."""

class CallRunner:
    """Runs one loop's calls, serially or on workers. Each kind of pool has a subclass."""

    state: PoolState
    workers: WorkerSet
    body: Callable[..., Any]
    autotuner: Autotuner
    observers: list[LoopObserver]
    # These wait until the pool is ready for a warning that is turned into an error.
    warnings: list[str]
    caller_computes: bool
    is_serial: bool
    # When the present call on workers began.
    started_s: float

    def __init__(
        self,
        state: PoolState,
        workers: WorkerSet,
        body: Callable[..., Any],
        autotuner: Autotuner,
        observers: Sequence[LoopObserver],
    ) -> None: ...
    def prepare_workers(self) -> bool:
        """Get the workers ready for a call, and return False if it is to run without them."""

    def run(
        self, n: int, args: tuple[Any, ...], layout: _Layout, has_workers: bool, report: _Report
    ) -> Any:
        """Run a call as the autotuner chooses, tell the observers, and return its rows."""

    def run_on_workers(
        self,
        technique: AnyTechnique,
        worker_ids: list[int],
        n: int,
        args: tuple[Any, ...],
        layout: _Layout,
        report: _Report,
    ) -> tuple[Any, CallRecord | None]:
        """Return the rows and the record of a call. Without a record, it is begun again."""

    def run_serially(
        self, n: int, args: tuple[Any, ...], report: _Report, has_turn: bool
    ) -> tuple[Any, int]:
        """Run all iterations in the caller, and return their rows and the number of chunks."""

    def on_failed(self) -> None:
        """Note that a call has ended with an exception."""

    def record(self, chunks: FinishedChunks, n: int, ended_s: float, away_s: float) -> CallRecord:
        """Let the autotuner learn from a call on workers, and return the call's record."""

    def expected_s(self, n: int) -> float:
        """Predict the time of a call on workers from the last one. At first it is infinite."""

    def should_limit_blas(self, n: int) -> bool:
        """Tell whether the caller computes for long enough to hold its BLAS to one thread."""
