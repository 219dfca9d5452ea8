"""Simulates a cluster of workers for the real dispatcher and selectors.

The dispatcher is one process that takes time for each message. Workers differ in speed, are
disturbed at random, and exchange messages with it after a delay.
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
from joulepace.sim.loops._call import SimulatedCall


@dataclass(frozen=True)
class TransportCosts:
    """Holds the times that a back end adds to the work of a loop."""

    # The dispatcher takes these for each call, each message it receives, and each chunk it sends.
    call_s: float
    receive_s: float
    send_s: float
    # A message takes this long in either direction.
    delay_s: float
    # A worker of speed 1 takes these to unpack a call's body and arguments, to handle each chunk,
    # and to enter the body for each piece.
    setup_s: float
    chunk_s: float
    piece_s: float


@dataclass(frozen=True)
class SimulatedCluster:
    """Describes the workers of a simulated cluster, their links, and how both vary."""

    speeds: Sequence[float]
    costs: TransportCosts
    # These are the standard deviations of ln(speed) between steps, and of ln(delay).
    speed_noise: float = 0.0
    delay_noise: float = 0.0
    # Another program halves a worker's speed for this share of the steps, in blocks of this many.
    disturbed_share: float = 0.0
    disturbance_steps: int = 20
    # If this is true, the caller computes, and the last of the speeds is its own.
    with_caller: bool = False


class ClusterState:
    """Holds the workers' speeds and the messages' delays during one step.

    They depend only on the seed and the step's number, so all schedules meet the same noise.
    """

    def __init__(self, cluster: SimulatedCluster, seed: int, step: int) -> None:
        disturbance = Random(f"spell {seed} {step // cluster.disturbance_steps}")
        noise = Random(f"noise {seed} {step}")
        self.speeds = [
            speed
            * math.exp(noise.gauss(0, cluster.speed_noise))
            * (0.5 if disturbance.random() < cluster.disturbed_share else 1)
            for speed in cluster.speeds
        ]
        delay_s = cluster.costs.delay_s
        # Messages take these in rotation.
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
        """Return the statistics of the calls so far."""
        return self._recorder.stats()

    def set_idle_workers(self, workers: Collection[Hashable]) -> None:
        """Leave these workers without chunks from now on."""
        self.workers = [worker for worker in self._all_workers if worker not in workers]

    def run(self, state: ClusterState, costs_s: NDArray[np.float64]) -> CallRecord:
        """Run one call, whose iterations take `costs_s` on a worker of speed 1."""
        call = self._run(state, costs_s)
        for observer in self._observers:
            observer.on_call_ended(call)
        return call

    def _run(self, state: ClusterState, costs_s: NDArray[np.float64]) -> CallRecord:
        cluster = self._cluster
        cumulative_s = np.append(0.0, costs_s.cumsum())
        technique = self.autotuner.choose(len(costs_s), self.workers)
        if technique is None:
            # A caller that is not among the workers is as fast as the fastest of them.
            speed = state.speeds[-1] if cluster.with_caller else max(cluster.speeds)
            seconds = float(cluster.costs.piece_s + cumulative_s[-1]) / speed
            return self.autotuner.on_serial(len(costs_s), seconds, 1)
        dispatcher = self.autotuner.dispatcher(technique, self.workers, 0.0)
        call = SimulatedCall(cluster.costs, state.speeds, cumulative_s, state.delays_s)
        seconds, away_s = call.run(dispatcher)
        return self.autotuner.on_parallel(dispatcher, seconds, away_s)
