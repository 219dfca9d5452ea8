"""The fleet's planner and parkers, with a balancer and boards that obey at once."""

from types import SimpleNamespace

from joulepace.controller.governor.parking import Parker, ParkingSettings, ServerState
from joulepace.controller.governor.power_records import PowerRecords
from joulepace.controller.planning.makes import Makes
from joulepace.controller.planning.planner import FleetPlanner
from joulepace.controller.planning.requests import Allowance, CapacityRequest

NODES = ["a", "b", "c"]
IDLING = ParkingSettings(headroom=1.25)
SWITCHING = ParkingSettings(headroom=1.25, power_off=("off",), wake=("on",))
INTERVAL_S = 20.0


class SteadyDemand:
    """This demand is known in advance. A node carries a load of 1, unless `capacities` differs."""

    interval_s = INTERVAL_S
    is_known = True

    def __init__(self, load=0.1, **capacities):
        self.forecast = SimpleNamespace(level_rps=load, is_young=True)
        self._capacities = capacities

    def set_lead_time(self, boot_s):
        self.lead_time_s = boot_s

    def peak_rps(self, headroom):
        return headroom * self.forecast.level_rps

    def capacity_rps(self, make, nodes):
        return self._capacities.get(make, 1.0)

    def work_share(self, make):
        return 0.8 / self.capacity_rps(make, 1)


def bench_service(name, settings, nodes=NODES, demand=None):
    servers = dict.fromkeys(nodes, ServerState("ready", True, 0))
    return SimpleNamespace(
        name=name, settings=settings, servers=servers, demand=demand or SteadyDemand(), grant=None
    )


class Bench:
    """Each node draws 5 W at rest and `idle_w` when parked, unless `makes` has its make's watts.

    Most methods act on the first service.
    """

    def __init__(self, settings, idle_w=1.0, boots=True, others=(), makes=None, demand=None):
        self._makes = makes or dict.fromkeys(NODES, ("board", 5.0))
        self.services = [bench_service("blog", settings, self._makes, demand), *others]
        self.servers = self.services[0].servers
        self.online = set(self._makes)
        self.boots = boots
        self.idle_w = idle_w
        self.budget_w = None
        self.done = []
        self.now_s = 0.0
        self.restart({})

    @property
    def parker(self):
        return self.services[0].parker

    def restart(self, phases):
        """Start anew from the phases that an earlier run has stored for the first service."""
        self.planner = FleetPlanner(PowerRecords(), Makes())
        self.planner.set_services({each.name: list(each.servers) for each in self.services})
        self.planner.adopt_parked([node for node, phase in phases.items() if phase == "off"])
        for node, (make, rest_w) in self._makes.items():
            self.planner.records.on_seen(node, make)
            self.planner.makes[make].rest_w = rest_w
        for service in self.services:
            own = phases if service is self.services[0] else {}
            service.parker = Parker(INTERVAL_S, self.planner.records, own)

    def set_load(self, load, service=0):
        self.services[service].demand.forecast.level_rps = load

    def change(self, node, **fields):
        self.servers[node] = self.servers[node]._replace(**fields)

    def boot(self, node, is_up=True):
        (self.online.add if is_up else self.online.discard)(node)
        for service in self.services:
            if node in service.servers:
                service.servers[node] = service.servers[node]._replace(healthy=is_up)

    def obey(self, commands, service=None):
        servers = (service or self.services[0]).servers
        for verb, node in commands:
            self.done.append(f"{verb} {node}")
            if verb == "power-off":
                states = [each.servers[node] for each in self.services if node in each.servers]
                assert all(state.admin == "maint" for state in states)
                assert self.budget_w or not any(state.requests for state in states)
                self.boot(node, is_up=False)
            elif verb == "wake":
                self.boot(node, self.boots or node in self.online)
            else:
                servers[node] = servers[node]._replace(admin=verb.removesuffix("-when-up"))

    def decide(self, service, trusted=True):
        """Return the commands for one service's next sample."""
        parker, servers, settings = service.parker, dict(service.servers), service.settings
        for node in parker.phases.keys() & self.online:
            self.planner.makes[self._makes[node][0]].learn_idled(self.idle_w)
        can_switch = settings and settings.power_off
        switchable = [node for node, state in servers.items() if can_switch and state.checked]
        standings = parker.standings(list(servers), servers, self.online, self.now_s)
        request = CapacityRequest(
            service.name, service.demand, standings, trusted, settings, switchable, parker.phases
        )
        budgets = [Allowance("site", self.budget_w, dict.fromkeys(self._makes, 0.0), self.budget_w)]
        service.grant = self.planner.plan(request, budgets if self.budget_w else [], self.now_s)
        return parker.on_sample(service.grant, servers, self.online, self.now_s)

    def run(self, intervals, trusted=True):
        """Run some intervals, and return the commands that were carried out."""
        self.done = []
        for _ in range(round(10 * intervals)):
            self.now_s += INTERVAL_S / 10
            for service in self.services:
                self.obey(self.decide(service, trusted), service)
        return self.done

    def wait(self, intervals):
        self.now_s += INTERVAL_S * intervals
        return self.now_s

    def all_serve(self):
        states = [state for service in self.services for state in service.servers.values()]
        return self.online == set(self._makes) and all(each.admin == "ready" for each in states)
