"""The default policy with rules, on the simulated plant and with the faults that nodes have."""

import dataclasses
import json
from collections import Counter
from random import Random
from statistics import fmean

import pytest

from joulepace.controller.governor.interval import NodeView
from joulepace.controller.governor.policies import latency_budget
from joulepace.controller.governor.policies.base import Observation, PolicyConfig
from joulepace.controller.governor.policies.model.ceiling import Ceiling
from joulepace.controller.governor.policies.model.latency_scale import LatencyScale
from joulepace.controller.governor.policies.model.policy import ModelPolicy
from joulepace.controller.governor.policies.model.run_queues import (
    LIMIT_MEMORY_SAMPLES,
    NodeQueue,
    RunQueues,
)
from joulepace.controller.governor.traffic import LatencyTarget, Sample, Traffic
from joulepace.sim.service.policy_driver import PolicyDriver
from joulepace.sim.service.scenario import Scenario
from joulepace.sim.service.simulation import run_policy, run_seed
from joulepace.sim.service.workloads import WORKLOADS
from joulepace.wire.speed_rule import RunQueue

FREQS_KHZ = list(range(600_000, 2_000_001, 200_000))
P99 = LatencyTarget(150.0, "p99")
BURSTY = Scenario(WORKLOADS["wordpress"], P99, "bursty", intervals=30, open_loop=True)
ONE_NODE = dataclasses.replace(BURSTY, shape="daily", nodes=1, peak=0.4, intervals=40)
SEED = 500


def seeing(change):
    """Return a policy factory whose nodes' readings pass through `change(node, sample number)`."""

    class Misled(ModelPolicy):
        samples = 0

        def observe(self, observation):
            nodes = [change(node, self.samples) for node in observation.nodes]
            self.samples += 1
            super().observe(dataclasses.replace(observation, nodes=nodes))

    return Misled


def run(scenario, prepare=lambda plant: None, policy=ModelPolicy):
    """Return each interval's rail energy, whether it met the target, and the policy."""
    plant, made = scenario.plant(SEED), []
    prepare(plant)
    driver = PolicyDriver(
        plant, scenario, lambda *args: made.append(policy(*args)) or made[0], Random(0)
    )
    totals = [driver.run_interval() for _ in range(scenario.intervals)]
    met = [scenario.target.latency_ms(each.traffic) <= scenario.target.target_ms for each in totals]
    return [each.rail_energy_j for each in totals], met, made[0]


@pytest.fixture(scope="module")
def saving_kept():
    """Give a function for the share of the saving that a policy keeps in the last ten intervals."""
    full_j, clean_j = (
        sum(result.rail_energy_j for result in run_policy(ONE_NODE, name, SEED)[30:])
        for name in ("performance", "model")
    )
    assert clean_j < 0.5 * full_j
    return lambda policy: (full_j - sum(run(ONE_NODE, policy=policy)[0][30:])) / (full_j - clean_j)


@pytest.mark.slow
def test_on_bursts_it_is_as_safe_as_the_kernel_on_far_less_energy():
    results = run_seed(BURSTY, ["model", "ondemand", "schedutil"], SEED)
    assert results["model"]["qsr"] == results["ondemand"]["qsr"] == 1
    assert results["model"]["rail_energy_j"] < 0.75 * results["schedutil"]["rail_energy_j"]


@pytest.mark.slow
def test_at_light_load_it_uses_less_than_schedutil():
    light = dataclasses.replace(BURSTY, shape="daily", peak=0.15, target=LatencyTarget(150.0))
    results = run_seed(light, ["model", "schedutil"], SEED)
    assert results["model"]["qsr"] == 1
    assert results["model"]["rail_energy_j"] < 0.85 * results["schedutil"]["rail_energy_j"]


@pytest.mark.slow
@pytest.mark.parametrize(("wrong", "factor"), [(0, 0.7), (1, 1.5), (0, 0.01), (2, 100), (20, 0.01)])
def test_one_wrong_power_reading_leaves_no_mark(saving_kept, wrong, factor):
    def change(node, sample):
        return dataclasses.replace(node, power_w=node.power_w * (factor if sample == wrong else 1))

    assert saving_kept(seeing(change)) > 0.95


@pytest.mark.slow
def test_nor_does_a_minute_of_them_at_the_start(saving_kept):
    def change(node, sample):
        # The slower frequencies look costly just while they are first tried.
        return dataclasses.replace(node, power_w=node.power_w * (1.5 if 3 < sample < 33 else 1))

    assert saving_kept(seeing(change)) > 0.95


@pytest.mark.slow
def test_nor_does_one_reading_in_twenty(saving_kept):
    rng = Random(1)

    def change(node, sample):
        factor = 10 ** rng.uniform(-2, 2) if rng.random() < 0.05 else 1
        return dataclasses.replace(node, power_w=node.power_w * factor)

    assert saving_kept(seeing(change)) > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("follows_rules", [True, False])
