"""These tests check the forecast, the costs of requests and the capacity of a node."""

import json
from collections import Counter

import numpy as np
import pytest

from joulepace.controller.governor.interval import NodeView
from joulepace.controller.governor.policies.base import Unqueued
from joulepace.controller.governor.traffic import LatencyTarget, Sample, Traffic
from joulepace.controller.planning.costs import RequestCosts
from joulepace.controller.planning.daily_pattern import DAY_S, DailyPattern
from joulepace.controller.planning.demand import ServiceDemand
from joulepace.controller.planning.forecast import LoadForecast
from joulepace.controller.planning.makes import Makes
from joulepace.controller.planning.queueing import MIN_UTILISATION, max_utilisation

AHEAD_S = 40
P99 = LatencyTarget(80, "p99")
BLOG = Unqueued(31, 55, 0.07)


class Forecasting:
    def __init__(self):
        self.forecast = LoadForecast(20)
        self._rng = np.random.default_rng(0)
        self._samples = 0

    def run(self, *rates_rps, missed=False):
        """Run a sample of 2 s at each rate, and return the forecast peak."""
        for rate_rps in rates_rps:
            self._samples += 1
            self.forecast.observe(self._rng.poisson(2 * rate_rps), 2, 2 * self._samples)
            if self._samples % 10 == 0:
                self.forecast.end_interval(AHEAD_S, 2 * self._samples, missed)
        return self.forecast.peak_rps(AHEAD_S)


def test_steady_traffic_gets_a_wide_margin_at_first_and_then_a_thin_one():
    traffic = Forecasting()
    assert traffic.run(*[200] * 30) > 370
    assert 205 < traffic.run(*[200] * 2000) < 240


def test_the_margin_covers_frequent_bursts():
    assert Forecasting().run(*([500] * 4 + [100] * 21) * 100) > 450


def test_a_rise_is_carried_on_for_the_time_of_a_boot():
    traffic = Forecasting()
    traffic.run(*[100] * 2000)
    # It rises by 5 requests a second in each second, and has reached 250.
    assert 350 < traffic.run(*range(110, 251, 10)) < 500


def test_one_crowd_is_forgotten_and_many_are_waited_for():
    def peak_after(crowds):
        traffic = Forecasting()
        traffic.run(*[100] * 1500)
        return traffic.run(*([600] * 15 + [100] * 485) * crowds)

    assert peak_after(1) < 150
    assert peak_after(8) > 500


def test_misses_widen_the_margin():
    calm, missing = Forecasting(), Forecasting()
    for traffic in (calm, missing):
        traffic.run(*[200] * 2000)
        traffic.run(*[200] * 100, missed=traffic is missing)
    assert missing.run() - 200 > 2 * (calm.run() - 200)


