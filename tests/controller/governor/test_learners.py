"""These tests hold the five learners to examples worked out from the paper's equations.

The target is 80 ms throughout. Eq. 7 then pays 1 / slack for a success, with the slack floored at
8 ms, and 10 x slack / 80 for a miss.
"""

import dataclasses
from collections import Counter
from random import Random

import pytest

from joulepace.controller.governor.policies import POLICIES
from joulepace.controller.governor.policies.base import Decision, IntervalOutcome, PolicyConfig
from joulepace.controller.governor.policies.parameters import LearningSettings
from joulepace.controller.governor.policies.q_learning import load_range, state_of
from joulepace.controller.governor.policies.reward import reward
from joulepace.controller.governor.traffic import LatencyTarget
from joulepace.learning.table import Row
from joulepace.learning.transfer import probe_points

FREQS_KHZ = list(range(600_000, 2_000_001, 200_000))
LEARNERS = ["ce", "aes", "itlt", "islt", "isit-tql"]


def make(name, freqs_khz=FREQS_KHZ, **learning):
    """Make a learner with one state for each user, so that a load is its own state."""
    return POLICIES[name](
        PolicyConfig(
            LatencyTarget(80.0), freqs_khz, LearningSettings(**{"bin_growth": 0, **learning})
        ),
        Random(1),
    )


def teach(policy, load, action, latency_ms, next_load=None):
    policy.learn(IntervalOutcome(load, Decision(action, ""), action, latency_ms, next_load or load))


def step(policy, load, latency_of):
    decision = policy.choose(load)
    policy.learn(
        IntervalOutcome(load, decision, decision.action, latency_of(decision.action), load)
    )
    return decision


def shares(policy, load, draws=20_000):
    counts = Counter(policy.choose(load).action for _ in range(draws))
    return [counts[action] / draws for action in range(policy.table.actions)]


def test_the_defaults_are_the_papers():
    paper = {
        "alpha": 0.3, "gamma": 0.4, "beta0": 10, "beta1": 1, "tau": 1.5, "sigma": 10, "theta": 3,
        "s_min": 1, "s_dst": 2, "c_epsilon": 0.4, "theta_low": 1, "theta_high": 1,
        "n_times": 2, "a_skip": 1, "a_min": 5,
    }  # fmt: skip
    assert {key: getattr(LearningSettings(), key) for key in paper} == paper


@pytest.mark.parametrize(
    ("latency_ms", "unit", "expected"),
    [
        (60, "ms", 0.05),
        (60, "s", 50),
        (60, "fraction", 4),
        (79, "ms", 0.125),
        (80, "ms", 0.125),
        (120, "ms", -5),
        (120, "s", -5),
    ],
)
def test_reward(latency_ms, unit, expected):
    assert reward(latency_ms, 80, LearningSettings(slack_unit=unit)) == pytest.approx(expected)


@pytest.mark.parametrize("name", LEARNERS)
def test_the_q_update(name):
    policy = make(name)
    # Q(5,2) = 0.3 x (1/20 + 0.4 x 0) = 0.015
    teach(policy, 5, 2, 60, next_load=9)
    # Q(9,0) = 0.3 x (-5 + 0.4 x 0.015) = -1.4982
    teach(policy, 9, 0, 120, next_load=5)
    # Q(5,2) = 0.015 + 0.3 x (1/10 + 0.4 x 0.015 - 0.015) = 0.0423
    teach(policy, 5, 2, 70)
    assert policy.table.rows[5].q == pytest.approx([0, 0, 0.0423, 0, 0, 0, 0, 0])
    assert policy.table.rows[9].q == pytest.approx([-1.4982, 0, 0, 0, 0, 0, 0, 0])
    assert set(policy.table.rows) == {5, 9}


def test_ce_counts_visits():
    policy = make("ce")
    epsilons = []
    for latency_ms in (60, 500, 60):
        teach(policy, 5, 2, latency_ms)
        epsilons.append(policy.table.rows[5].epsilon)
    # 1 - e^-3, 1 - e^-1.5, 1 - e^-1
    assert epsilons == pytest.approx([0.950213, 0.776870, 0.632121], abs=1e-6)


