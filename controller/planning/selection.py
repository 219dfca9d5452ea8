"""Finds how many nodes of each kind should serve, for services that share some of them."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from joulepace.controller.governor.policies.model.rule_planner import CLOCK_EXPONENT
from joulepace.controller.planning.demand import ServiceDemand
from joulepace.controller.planning.makes import MakePower
from joulepace.controller.planning.requests import BOOT_FACTOR

# A service whose needs are unknown asks for its nodes as if it loaded them this many times over. To
# the other services on them, it counts as the second figure.
UNKNOWN_PRESSURE = 10.0
UNKNOWN_NEIGHBOUR_PRESSURE = 0.5
# A budget must leave the nodes this share of their top frequency, with their cores this busy.
MIN_BUDGET_SPEED = 0.25
BUDGET_BUSY_SHARE = 0.9
# One step of the search trades a node for up to this many of another kind.
MAX_TRADE = 4
# Overloads that differ by less than this share count as equal, so that noise switches no node.
OVERLOAD_TOLERANCE = 0.03
# A change must save this share of what a node draws at rest, and a trade the second.
MIN_SAVING_SHARE = 0.01
MIN_TRADE_SAVING_SHARE = 0.15

# This has the number of nodes of each kind that serve.
Counts = tuple[int, ...]


@dataclass(frozen=True)
class Kind:
    """Nodes of one kind can stand in for each other: they have one make and the same users."""

    make: str
    power: MakePower
    services: tuple[str, ...]
    budgets: tuple[str, ...]
    # So many must serve, and so many could.
    least: int
    most: int
    # So many have power, and any more must boot.
    powered: int
    # A parked one draws this much as a whole, and its readings show this much.
    parked_w: float
    parked_reading_w: float


class Need(NamedTuple):
    """This is what one service asks for. Without a demand, it asks for all its nodes."""

    demand: ServiceDemand | None
    peak_rps: float = 0.0
    min_nodes: int = 1


class Score(NamedTuple):
    """A score rates a choice of nodes. Its fields are in the order in which they matter."""

    # So many nodes are lacking for `min_nodes`.
    lacking: int
    # The nodes would draw this much more than their budgets, even when slowed.
    excess_w: float
    # This sums the shares by which the services' peaks exceed what their nodes can carry.
    overload: float
    power_w: float

    @property
    def shortfall(self) -> tuple[int, float, float]:
        """Return all that counts before power does."""
        return self.lacking, self.excess_w, self.overload

    @property
    def is_enough(self) -> bool:
        return not any(self.shortfall)


class Selection:
    """A selection rates any numbers of serving nodes, and searches for the best.

    Each service spreads its requests over its serving nodes in proportion to what they can carry.
    Its *pressure* is its peak rate over their total capacity. A node keeps up while the pressures
    of all its services add up to at most 1.
    """

    def __init__(
        self, kinds: Sequence[Kind], needs: Mapping[str, Need], budgets_w: Mapping[str, float]
    ) -> None:
        """Take the kinds of node, each service's need, and what each budget leaves these nodes."""
        self._kinds = kinds
        self._needs = needs
        self._budgets_w = budgets_w
        self._kinds_of = {
            service: [index for index, kind in enumerate(kinds) if service in kind.services]
            for service in needs
        }
        self._scores: dict[Counts, Score] = {}

    def best(self, start: Counts) -> Counts:
        """Improve on a choice, step by step, until no step does."""
        seen = {start}
        while True:
            best = start
            for counts in self._neighbours(start):
                if counts not in seen and self._is_worth(start, counts):
                    best = counts if best == start else min(best, counts, key=self.score)
            if best == start:
                return start
            start = best
            seen.add(best)

    def score(self, counts: Counts) -> Score:
        """Rate a choice."""
        if counts not in self._scores:
            self._scores[counts] = self._score(counts)
        return self._scores[counts]

    def pressure(self, service: str, counts: Counts) -> float:
        """Return the share of its busiest nodes' capacity that would be used at the peaks."""
        return self._highest(service, counts, self._loads(counts, self._speeds(counts)[0]))

    def _score(self, counts: Counts) -> Score:
        speeds, excess_w = self._speeds(counts)
        loads = self._loads(counts, speeds)
        lacking, overload = 0, 0.0
        work_shares = [0.0] * len(counts)
        for service, need in self._needs.items():
            own = self._kinds_of[service]
            possible = sum(self._kinds[index].most for index in own)
            lacking += max(min(need.min_nodes, possible) - sum(counts[index] for index in own), 0)
            if need.demand:
                overload += max(self._highest(service, counts, loads) - 1, 0.0)
            elif capacity := self._capacity(service, counts, speeds):
                overload += UNKNOWN_PRESSURE * (possible / capacity - 1)
            if need.demand and (capacities_rps := self._capacities_rps(service, counts)):
                total_rps = sum(counts[index] * rps for index, rps in capacities_rps.items())
                for index, rps in capacities_rps.items():
                    rate_rps = need.demand.forecast.level_rps * rps / total_rps
                    work_shares[index] += rate_rps * need.demand.work_share(self._kinds[index].make)
        power_w = sum(
            count * (kind.power.serving_w(min(share, 1.0)) + kind.power.unmetered_w)
            + (kind.most - count) * kind.parked_w
            for kind, count, share in zip(self._kinds, counts, work_shares, strict=True)
        )
        return Score(lacking, excess_w, overload, power_w)

    def _highest(self, service: str, counts: Counts, loads: Sequence[float]) -> float:
        return max(
            (loads[index] for index in self._kinds_of[service] if counts[index]), default=0.0
        )

    def _loads(self, counts: Counts, speeds: Sequence[float]) -> list[float]:
        """Return for each kind the sum of its services' pressures."""
        loads = [0.0] * len(counts)
        for service, need in self._needs.items():
            pressure = UNKNOWN_NEIGHBOUR_PRESSURE
            if need.demand:
                capacity = self._capacity(service, counts, speeds)
                pressure = need.peak_rps / capacity if capacity else 0.0
            for index in self._kinds_of[service]:
                loads[index] += pressure
        return loads

    def _capacity(self, service: str, counts: Counts, speeds: Sequence[float]) -> float:
        """Return what all of a service's serving nodes can carry at these speeds."""
        return sum(
            counts[index] * rps * math.pow(speeds[index], CLOCK_EXPONENT)
            for index, rps in self._capacities_rps(service, counts).items()
        )

    def _capacities_rps(self, service: str, counts: Counts) -> dict[int, float]:
        """Return what one node of each serving kind can carry, or 1 if that is unknown."""
        own = [index for index in self._kinds_of[service] if counts[index]]
        demand = self._needs[service].demand
        if demand is None:
            return dict.fromkeys(own, 1.0)
        nodes = sum(counts[index] for index in own)
        return {index: demand.capacity_rps(self._kinds[index].make, nodes) for index in own}

    def _speeds(self, counts: Counts) -> tuple[list[float], float]:
        """Return the share of its top that each kind can hold when busy, and any excess watts."""
        speeds, excess_w = [1.0] * len(counts), 0.0
        for budget, max_w in self._budgets_w.items():
            under = [index for index, kind in enumerate(self._kinds) if budget in kind.budgets]
            rest_w = rise_w = boots_w = 0.0
            for index in under:
                kind, count = self._kinds[index], counts[index]
                rest_w += count * kind.power.rest_w + (kind.most - count) * kind.parked_reading_w
                rise_w += count * kind.power.rise_w * BUDGET_BUSY_SHARE
                boots_w += max(count - kind.powered, 0) * (BOOT_FACTOR - 1) * kind.power.rest_w
            excess_w += max(rest_w + max(rise_w * MIN_BUDGET_SPEED**2, boots_w) - max_w, 0.0)
            speed = math.sqrt(max(max_w - rest_w, 0.0) / rise_w) if rise_w else 1.0
            for index in under:
                speeds[index] = min(speeds[index], max(speed, MIN_BUDGET_SPEED))
        return speeds, excess_w

    def _neighbours(self, counts: Counts) -> Iterator[Counts]:
        """Yield the choices with one node more or fewer, or with one traded for some others."""
        indices = range(len(counts))
        changes = [{index: step} for index in indices for step in (1, -1)]
        for more, fewer in itertools.permutations(indices, 2):
            changes += [{more: 1, fewer: -step} for step in range(1, MAX_TRADE + 1)]
            changes += [{more: step, fewer: -1} for step in range(2, MAX_TRADE + 1)]
        for change in changes:
            kinds = self._kinds
            if all(
                kinds[i].least <= counts[i] + step <= kinds[i].most for i, step in change.items()
            ):
                yield tuple(count + change.get(index, 0) for index, count in enumerate(counts))

    def _is_worth(self, old_counts: Counts, new_counts: Counts) -> bool:
        """Return whether a step gains enough to be worth switching nodes for."""
        old, new = self.score(old_counts), self.score(new_counts)
        if old.lacking != new.lacking:
            return new.lacking < old.lacking
        changed = [
            (kind, after - before)
            for kind, before, after in zip(self._kinds, old_counts, new_counts, strict=True)
            if before != after
        ]
        node_w = max(kind.power.rest_w + kind.power.unmetered_w for kind, _ in changed)
        only_adds = all(step > 0 for _, step in changed)
        if new.excess_w > old.excess_w:
            return False
        least_w = MIN_TRADE_SAVING_SHARE * max(kind.power.rest_w for kind, _ in changed)
        if old.excess_w:
            return old.excess_w - new.excess_w >= min(least_w, old.excess_w)
        if new.overload != old.overload:
            is_free = only_adds and not any(kind.budgets for kind, _ in changed)
            tolerance = 0.0 if is_free else OVERLOAD_TOLERANCE * (1 + old.overload)
            return new.overload < old.overload - tolerance or (only_adds and not new.overload)
        share = MIN_SAVING_SHARE if len(changed) == 1 else MIN_TRADE_SAVING_SHARE
        return new.power_w < old.power_w - share * node_w
