"""Runs policies through a scenario, and scores them."""

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from random import Random

from joulepace.controller.governor.policies import POLICIES
from joulepace.controller.governor.policies.reward import reward
from joulepace.sim.series import Moment, Series, mean_of_known, rounded, series_of
from joulepace.sim.service._engine import GOVERNORS
from joulepace.sim.service.drivers import Controlled, Driver, Oracle, PolicyMaker
from joulepace.sim.service.scenario import INTERVAL_S, Scenario

SIMULATED_POLICIES = (*POLICIES, *GOVERNORS, "oracle")
EVENT_SHARE = 0.3

# Student's t for a 95% interval, by degrees of freedom. In between, the next larger is used.
_T95 = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 6: 2.45, 7: 2.36, 9: 2.26, 14: 2.14, 19: 2.09,
        29: 2.05, 59: 2.00}  # fmt: skip


@dataclass(frozen=True)
class PolicyResult:
    """One interval. The latency is None if it was idle."""

    latency_ms: float | None
    target_ms: float
    requests: int
    energy_j: float
    rail_energy_j: float
    switches: float

    @property
    def met(self) -> bool:
        return self.latency_ms is not None and self.latency_ms <= self.target_ms


def run_policy(scenario: Scenario, policy: str | PolicyMaker, seed: int) -> list[PolicyResult]:
    driver = _driver(scenario, policy, seed)
    records = []
    for index in range(scenario.intervals):
        if scenario.event and index == scenario.intervals // 2:
            _disturb(driver, scenario.event)
        tally, objective = driver.run_interval(), driver.objective
        records.append(
            PolicyResult(
                objective.latency_ms(tally.traffic),
                objective.target_ms,
                tally.traffic.requests,
                tally.energy_j,
                tally.rail_energy_j,
                tally.switches,
            )
        )
    return records


def _driver(scenario: Scenario, policy: str | PolicyMaker, seed: int) -> Driver:
    if isinstance(policy, str) and policy in GOVERNORS:
        return Driver(scenario.plant(seed, policy), scenario.objective)
    if policy == "oracle":
        return Oracle(scenario.plant(seed), scenario.objective)
    make = POLICIES[policy] if isinstance(policy, str) else policy
    return Controlled(scenario.plant(seed), scenario, make, Random(f"policy {seed}"))


def _disturb(driver: Driver, event: str) -> None:
    if event == "deploy":
        for node in driver.plant.nodes:
            node.slowness *= 1 + EVENT_SHARE
    elif event == "node-loss":
        driver.plant.nodes[0].up_at_s, driver.plant.nodes[0].lost = math.inf, True
    else:
        target_ms = driver.objective.target_ms * (1 - EVENT_SHARE)
        driver.retarget(dataclasses.replace(driver.objective, target_ms=target_ms))


def score(
    scenario: Scenario,
    records: Sequence[PolicyResult],
    full_speed: Sequence[PolicyResult],
    oracle: Sequence[PolicyResult] | None,
) -> dict[str, float | None]:
    """The QSR counts the busy intervals that met the target at full speed."""

    def total(records: Sequence[PolicyResult], name: str) -> float:
        return math.fsum(getattr(record, name) for record in records)

    pairs = zip(records, full_speed, strict=True)
    judged = [own.met for own, full in pairs if full.met and own.latency_ms is not None]
    qsr = statistics.fmean(judged) if judged else None
    energy_j, full_j = total(records, "energy_j"), total(full_speed, "energy_j")
    rewards = sum(
        reward(each.latency_ms, each.target_ms, scenario.learning)
        for each in records
        if each.latency_ms is not None
    )
    possible_j = full_j - total(oracle, "energy_j") if oracle else 0.0
    return {
        "energy_j": energy_j,
        "rail_energy_j": total(records, "rail_energy_j"),
        "saving": 1 - energy_j / full_j,
        "saving_captured": (full_j - energy_j) / possible_j if possible_j > 0 else None,
        "qsr": qsr,
        "pnq": None if qsr is None else qsr * len(records) * INTERVAL_S / energy_j,
        "pnr": rewards / energy_j,
        "reward": rewards,
        "switches": total(records, "switches"),
        "requests": total(records, "requests"),
    }


def run_seed(
    scenario: Scenario, policies: Sequence[str], seed: int, first_scored: int = 0
) -> dict[str, dict[str, float | None]]:
    followed = follow_seed(scenario, policies, seed, first_scored)
    return {policy: figures for policy, (figures, _) in followed.items()}


def follow_seed(
    scenario: Scenario, policies: Sequence[str], seed: int, first_scored: int = 0
) -> dict[str, tuple[dict[str, float | None], Series]]:
    runs = {
        policy: run_policy(scenario, policy, seed)[first_scored:]
        for policy in dict.fromkeys(["performance", *policies])
    }
    full_speed, oracle = runs["performance"], runs.get("oracle")
    return {
        policy: (score(scenario, runs[policy], full_speed, oracle), _series(scenario, runs[policy]))
        for policy in policies
    }


def _series(scenario: Scenario, records: Sequence[PolicyResult]) -> Series:
    moments = [
        Moment(each.latency_ms, each.target_ms, each.requests, each.energy_j / INTERVAL_S)
        for each in records
    ]
    return series_of(moments, INTERVAL_S, scenario.learning)


def typical_series(first: Series, rewards: Sequence[Sequence[float | None]]) -> Series:
    """One seed's, with the mean reward of all. Each has its own load, which a mean would blur."""
    means = map(mean_of_known, zip(*rewards, strict=True))
    return dataclasses.replace(first, reward=tuple(map(rounded, means)))


def summarise(seeds: Sequence[Mapping[str, float | None]]) -> dict[str, object]:
    """Each figure's mean over the seeds, and under `ci95` the half width of its 95% interval."""
    means: dict[str, object] = {}
    half_widths = {}
    for name in seeds[0]:
        values = [value for each in seeds if (value := each[name]) is not None]
        means[name] = statistics.fmean(values) if values else None
        half_widths[name] = _half_width(values)
    return {**means, "ci95": half_widths}


def _half_width(values: Sequence[float]) -> float | None:
    if len(values) < 2:
        return None
    t = _T95[max(freedom for freedom in _T95 if freedom < len(values))]
    return t * statistics.stdev(values) / math.sqrt(len(values))
