import dataclasses
import decimal
from types import SimpleNamespace

import numpy as np
import pytest

from joulepace.pool.checks.comparison import Comparison
from joulepace.pool.execution._execution import Budget


@dataclasses.dataclass
class Row:
    values: np.ndarray


@pytest.mark.parametrize(
    "make",
    [
        lambda x: np.array([x, np.nan, np.inf]),
        lambda x: np.array([1j * x]),
        lambda x: np.array([[1e15, x]] * 3),
        lambda x: [np.array([1e15, x])],
        lambda x: np.ma.array([x, 1], mask=[False, True]),
        lambda x: np.array([(x, 1)], "f8,i4"),
        lambda x: (np.zeros(1), [x]),
        lambda x: {"a": [{"b": (x, "text", None)}]},
        lambda x: [Row(np.array([x])), SimpleNamespace(day=np.datetime64("NaT", "D"))],
        lambda x: [decimal.Decimal(f"{x:.12f}")],
    ],
)
def test_only_the_last_digits_may_differ(make):
    comparison = Comparison(make(1.0))
    assert comparison.are_same(make(1.0), make(1 + 1e-15))
    assert not comparison.are_same(make(1.0), make(1 + 1e-10))


def test_a_sum_that_cancels_is_judged_by_the_rows_around_it():
    ours, theirs = np.array([1e-17]), np.array([-2e-17])
    assert Comparison(np.array([0.0, 5.0, 6.0])).are_same(ours, theirs)
    assert not Comparison(theirs).are_same(ours, theirs)


@pytest.mark.parametrize("cost_s", [0.0002, 0.005, 0.3])
def test_checks_take_their_share_of_the_time_after_the_first_calls(cost_s):
    budget, spent_s = Budget(first_calls=32, share=0.01, per_call_s=0, max_credit_s=0), 0.0
    for call in range(100_000):
        if budget.allows(cost_s, 1e9 + 0.01 * call):
            budget.charge(cost_s)
            spent_s += cost_s
    assert spent_s == pytest.approx(10, abs=1.5)
