from joulepace.pool.checks.rows import RowChecker
from joulepace.pool.checks.writes import WriteChecker

class NeedsOneLevelError(Exception):
    """A call on nodes has met a loss, a failure or a delay, which only one level can deal with."""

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
