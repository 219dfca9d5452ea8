"""Describes what to simulate, and scales its load to what the cluster can serve."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Literal, NamedTuple

from joulepace.common.errors import InputError
from joulepace.controller.governor.policies.parameters import LearningSettings
from joulepace.controller.governor.traffic import LatencyTarget, Traffic
from joulepace.sim.load import SHAPES, STEPS_PER_INTERVAL, Load
from joulepace.sim.service._engine import CORES
from joulepace.sim.service.boards import DEFAULT_BOARD, SimBoard
from joulepace.sim.service.plant import Plant
from joulepace.sim.service.workloads import Workload
from joulepace.sim.trace import Trace

INTERVAL_S = 20.0
DEFAULT_BASELINE = "schedutil"

# Each trial of a load runs this many samples, of which the first ones only warm the boards up.
_TRIAL_SAMPLES = 120
_WARM_UP_SAMPLES = 20
_TRIAL_SAMPLE_S = 2.0
_BISECTIONS = 9

# An event happens halfway: requests cost 30% more, a node is lost, or the target is cut by 30%.
Event = Literal["deploy", "node-loss", "target-cut"]
Parking = Literal["idle", "power-off"]


class Neighbour(NamedTuple):
    """This is a further service on all the nodes, with open arrivals. `Scenario` explains it."""

    workload: Workload
    target: LatencyTarget
    shape: str | Trace
    peak: float


@dataclass(frozen=True)
class Scenario:
    """A scenario is a service, its cluster and its load, and what happens to it on the way."""

    workload: Workload
    target: LatencyTarget
    # This is the name of a generated shape of load, or a trace.
    shape: str | Trace
    intervals: int
    nodes: int = 4
    open_loop: bool = False
    # The peak is a share of what the cluster can serve within the target at full speed.
    peak: float = 0.8
    # With this many users at the peak, they think for as long as makes the same request rate.
    users: int | None = None
    event: Event | None = None
    parking: Parking | None = None
    guard: bool = False
    learning: LearningSettings = field(default_factory=LearningSettings)
    # These multiply the workload's costs, for each node in turn.
    slowness: Sequence[float] = (1.0,)
    # This is the policy that the boards ran before. If it is a governor, released nodes run it.
    baseline: str = DEFAULT_BASELINE
    # These are the nodes' makes, in turn.
    boards: Sequence[SimBoard] = (DEFAULT_BOARD,)
    # Without this, the policy takes all makes for one, and so gives them equal weights.
    sees_makes: bool = True
    round_robin: bool = False
    neighbours: Sequence[Neighbour] = ()
    # This says whether the agents can tell the services' CPU time apart.
    has_cgroups: bool = True
    # A loop borrows every core, and never runs out of work.
    has_loop: bool = False
    # This is the budget of all nodes in each second. Its last value holds for ever.
    budget_w: Sequence[float] = ()

    def plant(self, seed: int, governor: str | None = None) -> Plant:
        """Return a new plant under this scenario's load. `governor` names one of the kernel's."""
        workload = self.workload
        # With that many users, it hardly matters that each waits for an answer.
        acts_open = self.open_loop or self.users is not None
        slowness = tuple(self.slowness[index % len(self.slowness)] for index in range(self.nodes))
        boards = tuple(self.boards[index % len(self.boards)] for index in range(self.nodes))
        peak_rps = self.peak * capacity_rps(workload, self.target, slowness, acts_open, boards)
        if self.users is not None:
            think_s = self.users / peak_rps - _idle_latency_s(workload)
            if think_s <= 0:
                raise InputError(f"{self.users} users cannot make this load; give more")
            workload = dataclasses.replace(workload, think_s=think_s)
        load = self._load(workload, self.shape, peak_rps, Random(f"load {seed}"))
        others = []
        for number, other in enumerate(self.neighbours):
            other_rps = other.peak * capacity_rps(
                other.workload, other.target, slowness, True, boards
            )
            rng = Random(f"load {seed} {number}")
            others.append((other.workload, self._load(other.workload, other.shape, other_rps, rng)))
        return Plant(
            workload,
            load,
            self.open_loop,
            slowness,
            seed,
            governor,
            boards,
            others,
            self.round_robin,
        )

    def _load(self, workload: Workload, shape: str | Trace, peak_rps: float, rng: Random) -> Load:
        if isinstance(shape, Trace):
            levels = shape.counts
            step_s = shape.step_s
        else:
            levels = SHAPES[shape](self.intervals * STEPS_PER_INTERVAL, rng)
            step_s = INTERVAL_S / STEPS_PER_INTERVAL
        return Load.scaled(levels, peak_rps, step_s, workload.think_s + _idle_latency_s(workload))


def _idle_latency_s(workload: Workload) -> float:
    return workload.scaling_s + workload.fixed_s + workload.network_s


@functools.cache
def capacity_rps(
    workload: Workload,
    target: LatencyTarget,
    slowness: tuple[float, ...],
    open_loop: bool,
    boards: tuple[SimBoard, ...] = (),
) -> float:
    """Return the highest steady load that meets the target at full speed, found by bisection."""
    cycle_s = workload.think_s + _idle_latency_s(workload)

    def meets(rate_rps: float) -> bool:
        plant = Plant(
            workload, Load([rate_rps], 1.0, cycle_s), open_loop, slowness, 0, boards=boards
        )
        traffic = Traffic()
        for number in range(1, _TRIAL_SAMPLES + 1):
            reading = plant.run(_TRIAL_SAMPLE_S * number, [None] * len(slowness))
            if number > _WARM_UP_SAMPLES:
                traffic.add(reading.sample.traffic)
        return (target.latency_ms(traffic) or 0.0) <= target.target_ms

    pairs = zip(slowness, boards or [DEFAULT_BOARD] * len(slowness), strict=True)
    cores = sum(CORES / factor / board.slowness for factor, board in pairs)
    saturation_rps = cores / (workload.scaling_s + workload.fixed_s)
    low_rps = saturation_rps / 20
    high_rps = saturation_rps * (1 + target.target_ms / 1000 / cycle_s)
    if not meets(low_rps):
        raise InputError(
            f"even a light load at full speed misses a {target.statistic} of "
            f"{target.target_ms:g} ms; raise the target"
        )
    for _ in range(_BISECTIONS):
        middle_rps = (low_rps + high_rps) / 2
        if meets(middle_rps):
            low_rps = middle_rps
        else:
            high_rps = middle_rps
    return low_rps
