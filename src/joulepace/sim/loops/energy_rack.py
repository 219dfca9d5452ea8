"""A rack of calibrated XU3s in simulated time, on which a real steward meters and steers a loop.

The steward sees what it would see live: times, and reports of slow and noisy sensors.
"""

import math
from collections import deque
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from joulepace import board_configs
from joulepace.hal.power_model import cluster_power_w
from joulepace.pool.energy.manager import EnergyManager
from joulepace.pool.energy.objective import Objective
from joulepace.sim.loops.cluster import ClusterState, SimulatedCluster, SimulatedLoop
from joulepace.wire.node_info import CoreKind, Hardware, LentNode, Reading, WorkerSlot
from joulepace.wire.pool_messages import STEERED_REPORT_S, LentNodes, Readings

BOARD = "odroid-xu3"
CORES = 4
# The INA231's pace under the XU3's device tree.
REFRESH_S = 0.264
# Assumed: the deviation of a reading, and of a board's power from the model's.
SENSOR_NOISE = 0.01
BOARD_SPREAD = 0.03
# Assumed: from a pilot's decision to the new clock.
ORDER_S = 0.005
# Assumed: what a core that waits for memory draws, over one that computes.
STALLED_POWER = 0.6
# Assumed: how much longer memory takes while both clusters work at their top.
CONTENTION = 0.2


@dataclass(frozen=True)
class Program:
    """One loop, called once in each step."""

    # Of each iteration, on a big core at its top.
    costs_s: NDArray[np.float64]
    # The part of that which is spent waiting for memory.
    memory_share: float = 0.0


class Fixed(NamedTuple):
    """A setting by hand."""

    big_khz: int
    # None: the little cores get no work, and idle at their lowest frequency.
    little_khz: int | None


class Outcome(NamedTuple):
    seconds: float
    # Of whole boards. Under a deadline, until the end of the period.
    energy_j: float


class _Sensor:
    """It shows the mean power during its last refresh, and an agent reports the mean of that."""

    def __init__(self, name: str, rng: Random) -> None:
        self._name, self._rng = name, rng
        self._refresh_due_s = rng.uniform(0, REFRESH_S)
        self._report_due_s = rng.uniform(0, STEERED_REPORT_S)
        self._now_s = self._true_j = self._shown_j = 0.0
        self._shown_w: float | None = None

    def run(self, until_s: float, power_w: float, leased: bool) -> list[tuple[float, Reading]]:
        reports = []
        while self._now_s < until_s:
            next_s = min(until_s, self._refresh_due_s, self._report_due_s)
            self._true_j += power_w * (next_s - self._now_s)
            self._shown_j += (self._shown_w or power_w) * (next_s - self._now_s)
            self._now_s = next_s
            if next_s == self._refresh_due_s:
                mean_w = self._true_j / min(REFRESH_S, next_s)
                self._shown_w, self._true_j = mean_w * self._rng.gauss(1, SENSOR_NOISE), 0.0
                self._refresh_due_s += REFRESH_S
            if next_s == self._report_due_s:
                span_s = min(STEERED_REPORT_S, next_s)
                reading = Reading(self._name, self._shown_j / span_s, span_s, REFRESH_S, leased)
                reports.append((next_s, reading))
                self._shown_j, self._report_due_s = 0.0, next_s + STEERED_REPORT_S
        return reports


