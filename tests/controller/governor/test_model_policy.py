"""These tests cover the `model` policy and its parts. The simulated figures are deterministic."""

import dataclasses
import json
import math
from collections import Counter
from random import Random

import numpy as np
import pytest

from joulepace.controller.governor.cycle import ControlCycle
from joulepace.controller.governor.interval import NodeView
from joulepace.controller.governor.policies import latency_budget
from joulepace.controller.governor.policies.base import Observation, PolicyConfig
from joulepace.controller.governor.policies.feedback import Bands, Gains, Pegasus, Pid
from joulepace.controller.governor.policies.model.curves import Curves
from joulepace.controller.governor.policies.model.policy import ModelPolicy
from joulepace.controller.governor.traffic import LatencyTarget, Sample, Traffic
from joulepace.learning.regression import Regression
from joulepace.sim.service.scenario import Scenario
from joulepace.sim.service.simulation import run_policy, run_seed, score
from joulepace.sim.service.workloads import WORKLOADS

from support import one_core

FREQS_KHZ = list(range(600_000, 2_000_001, 200_000))
CONFIG = PolicyConfig(LatencyTarget(80.0), FREQS_KHZ)
BLOG = Scenario(WORKLOADS["wordpress"], LatencyTarget(80.0), "daily", intervals=60)


def answered(**counts):
    return Traffic(Counter({int(ms[2:]): n for ms, n in counts.items()}))


def test_a_regression_is_bayesian_least_squares():
    rng = np.random.default_rng(0)
    rows = np.column_stack([np.ones(300), rng.random(300)])
    values = rows @ [1.0, 2.0] + rng.normal(0, 0.1, 300)
    regression = Regression([0, 0], [10, 10], drift=0, jump=0)
    for row, value in zip(rows, values, strict=True):
        regression.update(row, value, 0.01)
    mean, variance = regression.predict(np.array([[1, 0.5], [1, 5]]))
    assert regression.coefficients == pytest.approx(
        np.linalg.lstsq(rows, values, rcond=None)[0], abs=0.02
    )
    assert math.sqrt(variance[0]) == pytest.approx(0.1 / math.sqrt(300), rel=0.3)
    assert (mean[0], variance[1] > 100 * variance[0]) == (pytest.approx(2, abs=0.02), True)


def test_a_regression_shrugs_off_one_outlier_and_follows_a_change():
    rng, one = Random(0), np.ones(1)
    regression = Regression([0], [10], drift=0, jump=0.5)
    assert not any(regression.update(one, rng.gauss(1, 0.01), 1e-4) for _ in range(200))
    regression.update(one, 50, 1e-4)
    # One reading may raise the alarm, and still hardly moves the fit.
    assert regression.coefficients[0] == pytest.approx(1, abs=0.1)
    for _ in range(100):
        regression.update(one, rng.gauss(1, 0.01), 1e-4)
    assert sum(regression.update(one, rng.gauss(1.3, 0.01), 1e-4) for _ in range(3)) >= 1
    assert regression.coefficients[0] == pytest.approx(1.3, abs=0.03)


@pytest.mark.parametrize(
    ("so_far", "allowed_ms"),
    [
        (Traffic(), 80),
        (answered(ms60=100), 100),
        (answered(ms120=100), 40),
        (answered(ms200=100), 0),
        (Traffic(Counter({1: 100}), Counter({0: 1})), 0),
    ],
)
def test_the_guard_for_a_mean(so_far, allowed_ms):
    assert latency_budget.allowed_ms(LatencyTarget(80.0), so_far, 100, z_score=1) == allowed_ms


def test_the_guard_for_a_percentile_counts_slow_requests():
    def allowed_ms(slow, z_score=0):
        return latency_budget.allowed_ms(
            LatencyTarget(80.0, "p95"), answered(ms10=1000 - slow, ms81=slow), 1000, z_score
        )

    assert allowed_ms(0) > 80 == pytest.approx(allowed_ms(50), rel=0.01)
    assert allowed_ms(50) > allowed_ms(50, z_score=2) > allowed_ms(100) > allowed_ms(101) == 0


def feed(policy, latency_ms):
    traffic = Traffic(Counter({latency_ms: 100}))
    policy.observe(Observation(Sample(10, 0, 100, traffic), 2.0, [], answered(ms1=1), 10.0, 20.0))
    return policy.best_known(0).action


def test_pid_by_hand():
    policy = Pid(CONFIG, gains=Gains(set_point=0.5, proportional=1, integral=2, derivative=0))
    # The errors are -ln 2, -ln 2 and 0. From 7: -1.39, -1.39, and then +0.69 for the change.
    assert [feed(policy, ms) for ms in (20, 20, 40)] == [6, 4, 5]


def test_pegasus_by_hand():
    policy = Pegasus(CONFIG, bands=Bands(panic=1.35, high=1, low=0.8, descent=1))
    assert [feed(policy, ms) for ms in (30, 30, 30, 70, 90, 30, 110)] == [6, 5, 4, 4, 5, 4, 7]


def settle(
    latency_of,
    power_of=lambda ghz: ghz,
    busy_of=lambda ghz: 0.1 / ghz,
    policy=None,
    estimated=False,
):
    """Run a noiseless service for ten intervals, and return each sample's frequency in GHz."""
    cycle, ran = ControlCycle(policy or ModelPolicy(CONFIG), 20.0), []
    for now_s in range(-2, 200, 2):
        ghz = (cycle.freq_khz or 2_000_000) / 1e6
        ran.append(ghz)
        traffic = Traffic(Counter({round(latency_of(ghz)): 100}))
        if estimated:
            traffic = Traffic(estimated=100, estimated_ms=100 * latency_of(ghz))
        node = NodeView("n", round(ghz * 1e6), True, power_of(ghz), busy_of(ghz), 4, "board")
        cycle.on_sample(Sample(500, 0, 100, traffic), [node], now_s)
    return ran


