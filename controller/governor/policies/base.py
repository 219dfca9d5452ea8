"""Defines the interface of a policy: what it is given, and what it answers."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any, ClassVar, NamedTuple

from joulepace.controller.governor.interval import LoadSignal, NodeView
from joulepace.controller.governor.policies.heat_map import HeatMap
from joulepace.controller.governor.policies.parameters import LearningSettings
from joulepace.controller.governor.traffic import LatencyTarget, Sample, Traffic
from joulepace.learning.table import Row
from joulepace.wire.speed_rule import SpeedRule
from joulepace.wire.status import LearnedState


@dataclass(frozen=True)
class PolicyConfig:
    """This is the problem that a policy is to solve: a target, and frequencies to choose from."""

    target: LatencyTarget
    # The frequencies ascend, and an action is an index into them.
    freqs_khz: Sequence[int]
    learning: LearningSettings = field(default_factory=LearningSettings)
    signal: LoadSignal = "connections"
    # The guard lets a Q-learner abandon a frequency that is about to miss the target.
    guard: bool = False
    # A rule may go down to this, if it is below the lowest of `freqs_khz`.
    lowest_khz: int | None = None

    @property
    def top(self) -> int:
        """Return the action of the highest frequency."""
        return len(self.freqs_khz) - 1


@dataclass(frozen=True)
class Decision:
    """A decision is the action that a policy has chosen, with its reason."""

    action: int
    # The reason completes the sentence "The frequency was chosen because it is ...".
    reason: str
    is_probe: bool = False
    # An override ends a decision that has failed, which is then judged on what it did so far.
    is_override: bool = False
    # The nodes named here follow their rule, and any others run the action's frequency.
    rules: Mapping[str, SpeedRule] = field(default_factory=dict)


@dataclass(frozen=True)
class Observation:
    """An observation is one sample, with the serving nodes and its position in its interval."""

    sample: Sample
    # This is the time since the sample before.
    span_s: float
    nodes: Sequence[NodeView]
    # This is the interval's traffic so far, including this sample's.
    so_far: Traffic
    # This is the time until the interval is due to end.
    left_s: float
    interval_s: float
    # A lagging sample still shows the time before the last change, and is given only to `adjust`.
    is_lagging: bool = False


@dataclass(frozen=True)
class IntervalOutcome:
    """This is the result of one decision, from an interval that is fit to learn from."""

    load: float
    decision: Decision
    # This is what really ran, which a thermal cap can hold below the decision.
    ran_action: int
    latency_ms: float
    next_load: float


class Unqueued(NamedTuple):
    """These describe a request's time at full speed on the fastest make, with no queue."""

    mean_ms: float
    # This is the target's statistic.
    statistic_ms: float
    # This is the square of the times' coefficient of variation.
    variability: float


class Policy(ABC):
    """A policy chooses the frequency at which a service's nodes run.

    It does no I/O and reads no clock, so the controller and the simulator run the same object. A
    subclass must implement only `best_known`. The control cycle calls:

        observe, then adjust   for each usable sample within an interval
        learn, then choose     at the end of a valid interval
        best_known             at the start, and after an interval that is not fit to learn from
        choose_idle            after an interval without traffic

    The other methods show what it has learned, save and restore that, and advise the planner.
    """

    # A fast policy decides at every sample, so an interval need not end for it to react.
    is_fast: ClassVar[bool] = False
    # A policy that can park nodes implements `unqueued`.
    can_park: ClassVar[bool] = False

    def __init__(self, config: PolicyConfig, rng: Random | None = None) -> None:
        """Set up a policy, which must draw any random numbers from `rng`."""
        self.config = config
        self._rng = rng or Random(0)

    @abstractmethod
    def best_known(self, load: float) -> Decision:
        """Return the best decision for a load, without exploring or changing any state."""

    def choose(self, load: float) -> Decision:
        """Return the decision for a new interval, which may explore."""
        return self.best_known(load)

    def choose_idle(self) -> Decision:
        """Return the decision for as long as there is no traffic."""
        return self.best_known(0)

    def observe(self, observation: Observation) -> None:  # noqa: B027
        """Take in a sample, before any decision on it."""

    def adjust(self, observation: Observation, decision: Decision) -> Decision:
        """Return the decision for the rest of an interval, given the one in force."""
        return decision

    def learn(self, outcome: IntervalOutcome) -> None:  # noqa: B027
        """Learn from the result of an interval."""

    def learned(self) -> list[LearnedState]:
        """Return the frequency that it has learned for each range of load, for `status`."""
        return []

    def heat_map(self, load: float | None) -> HeatMap | None:
        """Return what it has learned for the page, if anything. `load` is the last interval's."""
        return None

    def learning_context(self) -> dict[str, object]:
        """Return the settings without which its saved rows and model would have no meaning."""
        return {"freqs_khz": list(self.config.freqs_khz), "statistic": self.config.target.statistic}

    def edited_rows(self) -> Mapping[int, Row]:
        """Return the rows of its Q-table that have changed since `mark_rows_stored`, by state."""
        return {}

    def mark_rows_stored(self) -> None:  # noqa: B027
        """Note that the edited rows have been saved."""

    def load_rows(self, rows: Mapping[int, Row]) -> None:  # noqa: B027
        """Put saved rows into its Q-table. Raise `ValueError` if they do not fit."""

    def export_model(self) -> dict[str, Any] | None:
        """Return what it has learned apart from a Q-table, in a form that JSON can hold."""
        return None

    def load_model(self, model: dict[str, Any]) -> None:  # noqa: B027
        """Restore what `export_model` returned. Raise `ValueError` if it does not fit."""

    def unqueued(self) -> Unqueued | None:
        """Return how long requests would take if nothing slowed them, or None if it cannot tell."""
        return None