def pattern_with_rises_on(*days):
    """Return three days of a rate of 10, which is 100 from nine to ten on these days."""
    pattern = DailyPattern()
    for unix_s in range(0, 3 * DAY_S + 9 * 3600, 60):
        day, time_s = divmod(unix_s, DAY_S)
        pattern.observe(6000 if day in days and time_s // 3600 == 9 else 600, 60, unix_s)
    return pattern


def test_a_rise_of_most_days_is_expected_just_before_it_and_survives_a_restart():
    nine_s = 3 * DAY_S + 9 * 3600
    pattern = DailyPattern()
    pattern.load(json.loads(json.dumps(pattern_with_rises_on(0, 2).export())))
    assert [pattern.rise_rps(nine_s - before_s, 60) for before_s in (600, 30)] == [0, 90]
    assert pattern_with_rises_on(2).rise_rps(nine_s - 30, 60) == 0
    with pytest.raises(ValueError, match="damaged"):
        pattern.load([[1, -5.0]])


def view(name, make, utilisation, freq_khz=2_000_000, power_w=None, **changes):
    fields = {"top_khz": 2_000_000, "make": make, **changes}
    return NodeView(name, freq_khz, True, power_w, utilisation, 4, **fields)


def test_each_make_has_its_cost_at_full_speed_and_a_deploy_reaches_those_that_are_off():
    costs = RequestCosts()
    slow, fast = view("s", "slow", 0.5), view("f", "fast", 0.5 / 0.5**0.75, 1_000_000)
    for _ in range(5):
        costs.observe([slow, fast], 500, 2.0, {"s": 10, "f": 40})
    assert costs.by_make == pytest.approx({"slow": 0.04, "fast": 0.01})
    assert [costs.slowness(make) for make in ("fast", "slow")] == pytest.approx([1, 4**0.75])
    for _ in range(400):
        costs.observe([fast], 200, 2.0, {"f": 40})
    assert costs.by_make == pytest.approx({"slow": 0.08, "fast": 0.02}, rel=0.01)


def test_a_service_pays_only_for_its_part_of_a_shared_node():
    costs = RequestCosts()
    costs.observe([view("n", "board", 0.8, cpu_share=0.25)], 100, 2.0, {})
    assert costs.by_make == pytest.approx({"board": 0.016})


def test_the_queueing_formula_is_erlangs_for_exponential_requests():
    # One M/M/1 queue at a utilisation of 0.75 takes four times as long as its requests.
    limit = max_utilisation(LatencyTarget(100), Unqueued(25, 25, 1.0), 0.025, cores=1, nodes=1)
    assert limit == pytest.approx(0.75, abs=0.005)


def test_more_nodes_may_run_hotter_and_too_slow_a_node_carries_next_to_nothing():
    limits = [max_utilisation(P99, BLOG, 0.026, 4, nodes) for nodes in (1, 2, 8)]
    assert 0.6 < limits[0] < limits[1] < limits[2] < 0.9
    assert max_utilisation(P99, Unqueued(50, 90, 0.07), 0.04, 4, 8) == MIN_UTILISATION


def capacity_after(outcomes, rate_rps):
    """Return a node's capacity after some intervals at one rate, against that before them."""
    demand = ServiceDemand(P99, 20)
    sample = Sample(0, 0, 2 * rate_rps, Traffic(Counter({30: 2 * rate_rps})))
    capacities_rps = []
    for missed in [False, *outcomes]:
        demand.observe(sample, 2.0, [view("n", "board", rate_rps * 0.026 / 4)], {}, 0)
        demand.end_interval(missed, True, BLOG, 0)
        capacities_rps.append(demand.capacity_rps("board", 1))
    return capacities_rps[-1] / capacities_rps[0]


def test_misses_below_the_predicted_capacity_lower_it_but_bad_luck_and_overload_do_not():
    assert capacity_after([True] * 4, 30) < 0.5
    assert capacity_after([True], 80) == pytest.approx(0.95)
    assert [capacity_after([True], 30), capacity_after([True] * 4, 140)] == pytest.approx([1, 1])


def test_a_makes_power_is_learned_in_spite_of_one_wrong_sensor():
    makes = Makes()
    for busy in np.random.default_rng(0).uniform(0, 1, 300):
        powers_w = (3 + 5 * busy, 3 + 5 * busy, 900)
        makes.observe([view("n", "board", busy, power_w=power_w) for power_w in powers_w])
    restored = Makes()
    restored.load(json.loads(json.dumps(makes.export())))
    assert (restored["board"].rest_w, restored["board"].rise_w) == pytest.approx((3, 5), rel=0.02)


def test_a_service_whose_target_is_out_of_reach_spares_no_node():
    demand = ServiceDemand(P99, 20)
    demand.observe(
        Sample(0, 0, 60, Traffic(Counter({30: 60}))), 2.0, [view("n", "board", 0.2)], {}, 0
    )
    demand.end_interval(False, True, BLOG, 0)
    assert demand.is_known
    demand.set_target(LatencyTarget(50, "p99"))
    assert not demand.is_known
