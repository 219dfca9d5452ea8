"""A driver sets a simulation's frequencies: by the kernel, by hindsight, or by a policy."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random

from joulepace.controller.governor.cycle import SAMPLES_PER_INTERVAL, ControlCycle, Interval
from joulepace.controller.governor.interval import NodeView
from joulepace.controller.governor.parking import (
    Admin,
    Command,
    Parker,
    ParkingSettings,
    ServerState,
)
from joulepace.controller.governor.policies import POLICIES
from joulepace.controller.governor.policies.base import Policy, PolicyConfig
from joulepace.controller.governor.safety_net import SafetyNet
from joulepace.controller.governor.supervisor import DEFAULT_POLICY, Supervisor
from joulepace.controller.governor.traffic import LatencyTarget, Sample, Traffic
from joulepace.controller.governor.trial import Assignment, TrialSettings
from joulepace.sim.service.plant import ACTIONS_KHZ, FREQS_KHZ, NodeSetting, Plant, PlantReading
from joulepace.sim.service.scenario import INTERVAL_S, Scenario
from joulepace.wire.speed_rule import SpeedRule

SAMPLE_S = INTERVAL_S / SAMPLES_PER_INTERVAL

PolicyFactory = Callable[[PolicyConfig, Random], Policy]


@dataclass
class DriverTotals:
    """These are the true totals of one interval, without the noise that a policy sees."""

    traffic: Traffic = field(default_factory=Traffic)
    energy_j: float = 0.0
    rail_energy_j: float = 0.0
    switches: float = 0.0

    def add(self, reading: PlantReading) -> None:
        self.traffic.add(reading.sample.traffic)
        self.energy_j += reading.energy.boards_j
        self.rail_energy_j += reading.energy.rails_j
        self.switches += reading.switches


class Driver:
    """A driver runs a plant one interval at a time.

    This base class sets no frequency, so the nodes run the plant's kernel governor if it has one.
    """

    def __init__(self, plant: Plant, target: LatencyTarget) -> None:
        self.target = target
        self._plant = plant

    def set_target(self, target: LatencyTarget) -> None:
        """Change the latency target for the intervals to come."""
        self.target = target

    def run_interval(self) -> DriverTotals:
        """Run the plant for one control interval."""
        return self._run_at(None)

    def _run_at(self, setting: NodeSetting) -> DriverTotals:
        plant = self._plant
        totals = DriverTotals()
        for _ in range(SAMPLES_PER_INTERVAL):
            totals.add(plant.run(plant.now_s + SAMPLE_S, [setting] * len(plant.nodes)))
        return totals


class OracleDriver(Driver):
    """The oracle tries an interval at each frequency, and keeps the cheapest that is in time."""

    def run_interval(self) -> DriverTotals:
        start = self._plant.snapshot()
        best = None
        best_end = start
        for freq_khz in ACTIONS_KHZ:
            self._plant.restore(start)
            # A rule of one frequency lets the little cores idle, as they do under its rivals.
            totals = self._run_at(SpeedRule(freq_khz, freq_khz, freq_khz, 0, 0))
            if best and totals.energy_j >= best.energy_j:
                # Energy is convex in frequency, so it only rises from here.
                break
            if (self.target.latency_ms(totals.traffic) or 0) <= self.target.target_ms:
                best = totals
                best_end = self._plant.snapshot()
        if best is None:
            # No frequency meets the target, so the run at the highest stands.
            return totals
        self._plant.restore(best_end)
        return best


class PolicyDriver(Driver):
    """This driver runs the controller's own cycle, policy, supervisor and parker on the plant.

    In a trial's baseline and in a hand-back, the nodes run the plant's kernel governor.
    """

    def __init__(
        self,
        plant: Plant,
        scenario: Scenario,
        make_policy: PolicyFactory,
        rng: Random,
        trial: TrialSettings | None = None,
    ) -> None:
        super().__init__(plant, scenario.target)
        # These are the intervals as the controller would store them, with the sensors' noise.
        self.intervals: list[tuple[Interval, Assignment]] = []
        self._make_policy = make_policy
        self._rng = rng
        self._config = PolicyConfig(
            scenario.target,
            ACTIONS_KHZ,
            scenario.learning,
            signal="requests" if scenario.open_loop else "connections",
            guard=scenario.guard,
            lowest_khz=FREQS_KHZ[0],
        )
        self._policy = make_policy(self._config, rng)
        self._supervisor = Supervisor(INTERVAL_S, rng, self._new_safety_net())
        if trial:
            self._supervisor.set_mode("trial", trial)
        self._cycle = ControlCycle(self._policy, INTERVAL_S, self._supervisor.is_watching)
        self._parker = None
        if scenario.parking and self._policy.can_park:
            program = ("simulated",) if scenario.parking == "power-off" else None
            settings = ParkingSettings(power_off=program, wake=program)
            self._parker = Parker(settings, [node.name for node in plant.nodes], INTERVAL_S)
        self._admin: dict[str, Admin] = {node.name: "ready" for node in plant.nodes}
        # The controller has been running, so its first interval starts with the load.
        for now_s in (-SAMPLE_S, 0.0):
            self._cycle.on_sample(Sample(0, 0, 0, Traffic()), [], now_s)

    def set_target(self, target: LatencyTarget) -> None:
        """Change the target as a reload does: a Q-table starts afresh, and a model is kept."""
        super().set_target(target)
        model = self._policy.export_model()
        self._config = dataclasses.replace(self._config, target=target)
        self._policy = self._make_policy(self._config, self._rng)
        if model:
            self._policy.load_model(model)
        self._cycle.replace_policy(self._policy)
        self._supervisor.replace_safety_net(self._new_safety_net())
        self._cycle.set_watching(self._supervisor.is_watching)

    def run_interval(self) -> DriverTotals:
        plant = self._plant
        totals = DriverTotals()
        for _ in range(SAMPLES_PER_INTERVAL):
            settings = [self._setting(node.name) for node in plant.nodes]
            reading = plant.run(plant.now_s + SAMPLE_S, settings)
            totals.add(reading)
            views = [self._with_parking(view) for view in reading.nodes]
            self._on_sample(reading.sample, views)
            if self._parker:
                policy = self._policy if self._cycle.is_calm else None
                online = {view.name: view.power_w for view in views}
                for command in self._parker.on_sample(policy, self._servers(), online, plant.now_s):
                    self._execute(command)
        return totals

    def _new_safety_net(self) -> SafetyNet | None:
        is_default = isinstance(self._policy, POLICIES[DEFAULT_POLICY])
        return SafetyNet(INTERVAL_S) if is_default else None

    def _on_sample(self, sample: Sample, views: list[NodeView]) -> None:
        now_s = self._plant.now_s
        phases = self._parker.phases if self._parker else {}
        off = {node for node, phase in phases.items() if phase == "off"}
        known_share = len(off.union(view.name for view in views)) / len(self._plant.nodes)
        if interval := self._cycle.on_sample(sample, views, now_s, known_share):
            self.intervals.append((interval, self._supervisor.assignment))
            has_parked = bool(self._parker and self._parker.phases)
            self._supervisor.on_interval(interval, now_s, is_restricted=has_parked)
            self._cycle.set_watching(self._supervisor.is_watching)

    def _setting(self, node: str) -> NodeSetting:
        if self._parker and self._parker.is_parked(node) and self._cycle.freq_khz:
            return FREQS_KHZ[0]
        return self._cycle.rule_for(node) or self._cycle.freq_khz

    def _with_parking(self, view: NodeView) -> NodeView:
        if self._parker and view.name in self._parker.phases:
            return dataclasses.replace(view, serving=False)
        return view

    def _servers(self) -> dict[str, ServerState]:
        return {
            node.name: ServerState(self._admin[node.name], self._plant.is_up(node), node.in_flight)
            for node in self._plant.nodes
        }

    def _execute(self, command: Command) -> None:
        if command.verb == "power-off":
            self._plant.power_off(command.node)
        elif command.verb == "wake":
            self._plant.wake(command.node)
        else:
            admin: Admin = "ready" if command.verb == "ready-when-up" else command.verb
            self._admin[command.node] = admin
            self._plant.set_serving(command.node, admin == "ready")
