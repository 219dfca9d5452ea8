"""Runs the controller's own governors and arbiter on a simulated plant."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random

from joulepace.controller.arbiter import Arbiter
from joulepace.controller.budgets.budget import PERIOD_S
from joulepace.controller.budgets.settings import BudgetSettings
from joulepace.controller.governor.cycle import SAMPLES_PER_INTERVAL, Interval
from joulepace.controller.governor.interval import NodeView
from joulepace.controller.governor.parking import Parker, ParkingSettings
from joulepace.controller.governor.policies import POLICIES
from joulepace.controller.governor.policies.base import Policy, PolicyConfig
from joulepace.controller.governor.safety_net import SafetyNet
from joulepace.controller.governor.supervisor import DEFAULT_POLICY, Supervisor
from joulepace.controller.governor.traffic import LatencyTarget, Sample, Traffic
from joulepace.controller.governor.trial import Assignment, TrialSettings
from joulepace.controller.governor.weights import WeightSetter
from joulepace.controller.service_governor import Circumstances, ServiceGovernor
from joulepace.controller.worker_allocator import WorkerAllocator
from joulepace.sim.service.agents import SimAgents
from joulepace.sim.service.balancer import SimBalancer
from joulepace.sim.service.drivers import SAMPLE_S, Driver, DriverTotals
from joulepace.sim.service.plant import NodeSetting, Plant, PlantReading, Usage
from joulepace.sim.service.scenario import INTERVAL_S, Scenario
from joulepace.wire import power_limiter
from joulepace.wire.pool_messages import CHUNK_PROTOCOL, Borrow, Offer
from joulepace.wire.timeouts import DEFAULT_TIMEOUTS

PolicyFactory = Callable[[PolicyConfig, Random], Policy]

_BUDGET = "site"
# Under this name, nodes of all makes pass for one.
_ANY_MAKE = "any"


@dataclass
class _SimService:
    governor: ServiceGovernor
    balancer: SimBalancer
    weights: WeightSetter = field(default_factory=WeightSetter)


class PolicyDriver(Driver):
    """This driver does for the plant what the controller's `Service` and `Router` do for boards.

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
        # These are the first service's intervals as the controller would store them.
        self.intervals: list[tuple[Interval, Assignment]] = []
        # Under a budget, this has the true power of all nodes in each of the budget's periods.
        self.powers_w: list[float] = []
        self._scenario = scenario
        self._make_policy = make_policy
        self._rng = rng
        self._allocator = WorkerAllocator("simulated")
        self.arbiter = Arbiter(self._allocator, DEFAULT_TIMEOUTS, watch_only=False, now_s=0.0)
        targets = [scenario.target, *(other.target for other in scenario.neighbours)]
        self._services = [
            self._new_service(index, target, trial) for index, target in enumerate(targets)
        ]
        self.governors = [service.governor for service in self._services]
        cgroups = [governor.name for governor in self.governors] if scenario.neighbours else []
        self._agents = SimAgents(plant, cgroups, scenario.has_loop)
        self.arbiter.set_services(self.governors)
        for name, node in self._agents.nodes.items():
            self.arbiter.planner.records.on_seen(
                name, node.make if scenario.sees_makes else _ANY_MAKE
            )
        if scenario.has_loop:
            offer = Offer("loop", None, 1, "simulated")
            self._allocator.on_borrow(b"loop", Borrow(offer, chunk_protocol=CHUNK_PROTOCOL), 0.0)
        if scenario.budget_w:
            self.arbiter.keeper.configure([BudgetSettings(_BUDGET, ("*",), max(scenario.budget_w))])
        # The controller has been running, so its first interval starts with the load.
        for governor in self.governors:
            for now_s in (-SAMPLE_S, 0.0):
                governor.on_sample(Sample(0, 0, 0, Traffic()), [], Circumstances(), now_s, now_s)

    def set_target(self, target: LatencyTarget) -> None:
        """Change the target as a reload does: a Q-table starts afresh, and a model is kept."""
        super().set_target(target)
        governor = self.governors[0]
        assert governor.cycle
        old = governor.cycle.policy
        policy = self._make_policy(dataclasses.replace(old.config, target=target), self._rng)
        if model := old.export_model():
            policy.load_model(model)
        governor.start_policy(policy)
        governor.supervisor.replace_safety_net(_safety_net(policy))
        governor.follow_supervisor()

    def run_interval(self) -> DriverTotals:
        totals = DriverTotals()
        for _ in range(SAMPLES_PER_INTERVAL):
            reading = self._run_sample()
            totals.add(reading)
            for service, sample in zip(self._services, reading.samples, strict=True):
                self._on_sample(service.governor, sample, reading.nodes)
                if service.governor.needs_planning:
                    self._park(service)
        return totals

    def _new_service(
        self, index: int, target: LatencyTarget, trial: TrialSettings | None
    ) -> _SimService:
        scenario, boards = self._scenario, [node.board for node in self._plant.nodes]
        config = PolicyConfig(
            target,
            sorted({khz for board in boards for khz in board.actions_khz}),
            scenario.learning,
            signal="requests" if scenario.open_loop or index > 0 else "connections",
            guard=scenario.guard,
            lowest_khz=min(board.freqs_khz[0] for board in boards),
        )
        policy = self._make_policy(config, self._rng)
        supervisor = Supervisor(INTERVAL_S, self._rng, _safety_net(policy))
        if trial:
            supervisor.set_mode("trial", trial)
        parker = Parker(INTERVAL_S, self.arbiter.planner.records)
        name = f"service-{index + 1}"
        governor = ServiceGovernor(name, target, INTERVAL_S, supervisor, parker)
        parking = ParkingSettings() if scenario.parking and policy.can_park else None
        cgroup = name if scenario.neighbours and scenario.has_cgroups else None
        governor.configure([node.name for node in self._plant.nodes], parking, cgroup)
        governor.start_policy(policy)
        return _SimService(governor, SimBalancer(self._plant, index))

    def _settings(self) -> list[NodeSetting]:
        """Give the online nodes their orders, and return every node's setting."""
        self._agents.follow_power()
        online = [node for node in self._agents.nodes.values() if node.route]
        if self._scenario.has_loop:
            self._allocator.share(list(filter(self.arbiter.lends, online)))
        now_s = self._plant.now_s
        return self._agents.apply(
            {node.name: self.arbiter.orders_for(node, now_s) for node in online}
        )

    def _run_sample(self) -> PlantReading:
        plant, scenario = self._plant, self._scenario
        if scenario.budget_w:
            for _ in range(round(SAMPLE_S / PERIOD_S)):
                self._run_budget_period(scenario.budget_w)
        elif scenario.has_loop or scenario.neighbours:
            self._report(plant.advance(plant.now_s + SAMPLE_S, self._settings()))
        else:
            return plant.run(plant.now_s + SAMPLE_S, self._settings())
        return plant.read()

    def _run_budget_period(self, budget_w: Sequence[float]) -> None:
        """Run the limiters' steps, and then let the budget see the reports and its next value."""
        plant, keeper = self._plant, self.arbiter.keeper
        settings = self._settings()
        totals = [Usage() for _ in plant.nodes]
        for _ in range(round(PERIOD_S / power_limiter.STEP_S)):
            usages = plant.advance(plant.now_s + power_limiter.STEP_S, settings)
            for total, usage in zip(totals, usages, strict=True):
                total.add(usage)
        self._agents.follow_power()
        self._report(totals)
        # A new value is seen only at the end of the period in which it came.
        keeper.budgets[_BUDGET].set_file_w(budget_w[min(len(self.powers_w), len(budget_w) - 1)])
        keeper.set_limits(self._agents.nodes, plant.now_s)
        self.powers_w.append(sum(total.boards_j for total in totals) / PERIOD_S)

    def _report(self, usages: Sequence[Usage]) -> None:
        self._agents.report(usages)
        for node in self._agents.nodes.values():
            if split := self.arbiter.split(node):
                node.record_split(split)

    def _on_sample(
        self, governor: ServiceGovernor, sample: Sample, views: Sequence[NodeView]
    ) -> None:
        now_s, nodes = self._plant.now_s, self._agents.nodes
        views = [self._as_seen_by(governor, view) for view in views]
        if governor.needs_planning or self._scenario.has_loop:
            self.arbiter.planner.makes.observe(views)
        circumstances = self.arbiter.circumstances(
            governor.name, list(nodes.values()), governor.parker.phases, len(views)
        )
        if interval := governor.on_sample(sample, views, circumstances, now_s, now_s):
            if governor is self.governors[0]:
                self.intervals.append((interval, governor.assignment))
            governor.end_interval(interval, circumstances, now_s, now_s)

    def _as_seen_by(self, governor: ServiceGovernor, view: NodeView) -> NodeView:
        node = self._agents.nodes[view.name]
        if view.name in governor.parker.phases:
            view = dataclasses.replace(view, serving=False)
        if not self._scenario.sees_makes:
            view = dataclasses.replace(view, make=_ANY_MAKE)
        return (
            node.as_shared(view, governor.name, [(view.power_w, node.split)])
            if node.split
            else view
        )

    def _park(self, service: _SimService) -> None:
        governor, nodes, now_s = service.governor, self._agents.nodes, self._plant.now_s
        online = {name for name, node in nodes.items() if node.route}
        servers = service.balancer.read()
        switchable = nodes if self._scenario.parking == "power-off" else ()
        request = governor.capacity_request(
            servers if governor.parking else None, online, switchable, now_s
        )
        grant = self.arbiter.grant_parking(request, nodes, now_s)
        commands = governor.parker.on_sample(grant, servers, online, now_s)
        service.balancer.set_weights(service.weights.on_sample(grant.shares, servers))
        for command in commands:
            service.balancer.execute(command)


def _safety_net(policy: Policy) -> SafetyNet | None:
    return SafetyNet(INTERVAL_S) if isinstance(policy, POLICIES[DEFAULT_POLICY]) else None
