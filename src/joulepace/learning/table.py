"""A Q-table whose rows appear as states are met."""

from dataclasses import dataclass, field
from typing import Literal

# How a row got its values: by updates alone, from probes of its own, or from its neighbours.
Origin = Literal["explored", "probed", "borrowed"]


@dataclass
class Row:
    q: list[float]
    epsilon: float
    visits: int = 0
    origin: Origin = "explored"
    # What each probe so far has measured: (action, value).
    probes: list[tuple[int, float]] = field(default_factory=list)


class QTable:
    def __init__(self, actions: int, initial_epsilon: float = 1.0) -> None:
        self.actions = actions
        self.rows: dict[int, Row] = {}
        self._initial_epsilon = initial_epsilon
        self._edited: set[int] = set()

    def peek(self, state: int) -> Row:
        """A state's row, for reading. A state that was never met reads as a fresh one."""
        return self.rows.get(state) or Row([0.0] * self.actions, self._initial_epsilon)

    def edit(self, state: int) -> Row:
        """A state's row, for changing."""
        self._edited.add(state)
        return self.rows.setdefault(state, self.peek(state))

    def edited(self) -> dict[int, Row]:
        """The rows that have changed since `mark_stored`."""
        return {state: self.rows[state] for state in self._edited}

    def mark_stored(self) -> None:
        self._edited.clear()

    def update(self, state: int, action: int, target: float, alpha: float) -> float:
        """Move Q(state, action) towards `target`, and return the temporal-difference error."""
        row = self.edit(state)
        error = target - row.q[action]
        row.q[action] += alpha * error
        row.visits += 1
        return error