@pytest.mark.parametrize("name", LEARNERS[1:])
def test_adaptive_epsilon_follows_the_size_of_updates(name):
    policy = make(name)
    # The error is -40, so Eq. 5 gives (1 - e^-1.2) / (1 + e^-1.2) / 8 + 7/8 = 0.537050 / 8 + 0.875.
    teach(policy, 5, 0, 400)
    assert policy.table.rows[5].epsilon == pytest.approx(0.942131, abs=1e-6)
    # The error is 0.05: 0.00075 / 8 + 0.875 x 0.942131.
    teach(policy, 5, 4, 60)
    assert policy.table.rows[5].epsilon == pytest.approx(0.824459, abs=1e-6)


def test_ce_explores_uniformly():
    policy = make("ce", FREQS_KHZ[:3])
    policy.load_rows({5: Row([-3, 0, 1.5], epsilon=0.6)})
    assert shares(policy, 5) == pytest.approx([0.2, 0.2, 0.6], abs=0.012)


def test_aes_explores_by_softmax():
    policy = make("aes", FREQS_KHZ[:3])
    policy.load_rows({5: Row([-3, 0, 1.5], epsilon=0.6)})
    # e^-2 : 1 : e is 0.03512 : 0.25950 : 0.70538. Times 0.6, and 0.4 more for the best.
    assert shares(policy, 5) == pytest.approx([0.0211, 0.1557, 0.8232], abs=0.012)


def test_ties_are_broken_at_random():
    policy = make("aes", FREQS_KHZ[:3])
    policy.load_rows({5: Row([0, -1, 0], epsilon=0)})
    assert shares(policy, 5) == pytest.approx([0.5, 0, 0.5], abs=0.012)


def with_donors(name, **learning):
    policy = make(name, FREQS_KHZ[:2], **learning)
    policy.load_rows(
        {
            7: Row([100, 100], epsilon=0.0),  # Too far.
            8: Row([1, 4], epsilon=0.1),
            9: Row([100, 100], epsilon=0.4),  # Not explored: the test is strict.
            10: Row([50, 50], epsilon=0.9),  # To be cleared, not added to.
            11: Row([-2, 1], epsilon=0.39),
        }
    )
    return policy


@pytest.mark.parametrize("name", ["itlt", "isit-tql"])
def test_borrowing(name):
    policy = with_donors(name)
    assert policy.choose(10) == Decision(1, "the best known for this load")
    # e^-2 : e^-1 is 0.268941 : 0.731059.
    row = policy.table.rows[10]
    assert row.q == pytest.approx([-1.193176, 1.806824], abs=1e-6)
    assert (row.epsilon, row.origin) == (0, "borrowed")


def test_borrowing_with_a_theta_for_each_side():
    policy = with_donors("itlt", theta_low=2.0, theta_high=1.0)
    policy.choose(10)
    # e^(-2/2) = e^(-1/1), so the donors weigh the same.
    assert policy.table.rows[10].q == pytest.approx([-0.5, 2.5])


def test_a_state_borrows_once():
    policy = with_donors("itlt")
    policy.choose(10)
    policy.load_rows({10: dataclasses.replace(policy.table.rows[10], q=[7, 7], epsilon=0.9)})
    policy.choose(10)
    assert policy.table.rows[10].q == [7, 7]


@pytest.mark.parametrize(
    ("name", "learning", "load"),
    [
        ("itlt", {}, 12),
        ("itlt", {"s_min": 2}, 10),
        *((name, {}, 10) for name in ("aes", "ce", "islt")),
    ],
)
def test_no_borrowing(name, learning, load):
    policy = with_donors(name, **learning)
    policy.choose(load)
    assert policy.table.peek(load).origin == "explored"


def test_one_sided_borrowing_is_an_option():
    policy = with_donors("itlt", one_sided_donors=True)
    policy.choose(12)
    assert policy.table.rows[12].q == pytest.approx([-2, 1])


@pytest.mark.parametrize(
    ("actions", "a_skip", "points"),
    [
        (8, 1, [0, 7, 2, 4, 6]),
        (5, 1, [0, 4, 2]),  # The paper's two examples.
        (7, 2, [0, 6, 3]),
        (4, 1, [0, 3]),
        (1, 1, [0]),
    ],
)
def test_probe_points(actions, a_skip, points):
    assert probe_points(actions, a_min=5, a_skip=a_skip) == points


