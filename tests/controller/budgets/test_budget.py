"""These tests check how a budget's watts are divided, and that no fault hands out too many."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from joulepace.controller.budgets.budget import Budget, NodeUse
from joulepace.controller.budgets.division import Claim, divide
from joulepace.controller.budgets.settings import BudgetSettings
from joulepace.wire.power_limit import LimitReport

WEB = Claim(0, 5, 9, 9)
BATCH = Claim(0, 5, 5, 12)


@pytest.mark.parametrize(
    ("max_w", "web_w", "batch_w"), [(25, 11, 14), (16, 9, 7), (14, 9, 5), (12, 7, 5), (8, 4, 4)]
)
def test_batch_work_gives_way_before_a_service(max_w, web_w, batch_w):
    shares_w = divide(max_w, {"web": WEB, "batch": BATCH})
    assert shares_w == pytest.approx({"web": web_w, "batch": batch_w})


claims = st.lists(st.floats(0, 1000), min_size=4, max_size=4).map(
    lambda watts: Claim(*sorted(watts))
)


@given(st.floats(0, 5000), st.dictionaries(st.text(max_size=2), claims, min_size=1))
def test_shares_add_up_to_the_budget_or_to_what_is_fixed(max_w, claims):
    fixed_w = sum(claim.fixed_w for claim in claims.values())
    assert sum(divide(max_w, claims).values()) == pytest.approx(max(max_w, fixed_w), abs=1e-6)


def online(power_w, held_w=None, shed="nothing", **changes):
    limit = None if held_w is None else LimitReport(held_w, shed, 1.0)
    return NodeUse("online", power_w, True, limit, **changes)


@pytest.fixture
def budget():
    """Give a budget of 20 W, of which two idle nodes hold half each."""
    budget = Budget(BudgetSettings("site", ("*",), 20, "file"))
    budget.on_time({"a": online(5), "b": online(5)})
    assert budget.shares_w == {"a": 10, "b": 10}
    return budget


def test_watts_move_only_once_they_are_confirmed_to_be_free(budget):
    busy = online(10, 10, "frequency")
    for _ in range(3):
        budget.on_time({"a": busy, "b": online(5, 10)})
    lowered_w = budget.shares_w["b"]
    assert budget.shares_w["a"] == 10 > lowered_w + 3
    budget.on_time({"a": busy, "b": online(5, lowered_w)})
    assert budget.shares_w["a"] == pytest.approx(20 - lowered_w, abs=0.01)


def test_the_file_lowers_the_budget_and_cannot_raise_it(budget):
    for file_w, share_w in ((12, 6), (50, 10)):
        budget.set_file_w(file_w)
        budget.on_time({node: online(5, budget.shares_w[node]) for node in "ab"})
        assert budget.shares_w == pytest.approx({"a": share_w, "b": share_w})


def test_a_lost_node_keeps_its_share_also_over_a_restart(budget):
    restarted = Budget(budget.settings)
    restarted.restore(budget.shares_w, 18)
    for each, left_w in ((budget, 10), (restarted, 8)):
        for _ in range(5):
            each.on_time({"a": online(10, each.shares_w["a"], "frequency"), "b": NodeUse("lost")})
        assert each.shares_w == {"a": left_w, "b": 10}


def test_a_node_without_a_reading_keeps_its_share(budget):
    for _ in range(5):
        busy = online(10, budget.shares_w["a"], "frequency")
        budget.on_time({"a": busy, "b": online(None, budget.shares_w["b"])})
    assert budget.shares_w["b"] > 8.5


def test_a_node_that_takes_no_limit_is_counted_at_its_reading(budget):
    budget.on_time({"a": online(5, 10), "old": NodeUse("online", 14)})
    assert budget.shares_w == {"a": 6}


def test_a_node_is_woken_only_once_the_others_have_made_room(budget):
    waking = NodeUse("waking", rest_w=5)
    budget.on_time({"a": online(5, 10), "b": online(5, 10), "c": waking})
    assert not budget.may_wake("c")
    budget.on_time({**{node: online(5, budget.shares_w[node]) for node in "ab"}, "c": waking})
    assert budget.may_wake("c")
    assert sum(budget.shares_w.values()) == pytest.approx(13.5)


def test_no_watts_are_held_for_a_boot_that_cannot_be_afforded(budget):
    budget.on_time({"a": online(9, 10), "b": online(9, 10), "c": NodeUse("waking", rest_w=9)})
    assert (budget.shares_w, budget.may_wake("c")) == ({"a": 10, "b": 10}, False)


def test_the_loss_of_the_only_running_node_leaves_room_to_wake_another():
    budget = Budget(BudgetSettings("site", ("*",), 100))
    budget.on_time({"a": online(5), "b": NodeUse("off", rest_w=5)})
    budget.on_time({"a": NodeUse("lost"), "b": NodeUse("waking", rest_w=5)})
    assert (budget.shares_w, budget.may_wake("b")) == ({"a": 50}, True)


def test_a_node_without_a_reading_gets_nothing_more(budget):
    for _ in range(20):
        held_w = budget.shares_w
        budget.on_time(
            {"a": online(1, held_w["a"]), "b": online(None, held_w["b"]), "c": online(None)}
        )
    assert (budget.shares_w["b"], budget.shares_w["c"]) == (10, 0)
