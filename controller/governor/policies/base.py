"""What every policy is told, and what it answers. A policy does no I/O and reads no clock."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from joulepace.controller.governor.interval import LoadSignal, NodeView
from joulepace.controller.governor.policies.heat_map import HeatMap
from joulepace.controller.governor.policies.parameters import LearningSettings
from joulepace.controller.governor.traffic import LatencyTarget, Sample, Traffic
from joulepace.learning.table import QTable
from joulepace.wire.status import LearnedState


@dataclass(frozen=True)
class PolicyConfig:
    objective: LatencyTarget
    # Ascending. An action is an index into these.
    freqs_khz: Sequence[int]
    learning: LearningSettings = field(default_factory=LearningSettings)
    signal: LoadSignal = "connections"
    # Whether a Q-learner may break off a frequency that is about to miss the target.
    guard: bool = False

    @property
    def top(self) -> int:
        return len(self.freqs_khz) - 1


@dataclass(frozen=True)
class Decision:
    action: int
    # Completes "the frequency is ... because it is".
    reason: str
    is_probe: bool = False
    # The decision before this one has failed, and is to be judged on what it did so far.
    is_rescue: bool = False


@dataclass(frozen=True)
class Observation:
    """One sample, and where it stands in its interval."""

    sample: Sample
    span_s: float
    nodes: Sequence[NodeView]
    # The interval's traffic so far, this sample's included.
    so_far: Traffic
    left_s: float
    interval_s: float


@dataclass(frozen=True)
class IntervalOutcome:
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
    # It decides at every sample, so an interval need not end for it to react.
    is_fast = False
    can_park = False

    def __init__(self, task: PolicyConfig) -> None:
        self.task = task

    def observe(self, step: Observation) -> None:
        """Called for every sample, before any decision on it."""

    def adjust(self, step: Observation, decision: Decision) -> Decision:
        """The decision for the rest of an interval."""
        return decision

    def choose(self, load: float) -> Decision:
        """The decision for a new interval."""
        return self.best_known(load)

    def best_known(self, load: float) -> Decision:
        """A choice that explores nothing and changes nothing."""
        return Decision(self.task.top, "full speed")

    def rest(self) -> Decision:
        """The choice for as long as there is no traffic."""
        return self.best_known(0)

    def learn(self, outcome: IntervalOutcome) -> None:
        """Called for each interval that can be learned from."""

    def learned(self) -> list[LearnedState]:
        return []

    def heat_map(self, load: float | None) -> HeatMap | None:
        """None if it learns nothing. `load` is the last interval's."""
        return None

    def setting(self) -> dict[str, object]:
        """All that gives its stored knowledge a meaning."""
        return {"freqs_khz": list(self.task.freqs_khz), "statistic": self.task.objective.statistic}

    def memory(self) -> dict[str, Any] | None:
        """What it has learned beside a table, fit for JSON."""
        return None

    def recall(self, memory: dict[str, Any]) -> None:
        """Take back what `memory` gave. Raises `ValueError` if it does not fit."""

    def cluster_power_w(self, nodes: int, headroom: float) -> float | None:
        """For parking: what that many nodes would draw at the present load.

        None if they could not carry `headroom` times that load, or if it cannot tell.
        """
        return None

    def idle_power_w(self) -> float:
        """For parking: what a node draws with no requests, at the slowest frequency."""
        return 0.0