@pytest.mark.parametrize("name", ["islt", "isit-tql"])
def test_probing(name):
    policy = make(name)
    latencies_ms = {0: [150, 170], 7: [30, 30], 2: [90, 102], 4: [44, 44], 6: [35, 45]}
    probes = [step(policy, 5, lambda action: latencies_ms[action].pop()) for _ in range(10)]
    assert [each.action for each in probes] == [0, 0, 7, 7, 2, 2, 4, 4, 6, 6]
    # The means, and the midpoints between them: 160, 128, 96, 70, 44, 42, 40, 30 ms.
    row = policy.table.rows[5]
    assert row.q == pytest.approx([-10, -6, -2, 1 / 10, 1 / 36, 1 / 38, 1 / 40, 1 / 50])
    assert (row.epsilon, row.origin) == (0, "probed")
    assert policy.choose(5) == Decision(3, "the best known for this load")


def test_interpolation_is_by_frequency_when_steps_are_uneven():
    policy = make("islt", [600_000, 700_000, 1_000_000], n_times=1)
    for _ in range(2):
        step(policy, 5, {0: 160, 2: 0}.get)
    assert policy.table.rows[5].q == pytest.approx([-10, -5, 1 / 80])


def test_isit_tql_stops_probing_when_donors_appear():
    policy = make("isit-tql")
    assert step(policy, 5, lambda action: 200).is_probe
    for state in (4, 6):
        policy.load_rows({state: Row([0, 0, 0, 0, 0, 1, 0, 0], epsilon=0)})
    assert policy.choose(5) == Decision(5, "the best known for this load")


def test_a_throttled_board_is_credited_with_what_ran_and_probing_still_ends():
    policy = make("islt")
    for _ in range(10):
        decision = policy.choose(5)
        policy.learn(IntervalOutcome(5, decision, min(decision.action, 1), 60, 5))
        if policy.table.rows[5].origin == "explored":
            assert policy.table.rows[5].q[2:] == [0] * 6
    assert not policy.choose(5).is_probe


@pytest.mark.parametrize("name", LEARNERS)
def test_each_settles_on_the_slowest_frequency_that_meets_the_target(name):
    policy = make(name)
    decisions = [step(policy, 5, lambda action: 84_000_000 / FREQS_KHZ[action]) for _ in range(400)]
    actions = Counter(each.action for each in decisions[-100:])
    # 1.0 GHz gives 84 ms and 1.2 GHz 70. Without probes, a learner may stay a little above that.
    assert actions.most_common(1)[0][0] in ([3] if "is" in name else [3, 4, 5, 6, 7])
    assert sum(count for action, count in actions.items() if action < 3) <= 3


@pytest.mark.parametrize("name", LEARNERS)
def test_a_slow_spell_does_not_leave_it_on_a_frequency_that_misses(name):
    policy = make(name)
    for slowdown, intervals in [(1, 100), (5, 30), (1, 300)]:
        latency_of = lambda action: slowdown * 55_000_000 / FREQS_KHZ[action]  # noqa: B023, E731
        actions = [step(policy, 5, latency_of).action for _ in range(intervals)]
    assert actions[-100:].count(0) <= 2


def test_bins_are_contiguous_and_few():
    states = [state_of(users, 0.2) for users in range(5001)]
    assert states[:4] == [0, 1, 2, 3]
    assert sorted(set(states)) == list(range(39))
    for users, state in enumerate(states):
        low, high = load_range(state, 0.2)
        assert low <= users < high


def test_thousands_of_users_are_learned():
    policy, rng = make("isit-tql", bin_growth=0.2), Random(2)
    met = []
    for _ in range(600):
        users = rng.uniform(1200, 3600)
        latency_of = lambda action: 35_000 * users / FREQS_KHZ[action]  # noqa: B023, E731
        met.append(latency_of(step(policy, users, latency_of).action) <= 80)
    assert len(policy.table.rows) <= 8
    assert sum(met[-200:]) >= 194