@pytest.mark.parametrize("estimated", [False, True])
def test_it_descends_to_the_limit_and_never_far_past_it(estimated):
    ran = settle(lambda ghz: 90 / ghz, estimated=estimated)
    assert (ran[0], set(ran[-30:])) == (2.0, {1.2})
    assert min(ran) >= 1.0


def test_the_slowest_is_not_always_the_cheapest():
    ran = settle(lambda ghz: 20, power_of=lambda ghz: 3 + 2 * (ghz - 1.3) ** 2)
    assert set(ran[-30:]) <= {1.2, 1.4}


def test_a_sensor_that_shows_no_difference_leaves_it_at_the_slowest():
    assert set(settle(lambda ghz: 20, power_of=lambda ghz: 2.0)[25:]) == {0.6}


def test_it_does_without_power_and_utilisation():
    assert settle(lambda ghz: 90 / ghz, lambda ghz: None, lambda ghz: None)[-1] == 1.2


def test_a_service_that_waits_on_something_else_runs_slowly():
    assert settle(lambda ghz: 70 + 2 / ghz)[-1] == 0.6


def test_a_target_out_of_reach_holds_full_speed():
    assert set(settle(lambda ghz: 200 / ghz)) == {2.0}


def test_what_it_learned_survives_json():
    first, second = ModelPolicy(CONFIG), ModelPolicy(CONFIG)
    settle(lambda ghz: 70 + 2 / ghz, policy=first)
    second.load_model(json.loads(json.dumps(first.export_model())))
    assert settle(lambda ghz: 70 + 2 / ghz, policy=second).index(0.6) <= 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"workload": WORKLOADS["mobilenet"], "target": LatencyTarget(300.0), "shape": "sudden"},
        {"target": LatencyTarget(80.0, "p95")},
        {"open_loop": True},
        {"users": 3600},
        {"slowness": (1, 1.5)},
        {"event": "deploy"},
        {"event": "node-loss"},
        {"event": "target-cut"},
    ],
    ids=lambda changes: str(list(changes.values())[-1:]),
)
def test_it_is_safe_from_the_start_and_near_the_oracle(changes):
    result = run_seed(dataclasses.replace(BLOG, **changes), ["model", "oracle"], seed=500)["model"]
    assert result["qsr"] >= 0.95
    assert result["saving_captured"] >= 0.88


@pytest.mark.slow
def test_pooled_connections_are_not_mistaken_for_users():
    """A proxy in front keeps 120 connections open, whatever the load and the latency."""

    class Pooled(ModelPolicy):
        def __init__(self, config, rng):
            super().__init__(dataclasses.replace(config, signal="connections"))

        def observe(self, step):
            super().observe(
                dataclasses.replace(step, sample=dataclasses.replace(step.sample, connections=120))
            )

    case = dataclasses.replace(BLOG, open_loop=True)
    result = score(
        case, *(run_policy(case, each, 500) for each in (Pooled, "performance", "oracle"))
    )
    assert result["qsr"] >= 0.95
    assert result["saving_captured"] >= 0.85


@pytest.mark.slow
def test_the_guard_helps_the_q_learners():
    plain, guarded = (
        run_seed(dataclasses.replace(BLOG, guard=each), ["isit-tql"], seed=500)["isit-tql"]
        for each in (False, True)
    )
    assert guarded["qsr"] >= 0.95 > 0.9 >= plain["qsr"]


@pytest.mark.slow
def test_powering_off_beats_any_frequency():
    results = run_seed(
        dataclasses.replace(BLOG, intervals=150, parking="power-off"), ["model", "oracle"], 500
    )
    assert results["model"]["qsr"] >= 0.98
    assert results["model"]["energy_j"] < 0.95 * results["oracle"]["energy_j"]


@pytest.mark.slow
@pytest.mark.parametrize(("keep_alive", "unknown_share"), [(True, 0), (False, 0), (False, 0.15)])
def test_one_core_with_few_requests_is_not_run_into_a_queue(keep_alive, unknown_share):
    qsr, mean_khz = one_core.run(ModelPolicy, 20, keep_alive, unknown_share)
    assert qsr >= 0.98
    assert mean_khz < 1_300_000


def test_a_sample_without_utilisation_is_not_learned_as_an_idle_one():
    policy, sample = ModelPolicy(CONFIG), Sample(9, 1, 50, answered(ms70=50))
    for busy in (0.9, None):
        before = policy.export_model()["curves"]
        policy.observe(
            Observation(sample, 2, [NodeView("a", 10**6, True, None, busy, 4)], Traffic(), 9, 20)
        )
        assert (policy.export_model()["curves"] == before) is (busy is None)


def test_power_is_not_learned_from_a_node_under_its_own_governor():
    steered = NodeView("a", 600_000, True, 3.0, 0.5, 4)
    free = NodeView("b", 600_000, False, 9.0, 0.5, 4)
    alone, mixed = Curves(), Curves()
    for _ in range(3):
        alone.learn_power([steered], 2_000_000)
        mixed.learn_power([free, steered, free], 2_000_000)
    at_that_point = "", np.array([0.3]), np.array([0.5])
    assert mixed.power_w(*at_that_point) == alone.power_w(*at_that_point) == pytest.approx(3, 0.02)