class Rack:
    def __init__(
        self,
        cluster: SimulatedCluster,
        seed: int,
        goal: Objective,
        schedule: object,
        fixed: Fixed | None = None,
    ) -> None:
        """`cluster` has eight workers for each board, the big cores first, with speeds near 1.

        Under an objective other than time, and without `fixed`, a pilot steers.
        """
        self.now_s = self.sensed_j = 0.0
        self._spec = spec = board_configs.load(BOARD)
        self._kinds = sorted(spec.cluster, key=lambda each: -each.capacity)
        self._cluster, self._seed, self._goal, self._steps = cluster, seed, goal, 0
        self.names = [f"xu3-{at}" for at in range(len(cluster.speeds) // (2 * CORES))]
        self._power_factors = [Random(name).gauss(1, BOARD_SPREAD) for name in self.names]
        self._sensors = [_Sensor(name, Random(f"{name} {seed}")) for name in self.names]
        self._top_khz = tuple(1000 * each.freqs_mhz[-1] for each in self._kinds)
        self._orders: deque[tuple[float, dict[str, tuple[int, ...]]]] = deque()
        self._ordered_khz: dict[str, tuple[int, ...]] = {}
        self._last_s = math.inf
        objective = Objective() if fixed else goal
        self.manager = EnergyManager(objective, self, lambda: self.now_s, self._take_order)
        self.loop = SimulatedLoop(
            cluster, schedule, seed, may_use_caller=False, energy_manager=self.manager
        )
        self.nodes = tuple(self._node(name) for name in self.names)
        self.manager.on_message(LentNodes(self.nodes))
        if fixed:
            little_khz = fixed.little_khz or 1000 * self._kinds[1].freqs_mhz[0]
            self._ordered_khz = dict.fromkeys(self.names, (fixed.big_khz, little_khz))
            if fixed.little_khz is None:
                self.set_idle_workers([worker for worker in self.loop.workers if _kind_of(worker)])

    def worker_slots(self) -> dict[Hashable, WorkerSlot]:
        workers = range(len(self._cluster.speeds))
        return {each: (self.names[each // (2 * CORES)], each % (2 * CORES)) for each in workers}

    def set_idle_workers(self, labels: Collection[Hashable]) -> None:
        self.loop.set_idle_workers(labels)

    def step(self, program: Program) -> Outcome:
        """Under a deadline, the program then waits for the end of the period."""
        pilot, began_s = self.manager.frequency_controller, self.now_s
        if pilot:
            pilot.begin_step(began_s)
        freqs_khz = self._freqs_khz()
        paces = [self._paces(program, each) for each in freqs_khz]
        speeds = [
            speed / paces[worker // (2 * CORES)][_kind_of(worker)][0]
            for worker, speed in enumerate(self._cluster.speeds)
        ]
        state = ClusterState(replace(self._cluster, speeds=speeds), self._seed, self._steps)
        call = self.loop.run(state, program.costs_s)
        self._last_s = seconds = call.seconds
        self._steps += 1
        loads = [[0.0, 0.0] for _ in self.names]
        for worker, busy_s in call.busy_s().items():
            assert isinstance(worker, int)
            board, kind = worker // (2 * CORES), _kind_of(worker)
            loads[board][kind] += busy_s / seconds / CORES * paces[board][kind][1]
        energy_j = self._pass(seconds, freqs_khz, loads)
        if pilot:
            pilot.end_step(self.now_s)
        if (idle_s := (self._goal.deadline_s or 0.0) - seconds) > 0:
            energy_j += self.idle(idle_s)
        return Outcome(seconds, energy_j)

    def idle(self, seconds: float) -> float:
        return self._pass(seconds, self._freqs_khz(seconds), [[0.0, 0.0]] * len(self.names))

    def _node(self, name: str) -> LentNode:
        kinds = tuple(
            CoreKind(each.name, (at,), CORES, tuple(1000 * mhz for mhz in each.freqs_mhz))
            for at, each in enumerate(self._kinds)
        )
        hardware = Hardware(kinds, (0,) * CORES + (1,) * CORES, self._spec.base_w)
        return LentNode(name, self._spec.name, "modelled", hardware)

    def _take_order(self) -> None:
        self._orders.append((self.now_s + ORDER_S, self.manager.freqs_khz()))

    def _freqs_khz(self, span_s: float | None = None) -> list[NDArray[np.float64]]:
        """The mean for each board, in a span that starts now and is by default a step."""

        def listed() -> NDArray[np.float64]:
            return np.array([self._ordered_khz.get(name, self._top_khz) for name in self.names])

        span_s, before, share = span_s or self._last_s, listed(), 0.0
        while self._orders and self._orders[0][0] < self.now_s + span_s:
            due_s, self._ordered_khz = self._orders.popleft()
            share = max(0.0, due_s - self.now_s) / span_s
        return list(share * before + (1 - share) * listed())

    def _paces(self, program: Program, freqs_khz: NDArray[np.float64]) -> list[tuple[float, float]]:
        """For each kind of core: its time for an iteration, and its power while it is busy."""
        big = self._kinds[0].capacity * self._top_khz[0]
        rates = [
            kind.capacity * khz / big for kind, khz in zip(self._kinds, freqs_khz, strict=True)
        ]
        crowding = (1 + CONTENTION * (sum(rates) / 1.37) ** 2) / (1 + CONTENTION)
        # The little cores run in order, so they hide less of a wait.
        stalls = [program.memory_share * crowding * factor for factor in (1.0, 1.5)]
        times = [
            (1 - program.memory_share) / rate + stall
            for rate, stall in zip(rates, stalls, strict=True)
        ]
        return [
            (float(time), float(1 - (1 - STALLED_POWER) * stall / time))
            for time, stall in zip(times, stalls, strict=True)
        ]

    def _pass(
        self, seconds: float, freqs_khz: Sequence[NDArray[np.float64]], loads: Sequence[list[float]]
    ) -> float:
        """Let time go by, and return the joules."""
        until_s, reports, total_w = self.now_s + seconds, [], 0.0
        for at, name in enumerate(self.names):
            clusters = zip(self._kinds, freqs_khz[at].tolist(), loads[at], strict=True)
            rails_w = self._power_factors[at] * sum(cluster_power_w(*each) for each in clusters)
            rails_w += sum(self._spec.constant_rails_w.values())
            total_w += rails_w
            reports += self._sensors[at].run(until_s, rails_w, name in self._ordered_khz)
        for self.now_s, reading in sorted(reports, key=lambda each: each[0]):
            self.manager.on_message(Readings((reading,)))
        self.now_s = until_s
        self.sensed_j += total_w * seconds
        return (total_w + self._spec.base_w * len(self.names)) * seconds


def _kind_of(worker: int) -> int:
    return worker // CORES % 2