def test_a_clock_that_jitters_has_no_effect(follows_rules):
    rng = Random(1)

    def jittering(share):
        def change(node, sample):
            freq_khz = round(node.freq_khz * (1 + rng.uniform(-share, share)))
            return dataclasses.replace(node, freq_khz=freq_khz, follows_rules=follows_rules)

        return sum(run(ONE_NODE, policy=seeing(change))[0])

    assert jittering(0.0005) == pytest.approx(jittering(0), rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("follows_rules", [True, False])
def test_parking_plans_with_the_frequency_that_nodes_can_hold(follows_rules):
    scenario = dataclasses.replace(
        BURSTY,
        target=LatencyTarget(80.0),
        shape="daily",
        intervals=100,
        peak=0.55,
        parking="power-off",
    )
    policy = seeing(lambda node, sample: dataclasses.replace(node, follows_rules=follows_rules))

    plants = []

    def prepare(plant):
        plants.append(plant)
        plant.limit_clock(1_400_000)

    _, met, _ = run(scenario, prepare, policy)
    assert fmean(met) >= 0.98
    assert not all(map(plants[0].is_up, plants[0].nodes))


@pytest.mark.slow
def test_niced_work_changes_neither_the_floor_nor_the_capacity():
    def learned(niced):
        _, met, policy = run(ONE_NODE, lambda plant: plant.set_tasks(niced=niced))
        assert all(met)
        return policy.best_known(0).rules["node-1"], policy.learned()[-1].load_to

    (rule, capacity_rps), (niced_rule, niced_capacity_rps) = learned(0), learned(3)
    assert (rule.background_tasks, niced_rule.background_tasks) == (0, 3)
    assert niced_rule.floor_khz <= rule.floor_khz + 100_000
    assert niced_capacity_rps == pytest.approx(capacity_rps, rel=0.1)


@pytest.mark.slow
def test_a_queue_that_waits_for_a_few_workers_is_answered_too():
    _, met, _ = run(BURSTY, lambda plant: plant.set_tasks(workers=4))
    # It takes one burst to find that out.
    assert met.count(False) <= 1


def test_without_traffic_every_kind_of_node_runs_slowest():
    policy = ModelPolicy(PolicyConfig(P99, FREQS_KHZ, lowest_khz=200_000))
    nodes = [
        NodeView("new", 2_000_000, True, 5.0, 0.0, 4, "one board", follows_rules=True),
        NodeView("old", 1_500_000, True, 3.0, 0.0, 4, "another"),
    ]
    decisions = []
    for number in range(40):
        traffic = Traffic(Counter({140: 300} if number < 5 else {}))
        observation = Observation(Sample(0, 0, traffic.requests, traffic), 2, nodes, traffic, 9, 20)
        policy.observe(observation)
        decisions.append(
            policy.choose(0) if number % 10 == 0 else policy.adjust(observation, decisions[-1])
        )
    assert {(each.action, each.rules["new"].idle_khz) for each in decisions[8:]} == {(0, 200_000)}


def test_a_rule_stays_within_the_configured_frequencies():
    policy = ModelPolicy(PolicyConfig(P99, [1_000_000, 1_400_000]))
    node = NodeView(
        "a", 10**6, True, None, 0.1, 4, follows_rules=True, run_queue=RunQueue(1, 1, 0, 2)
    )
    traffic = Traffic(Counter({5: 100}))
    for _ in range(20):
        policy.observe(Observation(Sample(1, 0, 100, traffic), 2, [node], Traffic(), 9, 20))
        rule = policy.choose(0).rules["a"]
    assert (rule.idle_khz, rule.floor_khz, rule.ceiling_khz) == (10**6, 10**6, 1_400_000)


@pytest.mark.slow
def test_what_it_learned_of_rules_survives_json():
    _, _, first = run(dataclasses.replace(ONE_NODE, intervals=5))
    second = ModelPolicy(first.config)
    second.load_model(json.loads(json.dumps(first.export_model())))
    assert second.export_model()["rule"] == first.export_model()["rule"] is not None


@pytest.mark.parametrize(
    ("clocks_mhz", "ceiling_mhz"), [((1400, 900), 1400), ((900, 900, 2000), 2000)]
)
def test_a_ceiling_is_seen_under_a_rule_and_a_varying_clock_is_none(clocks_mhz, ceiling_mhz):
    ceiling = Ceiling(2_000_000)
    busy = NodeView("a", 1_700_000, True, None, 0.9, 4, run_queue=RunQueue(6, 40, 1, 9))
    for clock_mhz in clocks_mhz * 12:
        ceiling.observe([dataclasses.replace(busy, clock_khz=1000 * clock_mhz)], 0)
    assert ceiling.khz == 1000 * ceiling_mhz
    ceiling.observe([dataclasses.replace(busy, clock_khz=2_000_000)], 0)
    assert ceiling.khz == 2_000_000


def test_a_cap_that_the_kernel_shows_is_a_ceiling_though_the_mean_stays_within_it():
    ceiling = Ceiling(2_000_000)
    queue = RunQueue(6, 40, 1, 9)
    capped = NodeView("a", 1_200_000, True, None, 0.9, 4, run_queue=queue, cap_khz=1_200_000)
    for _ in range(20):
        ceiling.observe([dataclasses.replace(capped, clock_khz=1_200_000)], 0)
    assert ceiling.khz == 1_200_000


def test_the_scale_finds_a_tail_and_forgets_a_bad_start():
    rng, scale = Random(0), LatencyScale()
    for number in range(700):
        factor = 10 if number < 3 else 1
        times_ms = Counter(round(factor * 3 * rng.uniform(50, 150)) for _ in range(100))
        scale.observe(Traffic(times_ms), slowdown=3)
    assert scale.mean_ms() == pytest.approx(100, rel=0.05)
    assert scale.ratio_exceeded_by(0.1) == pytest.approx(1.4, rel=0.05)


@pytest.mark.parametrize(
    ("counts", "requests", "utilisation", "expected"),
    [
        # Two tasks are always there, and the service has hardly a request.
        (RunQueue(2.3, 5.6, 2, 4), 0.4, 0.55, (2, None, 4)),
        # The service's own long queue is no background.
        (RunQueue(9, 85, 5, 14), 9.5, 1.0, (0, None, 4)),
        (RunQueue(3.9, 15.3, 0, 4), 30, 0.97, (0, 4, 4)),
        # A stray task or two does not hide a limit on workers.
        (RunQueue(4.0, 16.2, 0, 7), 30, 0.97, (0, 4, 4)),
        (RunQueue(6, 40, 0, 11), 6.5, 0.25, (0, None, 1)),
    ],
)
def test_background_tasks_and_limits_on_workers_and_cores(counts, requests, utilisation, expected):
    queue, node = NodeQueue(), NodeView("a", 10**6, True, None, utilisation, 4, run_queue=counts)
    queue.observe(node, requests)
    assert (queue.background_tasks, queue.max_tasks, queue.usable_cores(node)) == expected


def test_limits_that_no_longer_show_are_forgotten():
    queue = NodeQueue()
    node = NodeView("a", 10**6, True, None, 0.25, 4, run_queue=RunQueue(4, 16, 0, 4))
    queue.observe(node, 30)
    assert (queue.max_tasks, queue.usable_cores(node)) == (4, 1)
    calm = dataclasses.replace(node, utilisation=0.1, run_queue=RunQueue(0.4, 0.6, 0, 2))
    for _ in range(LIMIT_MEMORY_SAMPLES + 1):
        queue.observe(calm, 0.4)
    assert (queue.max_tasks, queue.usable_cores(node)) == (None, 4)


def test_a_burst_of_niced_work_is_no_limit_on_cores():
    queue = NodeQueue()
    counts = RunQueue(9, 90, 0, 13)
    node = NodeView("a", 10**6, True, None, 0.1, 4, run_queue=counts, niced_cores=3.2)
    queue.observe(node, 0.4)
    assert queue.usable_cores(node) == 4


def test_the_queue_of_a_node_that_gets_most_requests_is_no_background():
    favoured = NodeView("a", 10**6, True, None, 1.0, 4, run_queue=RunQueue(9, 85, 6, 12))
    spare = NodeView("b", 10**6, True, None, 0.1, 4, run_queue=RunQueue(0.4, 0.6, 0, 2))
    queues, traffic = RunQueues(), Traffic(Counter({100: 188}))
    for _ in range(5):
        queues.observe(
            Observation(Sample(9, 9, 188, traffic), 2, [favoured, spare], traffic, 9, 20)
        )
    assert queues.by_node["a"].background_tasks == 0


@pytest.mark.parametrize("index", [1.5, -1, 10**6, "1"])
def test_a_damaged_histogram_is_refused(index):
    with pytest.raises(ValueError, match="damaged"):
        LatencyScale().load({"log_mean_ms": 3.0, "counts": [[index, 1.0]]})


def test_the_share_of_slow_requests_is_planned_for_the_tightest_count():
    def share(least, most, **counts):
        so_far = Traffic(Counter({int(ms[2:]): count for ms, count in counts.items()}))
        return latency_budget.safe_slow_share(P99, so_far, least, most)

    # Of 99 requests none may be slow, of 150 one, and of 10,000 a hundred.
    assert share(10, 150) == share(99, 99) == latency_budget.NONE_SPARE_COUNT / 99
    assert share(10, 150) < share(150, 150) < share(10_000, 10_000) < 0.01
    assert share(50, 50, ms10=100, ms151=2) == 0


def test_a_lagging_sample_does_not_weaken_the_rule():
    policy = ModelPolicy(PolicyConfig(P99, FREQS_KHZ))
    node = NodeView("a", 2_000_000, True, None, 0.1, 4, follows_rules=True)
    traffic = Traffic(Counter({5: 100}))
    observed = Observation(Sample(1, 0, 100, traffic), 2, [node], Traffic(), 9, 20)
    policy.observe(observed)
    first = policy.choose(0)
    assert policy.adjust(dataclasses.replace(observed, is_lagging=True), first) is first
    assert policy.adjust(observed, first).rules["a"].floor_khz < first.rules["a"].floor_khz
