import threading
from typing import Protocol

from joulepace.pool.checks.rows import RowChecker
from joulepace.pool.checks.writes import WriteChecker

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

    def __init__(self, observer: StepObserver | None) -> None: ...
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

class Budget:
    """Holds one kind of check to a share of the time that passes, after a loop's first calls."""

    calls: int
    last_cost_s: float

    def __init__(
        self, first_calls: int, share: float, per_call_s: float, max_credit_s: float
    ) -> None: ...
    def allows(self, cost_s: float, now_s: float, factor: float = 1) -> bool:
        """Count a call, and tell whether a check of that cost fits `factor` times the budget."""

    def charge(self, cost_s: float) -> None:
        """Note what a check has cost."""

class Checks:
    """Holds the checkers of one loop, with their budgets and what is known about its body."""

    def __init__(self, rows: RowChecker | None, writes: WriteChecker, must_fork: bool) -> None: ...
