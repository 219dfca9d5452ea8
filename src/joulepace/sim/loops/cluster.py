"""A cluster in simulated time, which drives the real dispatcher and selectors.

The dispatcher is one process that takes time for each message. Workers differ in speed, are
disturbed at random, and hear of everything a delay later.
"""

import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from random import Random

import numpy as np
from numpy.typing import NDArray

from joulepace.learning.profiles import LoopProfile
from joulepace.pool.energy.manager import EnergyManager
from joulepace.pool.energy.usage import EnergyUsage
from joulepace.pool.scheduling._autotuner import Autotuner
from joulepace.pool.scheduling._dispatcher import CALLER
from joulepace.pool.scheduling._observer import CallRecord
from joulepace.pool.scheduling.chunk_limits import ChunkLimits
from joulepace.pool.stats import LoopStats, StatsRecorder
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
    """Runs the calls of one loop on a simulated cluster, with the real autotuner and dispatcher."""

    def __init__(
        self,
        cluster: SimulatedCluster,
        schedule: object,
        seed: int,
        may_use_caller: bool = True,
        *,
        saved_profiles: Sequence[LoopProfile] = (),
        energy_manager: EnergyManager | None = None,
    ) -> None:
        self.autotuner = Autotuner(
            schedule,
            ChunkLimits(),
            may_use_caller,
            Random(f"selector {seed}"),
            has_deadline=energy_manager is not None and energy_manager.has_deadline,
            load_profiles=lambda: saved_profiles,
        )
        energy = energy_manager.observe_loop(self.autotuner.rescale) if energy_manager else None
        self._recorder = StatsRecorder(
            "simulated", self.autotuner.schedule_name, energy.usage if energy else EnergyUsage
        )
        self._observers = [self._recorder.observer, *(energy.observers if energy else ())]
        self._cluster = cluster
        self._all_workers = list(range(len(cluster.speeds)))
        if cluster.with_caller:
            self._all_workers[-1] = CALLER
        # These are the workers that get chunks.
        self.workers = self._all_workers

    @property
    def stats(self) -> LoopStats:
        """The statistics of the calls so far."""
        return self._recorder.stats()

    def set_idle_workers(self, workers: Collection[Hashable]) -> None:
        """Leave these workers without chunks from now on."""
        self.workers = [worker for worker in self._all_workers if worker not in workers]

    def run(self, step: ClusterState, costs_s: NDArray[np.float64]) -> CallRecord:
        """Run one call, whose iterations take `costs_s` on a worker of speed 1."""
        call = self._run(step, costs_s)
        for observer in self._observers:
            observer.on_call_ended(call)
        return call

    def _run(self, step: ClusterState, costs_s: NDArray[np.float64]) -> CallRecord:
        cluster = self._cluster
        before_s = np.append(0.0, costs_s.cumsum())
        technique = self.autotuner.choose(len(costs_s), self.workers)
        if technique is None:
            # A caller that is not among the workers is as fast as the fastest of them.
            speed = step.speeds[-1] if cluster.with_caller else max(cluster.speeds)
            seconds = float(cluster.costs.piece_s + before_s[-1]) / speed
            return self.autotuner.on_serial(len(costs_s), seconds, 1)
        dispatcher = self.autotuner.dispatcher(technique, self.workers, 0.0)
        seconds, away_s = Call(cluster.costs, step.speeds, before_s, step.delays_s).run(dispatcher)
        return self.autotuner.on_parallel(dispatcher, seconds, away_s)
