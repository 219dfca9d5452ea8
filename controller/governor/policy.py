"""What every policy is told, and what it answers. A policy does no I/O and reads no clock."""

from collections.abc import Sequence
from dataclasses import dataclass

from joulepace.controller.governor.parameters import Learning
from joulepace.controller.learning.table import QTable
from joulepace.wire.messages import LearnedState


@dataclass(frozen=True)
class Task:
    target_ms: float
    # Ascending. An action is an index into these.
    freqs_khz: Sequence[int]
    learning: Learning

    @property
    def top(self) -> int:
        return len(self.freqs_khz) - 1


@dataclass(frozen=True)
class Decision:
    action: int
    # Completes "the frequency is ... because it is".
    reason: str
    is_probe: bool = False


@dataclass(frozen=True)
class Outcome:
    """One interval that can be learned from."""

    load: float
    decision: Decision
    # What really ran, which a thermal cap can hold below the decision.
    ran_action: int
    latency_ms: float
    next_load: float


class Policy:
    """The base of all policies. As it stands, it is `performance`: always the top frequency."""

    # Stored between runs, if the policy has one.
    table: QTable | None = None

    def __init__(self, task: Task) -> None:
        self.task = task

    def choose(self, load: float) -> Decision:
        return self.best_known(load)

    def best_known(self, load: float) -> Decision:
        """A choice that explores nothing and changes nothing."""
        return Decision(self.task.top, "full speed")

    def rest(self) -> Decision:
        """The choice for as long as there is no traffic."""
        return self.best_known(0)

    def learn(self, outcome: Outcome) -> None:
        """`performance` has nothing to learn."""

    def learned(self) -> list[LearnedState]:
        return []
