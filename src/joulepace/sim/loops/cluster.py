"""A cluster in simulated time, which drives the real dispatcher and selectors.

The dispatcher is one process that takes time for each message. Workers differ in speed, are
disturbed at random, and hear of everything a delay later.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

import numpy as np
from numpy.typing import NDArray

from joulepace.pool.scheduling._dispatcher import CALLER
from joulepace.pool.scheduling.autotuner import Autotuner
from joulepace.pool.scheduling.chunk_limits import ChunkLimits
from joulepace.pool.scheduling.techniques.base import Timing
from joulepace.sim.loops._call import Call


@dataclass(frozen=True)
class Costs:
    """What a transport charges."""

    # In the dispatcher: for each call, for each message in, and for each chunk out.
    call_s: float
    receive_s: float
    send_s: float
    # Each way.
    delay_s: float
    # In a worker: for a call's body and arguments, for each chunk, and for each call of the body.
    briefing_s: float
    chunk_s: float
    piece_s: float


@dataclass(frozen=True)
class SimulatedCluster:
    speeds: Sequence[float]
    costs: Costs
    # The deviation of ln(speed) from one step to the next, and of ln(delay).
    speed_noise: float = 0.0
    delay_noise: float = 0.0
    # Another program halves a worker's speed for this share of the steps, in spells of this many.
    disturbed_share: float = 0.0
    spell_steps: int = 20
    # Whether the last of the speeds is the caller's.
    with_caller: bool = False


class ClusterState:
    """The state of a cluster in one time step. Under one seed, all schedules meet the same."""

    def __init__(self, cluster: SimulatedCluster, seed: int, number: int) -> None:
        spell = Random(f"spell {seed} {number // cluster.spell_steps}")
        noise = Random(f"noise {seed} {number}")
        self.speeds = [
            speed
            * math.exp(noise.gauss(0, cluster.speed_noise))
            * (0.5 if spell.random() < cluster.disturbed_share else 1)
            for speed in cluster.speeds
        ]
        delay_s = cluster.costs.delay_s
        self.delays_s = [delay_s * noise.lognormvariate(0, cluster.delay_noise) for _ in range(61)]


class SimulatedLoop:
    def __init__(
        self, cluster: SimulatedCluster, schedule: object, seed: int, may_use_caller: bool = True
    ) -> None:
        self.scheduler = Autotuner(
            schedule, ChunkLimits(), may_use_caller, Random(f"selector {seed}")
        )
        self._cluster = cluster
        self.team = list(range(len(cluster.speeds)))
        if cluster.with_caller:
            self.team[-1] = CALLER
        self._timings: Sequence[Timing] = ()

    def busy_s(self) -> dict[int, float]:
        """Each worker's time inside the body, in the last call on workers."""
        busy_s = dict.fromkeys(self.team, 0.0)
        for timing in self._timings:
            busy_s[self.team[timing.worker]] += timing.computing_s
        return busy_s

    def run(self, step: ClusterState, costs_s: NDArray[np.float64]) -> float:
        """The seconds of one call, whose iterations take `costs_s` on a worker of speed 1."""
        cluster, before_s = self._cluster, np.append(0.0, costs_s.cumsum())
        technique = self.scheduler.choose(len(costs_s), self.team)
        if technique is None:
            # A caller that is not among the workers is as fast as the fastest of them.
            speed = step.speeds[-1] if cluster.with_caller else max(cluster.speeds)
            seconds = float(cluster.costs.piece_s + before_s[-1]) / speed
            self.scheduler.on_serial(len(costs_s), seconds, 1)
            return seconds
        dispatcher = self.scheduler.dispatcher(technique, self.team, 0.0)
        seconds, away_s = Call(cluster.costs, step.speeds, before_s, step.delays_s).run(dispatcher)
        self.scheduler.on_parallel(dispatcher, seconds, away_s)
        self._timings = dispatcher.timings
        return seconds
