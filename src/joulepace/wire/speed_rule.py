"""The rule by which a node sets its own frequency, many times a second, from its run queue."""

from dataclasses import dataclass
from typing import Annotated

from joulepace.common.schema import FieldError, between
from joulepace.wire.node_info import Khz

_Tasks = Annotated[float, between(0, 1e6)]
_Weight = Annotated[float, between(0.001, 1)]


@dataclass(frozen=True)
class SpeedRule:
    """Turns the number of a node's runnable tasks into a frequency, with no round trip.

    A frequency that the controller pins cannot answer a burst, so it hands down this rule, and
    learns the cheapest one that meets the target. Every `period_s` the node counts its tasks. With
    none, it runs `idle_khz`. Otherwise it runs `floor_khz`, plus `khz_per_task` for each task
    beyond `knee_tasks`, up to `ceiling_khz`. That is rounded up to a frequency that it may use.

    `_speed_rule.pxd` has the compiled step.
    """

    floor_khz: Khz
    ceiling_khz: Khz
    idle_khz: Khz
    knee_tasks: _Tasks
    khz_per_task: Annotated[float, between(0, 1e9)]
    period_s: Annotated[float, between(0.01, 0.1)] = 0.025
    # So many tasks are not the service's, and are taken off each count.
    background_tasks: _Tasks = 0.0
    # The count that the frequency follows moves this far towards each higher or lower one.
    rise_share: _Weight = 1.0
    fall_share: _Weight = 1.0

    def __post_init__(self) -> None:
        if not self.idle_khz <= self.floor_khz <= self.ceiling_khz:
            raise FieldError("it must lie between idle_khz and ceiling_khz", "floor_khz")


@dataclass(frozen=True)
class RunQueue:
    """Sums up the counts of runnable tasks that a rule has seen, without the agent's own."""

    mean: _Tasks
    mean_square: Annotated[float, between(0, 1e12)]
    least: _Tasks
    most: _Tasks
