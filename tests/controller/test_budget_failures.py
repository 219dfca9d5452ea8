"""A budget fails closed when a node is lost during a cut, and when the controller crashes."""

from types import SimpleNamespace
from unittest import mock

from joulepace.controller.budgets.budget import Budget, NodeUse
from joulepace.controller.budgets.settings import BudgetSettings
from joulepace.controller.fleet_memory import FleetMemory
from joulepace.controller.problems import Problems
from joulepace.wire.power_limit import LimitReport

SETTINGS = BudgetSettings("site", ("*",), 40.0, "watts.txt")


def holding(max_w):
    return NodeUse("online", 5.0, True, LimitReport(max_w, "nothing", 1.0))


def test_a_node_that_is_lost_before_it_confirms_a_cut_counts_with_its_old_share():
    budget = Budget(SETTINGS)
    budget.on_time({"a": holding(20.0), "b": holding(20.0)})
    budget.set_file_w(30.0)
    budget.on_time({"a": holding(20.0), "b": holding(20.0)})
    budget.on_time({"a": holding(15.0), "b": NodeUse("lost")})
    assert budget.shares_w == {"a": 10.0, "b": 20.0}


def test_a_cut_is_saved_at_once_and_a_raise_may_wait():
    budget, store = Budget(SETTINGS), mock.Mock()
    arbiter = SimpleNamespace(planner=None, keeper=SimpleNamespace(budgets={"site": budget}))
    memory = FleetMemory(store, arbiter, SimpleNamespace(active={}), Problems("controller"))
    for now_s, watts in enumerate([30.0, 35.0, 20.0, 20.0]):
        budget.set_file_w(watts)
        memory.on_time(now_s)
    saved = [model for call in store.save_models.call_args_list for model in call.args[0].values()]
    assert [model["file_w"] for model in saved] == [30.0, 20.0]
