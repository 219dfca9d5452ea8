"""Requests that are slow at any frequency must not hold the nodes at full speed."""

from collections import Counter
from random import Random

import pytest

from joulepace.controller.governor.policies.model.outliers import Outliers
from joulepace.controller.governor.policies.model.policy import ModelPolicy
from joulepace.controller.governor.traffic import LatencyTarget, Traffic
from joulepace.sim.service.drivers import Driver
from joulepace.sim.service.policy_driver import PolicyDriver
from joulepace.sim.service.scenario import Scenario
from joulepace.sim.service.workloads import WORKLOADS

P95 = LatencyTarget(150.0, "p95")


def kept_slow(outliers, slow, slow_ms, slowdown):
    """Return how many of a sample's slow requests, among 100, reach the planner."""
    traffic = Traffic(Counter({40: 100 - slow, slow_ms: slow}))
    return outliers.set_aside(traffic, slowdown).answered_ms[slow_ms]


def test_only_requests_that_full_speed_would_not_help_are_set_aside():
    assert kept_slow(Outliers(P95), 3, 2000, slowdown=3) == 0
    assert kept_slow(Outliers(P95), 3, 300, slowdown=3) == 3
    assert kept_slow(Outliers(P95), 60, 2000, slowdown=1) == 60
    assert kept_slow(Outliers(LatencyTarget(150.0)), 3, 2000, slowdown=1) == 3


def test_known_outliers_explain_as_many_at_a_lower_frequency_but_no_more():
    outliers = Outliers(P95)
    assert [kept_slow(outliers, 2, 300, slowdown=1) for _ in range(10)] == [0] * 10
    assert outliers.share == pytest.approx(0.02, rel=0.01)
    assert kept_slow(outliers, 3, 300, slowdown=3) == 0
    assert kept_slow(outliers, 15, 300, slowdown=3) == 15
    # A slow rise is let through once it would break the target.
    assert 6 in [kept_slow(outliers, 6, 300, slowdown=3) for _ in range(100)]


@pytest.mark.slow
@pytest.mark.parametrize("wait_ms", [200, 2000])
def test_with_a_few_requests_that_wait_it_still_uses_less_than_schedutil(wait_ms):
    scenario = Scenario(WORKLOADS["wordpress"], P95, "sudden", 30, open_loop=True, peak=0.5)

    def run(make_driver):
        plant, rng = scenario.plant(500, "schedutil"), Random(1)
        run_plant = plant.run

        def run_with_waits(*args):
            reading = run_plant(*args)
            counts = reading.sample.traffic.answered_ms
            times_ms = [ms + (wait_ms if rng.random() < 0.03 else 0) for ms in counts.elements()]
            counts.clear()
            counts.update(times_ms)
            return reading

        plant.run = run_with_waits
        driver = make_driver(plant)
        totals = [driver.run_interval() for _ in range(scenario.intervals)]
        assert all(P95.latency_ms(total.traffic) <= P95.target_ms for total in totals)
        return sum(total.rail_energy_j for total in totals)

    ours_j = run(lambda plant: PolicyDriver(plant, scenario, ModelPolicy, Random(0)))
    assert ours_j < 0.8 * run(lambda plant: Driver(plant, P95))
