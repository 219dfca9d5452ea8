"""These tests check the selectors `q-learning` and `sarsa` against costs that are made up."""

import itertools
from collections import Counter
from functools import partial
from random import Random

import pytest

from joulepace.pool.scheduling.selectors.base import Run
from joulepace.pool.scheduling.selectors.td_learning import TdSelector

NAMES = list("abcdefg")
SELECTORS = {
    "q-learning": partial(TdSelector, on_policy=False),
    "sarsa": partial(TdSelector, on_policy=True),
}


def run_calls(selector, cost_of, calls):
    """Let the selector choose for so many calls, and return its choices."""
    chosen = []
    for _ in range(calls):
        chosen.append(selector.choose())
        selector.learn(Run(chosen[-1], 1, 1, cost_of(chosen[-1]), 0.0))
    return chosen


@pytest.mark.parametrize("name", SELECTORS)
def test_updates_worked_by_hand(name):
    selector = SELECTORS[name](["a", "b"], Random(0), epsilon=0.0)
    costs = iter([10, 15, 25, 20])
    assert run_calls(selector, lambda _: next(costs), 4) == ["a", "a", "b", "b"]
    # The rewards are 1 - cost / 10: 0, -0.5, -1.5 and -1, for b-a, a-a, a-b and b-b.
    # Each row's best is still 0 when it is looked ahead to, so Q is 0.3 x the reward.
    assert selector.table.rows[0].q == pytest.approx([-0.15, -0.45])
    assert selector.table.rows[1].q == pytest.approx([0, -0.3])


@pytest.mark.parametrize(
    ("name", "expected"), [("q-learning", 0.3 * 0.1 * 5), ("sarsa", 0.3 * 0.1 * -2)]
)
def test_sarsa_looks_ahead_to_the_action_it_takes_and_q_learning_to_the_best(name, expected):
    selector = SELECTORS[name](["a", "b"], Random(0))
    selector.table.transfer(0, [-2.0, 5.0], "explored")
    # The first call is b-a with a reward of 0, and the next untried pair is a-a.
    run_calls(selector, lambda _: 10, 1)
    assert selector.table.rows[1].q[0] == pytest.approx(expected)


@pytest.mark.parametrize("name", SELECTORS)
def test_each_technique_first_follows_each_once(name):
    chosen = run_calls(SELECTORS[name](NAMES, Random(0)), lambda _: 1, 49)
    assert set(itertools.pairwise([chosen[-1], *chosen])) == set(itertools.product(NAMES, NAMES))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", ["q-learning", "sarsa"])
def test_the_cheapest_is_found_in_noise_and_again_after_a_change(name, seed):
    rng = Random(seed)
    selector = SELECTORS[name](NAMES, rng)

    def noisy_cost(best, technique):
        return (1 if technique == best else 1.5) * rng.uniform(1, 1.1)

    for best in "cf":
        chosen = run_calls(selector, partial(noisy_cost, best), 2000)
        assert Counter(chosen[-200:])[best] >= 170
