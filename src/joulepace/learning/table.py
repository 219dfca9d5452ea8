"""Holds the Q-table."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

# A row gets its values by updates alone, from probes of its own, or from its neighbours.
Origin = Literal["explored", "probed", "borrowed"]


@dataclass
class Row:
    """A row holds one state's value for each action, and its probability of exploring."""

    q: list[float]
    epsilon: float
    visits: int = 0
    origin: Origin = "explored"
    # Each probe so far is an action and the value that it measured.
    probes: list[tuple[int, float]] = field(default_factory=list)

    def update(self, action: int, target: float, alpha: float) -> float:
        """Move an action's value towards `target`, and return the temporal-difference error."""
        error = target - self.q[action]
        self.q[action] += alpha * error
        self.visits += 1
        return error

    def transfer(self, q: list[float], origin: Origin) -> None:
        """Replace the values with transferred ones, which ends exploring and probing."""
        self.q = q
        self.origin = origin
        self.epsilon = 0.0
        self.probes = []

    def set_epsilon(self, epsilon: float) -> None:
        """Set the probability of exploring."""
        self.epsilon = epsilon


class QTable:
    """A Q-table gains a row when a state is first met, and tracks which rows need saving."""

    def __init__(self, actions: int, initial_epsilon: float = 1.0) -> None:
        self.actions = actions
        self.rows: dict[int, Row] = {}
        self._initial_epsilon = initial_epsilon
        self._edited: set[int] = set()

    def peek(self, state: int) -> Row:
        """Return a state's row for reading. A state that was never met reads as a fresh row."""
        return self.rows.get(state) or Row([0.0] * self.actions, self._initial_epsilon)

    def edit(self, state: int) -> Row:
        """Return a state's row for changing, and mark it as edited."""
        self._edited.add(state)
        return self.rows.setdefault(state, self.peek(state))

    def edited(self) -> dict[int, Row]:
        """Return the rows that have changed since `mark_stored`."""
        return {state: self.rows[state] for state in self._edited}

    def mark_stored(self) -> None:
        """Note that the edited rows have been saved."""
        self._edited.clear()

    def load(self, rows: Mapping[int, Row]) -> None:
        """Take in saved rows, which do not count as edited. Raise `ValueError` if one is unfit."""
        for state, row in rows.items():
            if len(row.q) != self.actions:
                raise ValueError(f"state {state} does not have {self.actions} values")
        self.rows.update(rows)

    def transfer(self, state: int, q: list[float], origin: Origin) -> None:
        """Replace a state's values with transferred ones, which ends its exploring and probing."""
        self.edit(state).transfer(q, origin)

    def update(self, state: int, action: int, target: float, alpha: float) -> float:
        """Move Q(state, action) towards `target`, and return the temporal-difference error."""
        return self.edit(state).update(action, target, alpha)
