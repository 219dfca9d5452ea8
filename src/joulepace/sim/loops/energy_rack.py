"""Simulates a rack of calibrated XU3s, on which the real energy manager meters and steers a loop.

The manager sees only what it would see live: times, and readings from slow and noisy sensors.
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
CORES_PER_KIND = 4
CORES_PER_BOARD = 2 * CORES_PER_KIND
# These are the indices of the two kinds of core.
BIG = 0
LITTLE = 1
# The INA231 sensors refresh this often under the XU3's device tree.
REFRESH_S = 0.264

# The remaining figures are assumed, and were not measured.
# These are the relative standard deviations of a reading, and of a board's power about the model's.
SENSOR_STDDEV = 0.01
BOARD_STDDEV = 0.03
# New frequencies take effect this long after the frequency controller has chosen them.
SWITCH_DELAY_S = 0.005
# A core that waits for memory draws this share of the power of one that computes.
STALLED_POWER_SHARE = 0.6
# Memory is slower by this share while both kinds of core work at their top frequencies.
MEMORY_CONTENTION = 0.2
# The little cores execute in order, so a wait for memory costs them more than the big ones.
STALL_FACTORS = (1.0, 1.5)


@dataclass(frozen=True)
class LoopWorkload:
    """Describes the work of a program that calls one loop once in each step."""

    # This has the time of each iteration on a big core at its top frequency.
    costs_s: NDArray[np.float64]
    # This share of that time is spent waiting for memory.
    memory_share: float = 0.0


class FixedFrequencies(NamedTuple):
    """Holds frequencies that every board keeps, as a baseline for the frequency controller."""

    big_khz: int
    # With None, the little cores get no chunks, and idle at their lowest frequency.
    little_khz: int | None


class StepCost(NamedTuple):
    """Holds the true time and energy of one step."""

    seconds: float
    # This is the energy of the whole boards. Under a deadline, it runs to the end of the period.
    energy_j: float


class _CoreBehaviour(NamedTuple):
    """Says how one kind of core runs a workload at some frequency."""

    # This is the time of an iteration, over that on a big core at its top frequency.
    slowdown: float
    # This is the load for the power model while the core is busy. Stalls keep it below 1.
    activity: float


class _Sensor:
    """Models a board's power sensor together with the agent that reads it.

    The sensor shows the mean power during its last refresh, and the agent reports the mean of that.
    """

    def __init__(self, name: str, rng: Random) -> None:
        self._name = name
        self._rng = rng
        self._refresh_due_s = rng.uniform(0, REFRESH_S)
        self._report_due_s = rng.uniform(0, STEERED_REPORT_S)
        self._now_s = 0.0
        # These are the true energy since the last refresh, and that shown since the last report.
        self._true_j = 0.0
        self._shown_j = 0.0
        self._shown_w: float | None = None

    def advance(self, until_s: float, power_w: float, leased: bool) -> list[tuple[float, Reading]]:
        """Let time pass at a constant power, and return the readings, each with its time."""
        readings = []
        while self._now_s < until_s:
            next_s = min(until_s, self._refresh_due_s, self._report_due_s)
            self._true_j += power_w * (next_s - self._now_s)
            self._shown_j += (self._shown_w or power_w) * (next_s - self._now_s)
            self._now_s = next_s
            if next_s == self._refresh_due_s:
                mean_w = self._true_j / min(REFRESH_S, next_s)
                self._shown_w = mean_w * self._rng.gauss(1, SENSOR_STDDEV)
                self._true_j = 0.0
                self._refresh_due_s += REFRESH_S
            if next_s == self._report_due_s:
                span_s = min(STEERED_REPORT_S, next_s)
                reading = Reading(self._name, self._shown_j / span_s, span_s, REFRESH_S, leased)
                readings.append((next_s, reading))
                self._shown_j = 0.0
                self._report_due_s = next_s + STEERED_REPORT_S
        return readings


class SimulatedRack:
    """Plays the boards, their agents and the program for an `EnergyManager`, in simulated time.

    It knows the true energy of each step, so an objective can be judged against fixed frequencies.
    """

    def __init__(
        self,
        cluster: SimulatedCluster,
        seed: int,
        objective: Objective,
        schedule: object,
        fixed: FixedFrequencies | None = None,
    ) -> None:
        """Take a `cluster` with eight workers for each board, the big first, at speeds near 1.

        With `fixed` frequencies nothing is steered, but a deadline still sets the steps' period.
        """
        self.now_s = 0.0
        # This is the true energy of the rails that have sensors, which leaves out the base load.
        self.metered_j = 0.0
        self._cluster = cluster
        self._seed = seed
        self._objective = objective
        self._spec = board_configs.load(BOARD)
        self._kinds = sorted(self._spec.cluster, key=lambda kind: -kind.capacity)
        self._top_khz = tuple(1000 * kind.freqs_mhz[-1] for kind in self._kinds)
        self._names = [f"xu3-{board}" for board in range(len(cluster.speeds) // CORES_PER_BOARD)]
        self._power_factors = [Random(name).gauss(1, BOARD_STDDEV) for name in self._names]
        self._sensors = [_Sensor(name, Random(f"{name} {seed}")) for name in self._names]
        # These are the frequencies in effect, and the changes to come with their times.
        self._applied_khz: dict[str, tuple[int, ...]] = {}
        self._pending_switches: deque[tuple[float, dict[str, tuple[int, ...]]]] = deque()
        self._step_count = 0
        self._last_step_s = math.inf
        self.manager = EnergyManager(
            Objective() if fixed else objective, self, lambda: self.now_s, self._on_new_freqs
        )
        self.loop = SimulatedLoop(
            cluster, schedule, seed, may_use_caller=False, energy_manager=self.manager
        )
        self.nodes = tuple(self._describe_node(name) for name in self._names)
        self.manager.on_message(LentNodes(self.nodes))
        if fixed:
            self._apply_fixed(fixed)

    # The next two methods make it the manager's `WorkerPlacement`.

    def worker_slots(self) -> dict[Hashable, WorkerSlot]:
        return {
            worker: (self._names[_board_of(worker)], worker % CORES_PER_BOARD)
            for worker in range(len(self._cluster.speeds))
        }

    def set_idle_workers(self, labels: Collection[Hashable]) -> None:
        self.loop.set_idle_workers(labels)

    def step(self, workload: LoopWorkload) -> StepCost:
        """Run one step. Under a deadline, the program then waits for the end of the period."""
        controller = self.manager.frequency_controller
        if controller:
            controller.begin_step(self.now_s)
        # The step's own length is not known yet, so that of the last one stands in for it.
        freqs_khz = self._switch_during(self._last_step_s)
        cores = [self._core_behaviours(workload, board_khz) for board_khz in freqs_khz]
        speeds = [
            speed / cores[_board_of(worker)][_kind_of(worker)].slowdown
            for worker, speed in enumerate(self._cluster.speeds)
        ]
        state = ClusterState(replace(self._cluster, speeds=speeds), self._seed, self._step_count)
        call = self.loop.run(state, workload.costs_s)
        self._last_step_s = call.seconds
        self._step_count += 1
        loads = [[0.0, 0.0] for _ in self._names]
        for worker, busy_s in call.busy_s().items():
            assert isinstance(worker, int)
            board = _board_of(worker)
            kind = _kind_of(worker)
            loads[board][kind] += (
                busy_s / call.seconds / CORES_PER_KIND * cores[board][kind].activity
            )
        energy_j = self._advance(call.seconds, freqs_khz, loads)
        if controller:
            controller.end_step(self.now_s)
        if (idle_s := (self._objective.deadline_s or 0.0) - call.seconds) > 0:
            energy_j += self.idle(idle_s)
        return StepCost(call.seconds, energy_j)

    def idle(self, seconds: float) -> float:
        """Let time pass without work, and return the joules of the whole boards."""
        freqs_khz = self._switch_during(seconds or self._last_step_s)
        return self._advance(seconds, freqs_khz, [[0.0, 0.0]] * len(self._names))

    def _describe_node(self, name: str) -> LentNode:
        kinds = tuple(
            CoreKind(
                kind.name, (index,), CORES_PER_KIND, tuple(1000 * mhz for mhz in kind.freqs_mhz)
            )
            for index, kind in enumerate(self._kinds)
        )
        worker_kinds = (BIG,) * CORES_PER_KIND + (LITTLE,) * CORES_PER_KIND
        hardware = Hardware(kinds, worker_kinds, self._spec.base_w)
        return LentNode(name, self._spec.name, "modelled", hardware)

    def _apply_fixed(self, fixed: FixedFrequencies) -> None:
        little_khz = fixed.little_khz or 1000 * self._kinds[LITTLE].freqs_mhz[0]
        self._applied_khz = dict.fromkeys(self._names, (fixed.big_khz, little_khz))
        if fixed.little_khz is None:
            self.set_idle_workers(
                [worker for worker in self.loop.workers if _kind_of(worker) == LITTLE]
            )

    def _on_new_freqs(self) -> None:
        self._pending_switches.append((self.now_s + SWITCH_DELAY_S, self.manager.freqs_khz()))

    def _switch_during(self, span_s: float) -> list[NDArray[np.float64]]:
        """Apply the changes due in a span from now, and return each board's mean frequencies."""
        old_khz = self._board_freqs_khz()
        old_share = 0.0
        while self._pending_switches and self._pending_switches[0][0] < self.now_s + span_s:
            due_s, self._applied_khz = self._pending_switches.popleft()
            old_share = max(0.0, due_s - self.now_s) / span_s
        return list(old_share * old_khz + (1 - old_share) * self._board_freqs_khz())

    def _board_freqs_khz(self) -> NDArray[np.float64]:
        return np.array([self._applied_khz.get(name, self._top_khz) for name in self._names])

    def _core_behaviours(
        self, workload: LoopWorkload, freqs_khz: NDArray[np.float64]
    ) -> list[_CoreBehaviour]:
        """Return how each kind of core runs the workload on a board at these frequencies."""
        top_rate = self._kinds[BIG].capacity * self._top_khz[BIG]
        rates = [
            kind.capacity * khz / top_rate for kind, khz in zip(self._kinds, freqs_khz, strict=True)
        ]
        # At the top frequencies the rates sum to about 1.37, so this factor is then about 1.
        contention = (1 + MEMORY_CONTENTION * (sum(rates) / 1.37) ** 2) / (1 + MEMORY_CONTENTION)
        behaviours = []
        for rate, stall_factor in zip(rates, STALL_FACTORS, strict=True):
            stall = workload.memory_share * contention * stall_factor
            slowdown = (1 - workload.memory_share) / rate + stall
            activity = 1 - (1 - STALLED_POWER_SHARE) * stall / slowdown
            behaviours.append(_CoreBehaviour(float(slowdown), float(activity)))
        return behaviours

    def _advance(
        self, seconds: float, freqs_khz: Sequence[NDArray[np.float64]], loads: Sequence[list[float]]
    ) -> float:
        """Let time pass, give the manager its readings, and return the whole boards' joules."""
        until_s = self.now_s + seconds
        readings = []
        metered_w = 0.0
        for board, name in enumerate(self._names):
            kinds = zip(self._kinds, freqs_khz[board].tolist(), loads[board], strict=True)
            cores_w = sum(cluster_power_w(kind, khz, load) for kind, khz, load in kinds)
            rails_w = self._power_factors[board] * cores_w + sum(
                self._spec.constant_rails_w.values()
            )
            metered_w += rails_w
            readings += self._sensors[board].advance(until_s, rails_w, name in self._applied_khz)
        for time_s, reading in sorted(readings, key=lambda timed: timed[0]):
            self.now_s = time_s
            self.manager.on_message(Readings((reading,)))
        self.now_s = until_s
        self.metered_j += metered_w * seconds
        return (metered_w + self._spec.base_w * len(self._names)) * seconds


def _board_of(worker: int) -> int:
    return worker // CORES_PER_BOARD


def _kind_of(worker: int) -> int:
    return worker % CORES_PER_BOARD // CORES_PER_KIND
