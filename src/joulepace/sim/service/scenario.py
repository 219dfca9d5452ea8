"""What to simulate: a service, its load, and what happens to it on the way."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Literal

from joulepace.common.errors import InputError
from joulepace.controller.governor.policies.parameters import LearningSettings
from joulepace.controller.governor.traffic import LatencyTarget, Traffic
from joulepace.sim.load import SHAPES, STEPS_PER_INTERVAL, Load
from joulepace.sim.service._engine import CORES
from joulepace.sim.service.plant import Plant
from joulepace.sim.service.workloads import Workload
from joulepace.sim.trace import Trace

INTERVAL_S = 20.0

# Each happens halfway: requests cost 30% more, a node is lost, or the target is cut by 30%.
Event = Literal["deploy", "node-loss", "target-cut"]
Parking = Literal["idle", "power-off"]


@dataclass(frozen=True)
class Scenario:
    workload: Workload
    objective: LatencyTarget
    # The name of a generated shape, or a trace.
    shape: str | Trace
    intervals: int
    nodes: int = 4
    open_loop: bool = False
    # As a share of what the cluster can serve within the target at full speed.
    peak: float = 0.8
    # The users at the peak. They then think for as long as makes the same request rate.
    users: int | None = None
    event: Event | None = None
    parking: Parking | None = None
    guard: bool = False
    learning: LearningSettings = field(default_factory=LearningSettings)
    # Times the workload's costs, for each node in turn.
    slowness: Sequence[float] = (1.0,)

    def plant(self, seed: int, governor: str | None = None) -> Plant:
        workload = self.workload
        # With that many users, it hardly matters that each waits for an answer.
        open_loop = self.open_loop or self.users is not None
        slowness = tuple(self.slowness[node % len(self.slowness)] for node in range(self.nodes))
        peak_rps = self.peak * capacity_rps(workload, self.objective, slowness, open_loop)
        if self.users is not None:
            think_s = self.users / peak_rps - _idle_latency_s(workload)
            if think_s <= 0:
                raise InputError(f"{self.users} users cannot make this load; give more")
            workload = dataclasses.replace(workload, think_s=think_s)
        if isinstance(self.shape, Trace):
            shape, step_s = self.shape.counts, self.shape.step_s
        else:
            shape = SHAPES[self.shape](self.intervals * STEPS_PER_INTERVAL, Random(f"load {seed}"))
            step_s = INTERVAL_S / STEPS_PER_INTERVAL
        load = Load.scaled(shape, peak_rps, step_s, workload.think_s + _idle_latency_s(workload))
        return _plant(workload, load, self.open_loop, slowness, seed, governor)


def _idle_latency_s(workload: Workload) -> float:
    return workload.scaling_s + workload.fixed_s + workload.network_s


def _plant(
    workload: Workload,
    load: Load,
    open_loop: bool,
    slowness: Sequence[float],
    seed: int,
    governor: str | None = None,
) -> Plant:
    plant = Plant(workload, load, open_loop, len(slowness), seed, governor)
    for node, each in zip(plant.nodes, slowness, strict=True):
        node.slowness = each
    return plant


@functools.cache
def capacity_rps(
    workload: Workload, objective: LatencyTarget, slowness: tuple[float, ...], open_loop: bool
) -> float:
    """The highest steady load that meets the target at full speed, found by bisection."""
    cycle_s = workload.think_s + _idle_latency_s(workload)

    def meets(rate_rps: float) -> bool:
        plant = _plant(workload, Load([rate_rps], 1.0, cycle_s), open_loop, slowness, seed=0)
        traffic = Traffic()
        for step in range(1, 121):
            reading = plant.run(2.0 * step, [None] * len(slowness))
            # The boards warm up first.
            if step > 20:
                traffic.add(reading.sample.traffic)
        return (objective.latency_ms(traffic) or 0.0) <= objective.target_ms

    raw_rps = sum(CORES / each for each in slowness) / (workload.scaling_s + workload.fixed_s)
    low_rps, high_rps = raw_rps / 20, raw_rps * (1 + objective.target_ms / 1000 / cycle_s)
    if not meets(low_rps):
        raise InputError(
            f"even a light load at full speed misses a {objective.statistic} of "
            f"{objective.target_ms:g} ms; raise the target"
        )
    for _ in range(9):
        middle_rps = (low_rps + high_rps) / 2
        low_rps, high_rps = (middle_rps, high_rps) if meets(middle_rps) else (low_rps, middle_rps)
    return low_rps
