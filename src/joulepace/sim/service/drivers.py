"""What sets the frequency in a simulation: the controller's own cycle, the kernel, or hindsight."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random

from joulepace.controller.governor.cycle import SAMPLES_PER_INTERVAL, ControlCycle
from joulepace.controller.governor.parking import (
    Admin,
    Command,
    Parker,
    ParkingSettings,
    ServerState,
)
from joulepace.controller.governor.policies.base import Policy, PolicyConfig
from joulepace.controller.governor.traffic import LatencyTarget, Sample, Traffic
from joulepace.sim.service.plant import ACTIONS_KHZ, BOOT_S, FREQS_KHZ, NodeReading, Plant
from joulepace.sim.service.scenario import INTERVAL_S, Scenario

SAMPLE_S = INTERVAL_S / SAMPLES_PER_INTERVAL

PolicyMaker = Callable[[PolicyConfig, Random], Policy]


@dataclass
class DriverTotals:
    """One interval, as it truly was."""

    traffic: Traffic = field(default_factory=Traffic)
    energy_j: float = 0.0
    rail_energy_j: float = 0.0
    switches: float = 0.0

    def add(self, reading: NodeReading) -> None:
        self.traffic.add(reading.sample.traffic)
        self.energy_j += reading.energy.boards_j
        self.rail_energy_j += reading.energy.rails_j
        self.switches += reading.switches


class Driver:
    """As it stands, it sets nothing: the nodes run at their top, or under the kernel's governor."""

    def __init__(self, plant: Plant, objective: LatencyTarget) -> None:
        self.plant = plant
        self.objective = objective

    def retarget(self, objective: LatencyTarget) -> None:
        self.objective = objective

    def run_interval(self) -> DriverTotals:
        return self._run_at(None)

    def _run_at(self, freq_khz: int | None) -> DriverTotals:
        tally, plant = DriverTotals(), self.plant
        for _ in range(SAMPLES_PER_INTERVAL):
            tally.add(plant.run(plant.now_s + SAMPLE_S, [freq_khz] * len(plant.nodes)))
        return tally


class Oracle(Driver):
    """Tries each interval at every frequency, and keeps the cheapest that meets the target."""

    def run_interval(self) -> DriverTotals:
        start = self.plant.snapshot()
        best = None
        for freq_khz in ACTIONS_KHZ:
            self.plant.restore(start)
            tally = self._run_at(freq_khz)
            if best and tally.energy_j >= best[0].energy_j:
                # Energy is convex in frequency, so it only rises from here.
                break
            if (self.objective.latency_ms(tally.traffic) or 0) <= self.objective.target_ms:
                best = tally, self.plant.snapshot()
        if best is None:
            return tally
        self.plant.restore(best[1])
        return best[0]


class Controlled(Driver):
    def __init__(self, plant: Plant, scenario: Scenario, make: PolicyMaker, rng: Random) -> None:
        super().__init__(plant, scenario.objective)
        self._make = make
        self._rng = rng
        self._task = PolicyConfig(
            scenario.objective,
            ACTIONS_KHZ,
            scenario.learning,
            signal="requests" if scenario.open_loop else "connections",
            guard=scenario.guard,
        )
        self._cycle = ControlCycle(make(self._task, rng), INTERVAL_S)
        self._parker = None
        if scenario.parking and self._cycle.policy.can_park:
            switch = ("simulated",) if scenario.parking == "power-off" else None
            settings = ParkingSettings(power_off=switch, wake=switch)
            self._parker = Parker(settings, [node.name for node in plant.nodes], INTERVAL_S)
        self._admin: dict[str, Admin] = {node.name: "ready" for node in plant.nodes}
        # The controller has been running, so its first interval starts with the load.
        for now_s in (-SAMPLE_S, 0.0):
            self._cycle.on_sample(Sample(0, 0, 0, Traffic()), [], now_s)

    def retarget(self, objective: LatencyTarget) -> None:
        """As a reload does: a Q-table starts afresh, and a model is kept."""
        super().retarget(objective)
        self._task = dataclasses.replace(self._task, objective=objective)
        policy = self._make(self._task, self._rng)
        if memory := self._cycle.policy.memory():
            policy.recall(memory)
        self._cycle.replace_policy(policy)

    def run_interval(self) -> DriverTotals:
        tally, plant, cycle, parker = DriverTotals(), self.plant, self._cycle, self._parker
        for _ in range(SAMPLES_PER_INTERVAL):
            freqs_khz = [
                FREQS_KHZ[0] if parker and parker.is_parked(node.name) else cycle.freq_khz
                for node in plant.nodes
            ]
            reading = plant.run(plant.now_s + SAMPLE_S, freqs_khz)
            tally.add(reading)
            views = [
                dataclasses.replace(view, serving=False)
                if parker and view.name in parker.phases
                else view
                for view in reading.nodes
            ]
            cycle.on_sample(reading.sample, views, plant.now_s)
            if parker:
                policy = cycle.policy if cycle.is_calm else None
                online = {view.name: view.power_w for view in views}
                for command in parker.on_sample(policy, self._servers(), online, plant.now_s):
                    self._obey(command)
        return tally

    def _servers(self) -> dict[str, ServerState]:
        return {
            node.name: ServerState(
                self._admin[node.name], node.up_at_s <= self.plant.now_s, node.in_flight
            )
            for node in self.plant.nodes
        }

    def _obey(self, command: Command) -> None:
        node = next(each for each in self.plant.nodes if each.name == command.node)
        if command.verb == "power-off":
            node.up_at_s = math.inf
        elif command.verb == "wake":
            node.up_at_s = min(node.up_at_s, math.inf if node.lost else self.plant.now_s + BOOT_S)
        else:
            self._admin[node.name] = "ready" if command.verb == "ready-when-up" else command.verb
            node.serving = self._admin[node.name] == "ready"
