"""Runs all budgets over the fleet, and gives each node the lowest of its shares. It does no I/O."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence

from joulepace.common.node_patterns import NodeMatcher
from joulepace.controller.budgets.budget import Budget, NodeUse, Presence
from joulepace.controller.budgets.settings import BudgetSettings
from joulepace.controller.node import Node
from joulepace.controller.planning.planner import FleetPlanner
from joulepace.controller.planning.requests import Allowance
from joulepace.wire.power_limit import PowerLimit

# Without a meter, a board that was switched off is taken to draw power for this long after its
# agent has left.
HALT_S = 15.0


class BudgetKeeper:
    """The keeper tells each budget what its nodes are doing, and holds the limits that result."""

    def __init__(self, planner: FleetPlanner) -> None:
        self.budgets: dict[str, Budget] = {}
        self.limits: dict[str, PowerLimit] = {}
        self._planner = planner
        self._matchers: dict[str, NodeMatcher] = {}
        self._names_by_node: dict[str, list[str]] = {}

    @property
    def allowances(self) -> list[Allowance]:
        return [budget.allowance for budget in self.budgets.values()]

    def configure(self, settings: Sequence[BudgetSettings]) -> None:
        """Take the configured budgets, at the start and at a reload."""
        self.budgets = {each.name: self.budgets.get(each.name) or Budget(each) for each in settings}
        for each in settings:
            self.budgets[each.name].reconfigure(each)
        self._matchers = {each.name: NodeMatcher(each.nodes) for each in settings}
        self._names_by_node = {}
        self.limits = {node: limit for node, limit in self.limits.items() if self.budgets_of(node)}

    def budgets_of(self, node: str) -> list[Budget]:
        """Return the budgets that cover a node."""
        if not self.budgets:
            return []
        if node not in self._names_by_node:
            matchers = self._matchers.items()
            self._names_by_node[node] = [name for name, each in matchers if each.matches(node)]
        return [self.budgets[name] for name in self._names_by_node[node]]

    def covers(self, node: str) -> bool:
        """Return whether any budget covers a node. Any thread may call this."""
        return any(matcher.matches(node) for matcher in list(self._matchers.values()))

    def may_wake(self, node: str) -> bool:
        """Return whether all its budgets have made room for a node to boot."""
        return all(budget.may_wake(node) for budget in self.budgets_of(node))

    def must_stay_off(self, node: str) -> bool:
        """Return whether waking a node could break a budget once the controller has gone."""
        records, makes = self._planner.records, self._planner.makes
        for budget in self.budgets_of(node):
            powers = {name: makes[records.make(name)] for name in budget.uses}
            full_w = sum(
                power.rest_w + power.rise_w
                if power.is_known
                else budget.shares_w.get(name, math.inf)
                for name, power in powers.items()
            )
            if not budget.uses or full_w > budget.max_w:
                return True
        return False

    def holding_back(self, service: str, nodes: Collection[str]) -> str | None:
        """Return the name of any budget that slows a service's nodes, or keeps some off."""
        is_short = self._planner.is_held_back(service)
        for budget in self.budgets.values():
            for use in filter(None, map(budget.uses.get, nodes)):
                is_slowed = use.limit and use.limit.speed_share < 1
                waits = use.presence == "waking" and not use.is_woken
                if is_slowed or waits or (is_short and use.presence != "online"):
                    return budget.settings.name
        return None

    def set_limits(self, nodes: Mapping[str, Node], now_s: float) -> None:
        """Set the limits anew. This is to be called once in each of a budget's periods."""
        if not self.budgets:
            return
        uses: dict[str, dict[str, NodeUse]] = {name: {} for name in self.budgets}
        for node in nodes.values():
            if budgets := self.budgets_of(node.name):
                use = self._use(node, now_s)
                for budget in budgets:
                    uses[budget.settings.name][node.name] = use
        self.limits = {}
        for name, budget in self.budgets.items():
            budget.on_time(uses[name])
            for node_name, share_w in budget.shares_w.items():
                if node_name not in self.limits or share_w < self.limits[node_name].max_w:
                    self.limits[node_name] = _limit(name, share_w, nodes[node_name])

    def _use(self, node: Node, now_s: float) -> NodeUse:
        report, hello = node.report, node.hello
        if node.route is None or hello is None:
            rest_w = self._planner.makes[self._planner.records.make(node.name)].rest_w
            is_woken = self._planner.is_booting(node.name)
            return NodeUse(
                self._absence(node, now_s), node.meter_w, rest_w=rest_w, is_woken=is_woken
            )
        if report is None:
            # Its first report is on its way, and until then it needs no new share.
            return NodeUse("lost", node.meter_w)
        batch_share = None
        if report.workers_alive:
            batch_share = report.batch_cores / (report.batch_cores + node.busy_cores or 1.0)
        limit, ordered = report.limit, node.orders.limit if node.orders else None
        if node.pace_s and limit and ordered and ordered.max_w > limit.max_w:
            # A paced node may use a raise long before its report shows that.
            limit = dataclasses.replace(limit, max_w=ordered.max_w)
        return NodeUse("online", report.power_w, hello.keeps_limits, limit, batch_share)

    def _absence(self, node: Node, now_s: float) -> Presence:
        planner = self._planner
        if planner.is_booting(node.name) or planner.is_to_wake(node.name):
            return "waking"
        if not planner.is_off(node.name):
            return "lost"
        is_halting = node.meter_w is None and node.hello and now_s - node.last_seen_s < HALT_S
        return "lost" if is_halting else "off"


def _limit(budget: str, share_w: float, node: Node) -> PowerLimit:
    if node.is_metered_elsewhere and node.report:
        # The last report has the plug's reading of a period ago, and each delay makes for swings.
        metered_w = node.meter_w if node.has_plug else node.report.power_w
        return PowerLimit(budget, share_w, metered_w, node.report.refresh_s)
    return PowerLimit(budget, share_w)
