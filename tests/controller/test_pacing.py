"""These tests check how a large fleet is paced. Here, a fleet of three is large."""

from dataclasses import replace

import pytest

from joulepace.controller import pacing
from joulepace.controller.budgets.settings import BudgetSettings
from joulepace.controller.store.database import open_store
from joulepace.wire.power_limit import LimitReport
from joulepace.wire.status import StatusQuery
from joulepace.wire.timeouts import DEFAULT_TIMEOUTS, Timeouts

from support.controller import MemoryController, borrow, hello, report

NODES = ("a", "b", "c")


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(pacing, "MAX_REPORTS_PER_S", 2)

    def start(**options):
        controller = MemoryController(store, tmp_path, **options)
        for name in NODES * 2:
            controller.send(name, replace(hello(name), keeps_pace=True, keeps_limits=True))
        return controller

    with open_store(tmp_path / "state.db") as store:
        yield start


@pytest.mark.parametrize(
    ("nodes", "timeouts", "pace_s"),
    [
        (2500, DEFAULT_TIMEOUTS, None),
        (2501, DEFAULT_TIMEOUTS, 2.0),
        (10_000, DEFAULT_TIMEOUTS, 3.0),
        (10_000, Timeouts(1.0, 60.0), 4.0),
        (10_000, Timeouts(1.0, 3.0), 1.5),
        (100, Timeouts(0.02, 6.0), 0.04),
    ],
)
def test_the_pace_grows_with_the_fleet_up_to_half_the_silence(nodes, timeouts, pace_s):
    assert pacing.pace_s(nodes, timeouts) == pace_s


def test_a_paced_node_is_renewed_by_the_clock_and_not_by_its_reports(start):
    controller = start()
    assert controller.send("a", report(), 2.4) == []
    controller.router.renew_paced(2.4)
    assert controller.received_by("a") == []
    controller.router.renew_paced(2.5)
    assert [orders.pace_s for orders in controller.received_by("a")] == [2.0]


@pytest.mark.parametrize("fields", [{}, {"keeps_pace": True, "metered_by": "a"}])
def test_an_earlier_agent_and_a_node_metered_elsewhere_are_not_paced(start, fields):
    controller = start()
    controller.send("d", replace(hello("d"), **fields))
    assert [orders.pace_s for orders in controller.send("d", report(), 1.0)] == [None]


def test_reports_that_may_wait_to_be_read_are_no_silence(start):
    controller = start()
    controller.router.on_heartbeat(7.0, backlog_s=2.0)
    assert len(controller.reporter.fleet.online()) == len(NODES)
    controller.router.on_heartbeat(7.0)
    assert not controller.reporter.fleet.online()


def test_a_node_that_a_program_steers_stops_being_paced(start):
    controller = start()
    controller.send("d", replace(hello("d", workers=1), keeps_pace=True))
    controller.send("program", borrow("p", d=(600_000,)))
    orders = controller.received_by("d")[-1]
    assert (orders.freqs_khz, orders.pace_s) == ((600_000,), None)


def test_the_status_of_a_paced_fleet_is_made_once_in_a_pace(start):
    controller = start()
    powers_w = []
    for now_s in (0.0, 1.9, 2.0):
        [status] = controller.send("viewer", StatusQuery(), now_s)
        powers_w.append(status.nodes[0].power_w)
        controller.send("a", report(), now_s)
    assert powers_w == [None, None, 2.0]


def test_shares_wait_for_a_renewal_unless_the_budget_falls(start):
    controller = start(budgets=[BudgetSettings(name="site", nodes=("*",), max_w=30.0)])
    for name in NODES:
        controller.send(name, report())
    assert not controller.power.on_time(0.0)
    controller.router.renew_paced(2.5)
    assert controller.received_by("a")[-1].limit.max_w == pytest.approx(10.0)
    controller.arbiter.keeper.budgets["site"].set_file_w(15.0)
    assert [node.name for node in controller.power.on_time(1.0)] == list(NODES)


def test_a_raise_that_a_paced_node_has_not_reported_yet_is_not_given_to_another(start):
    controller = start(budgets=[BudgetSettings(name="site", nodes=("*",), max_w=30.0)])
    for name in NODES:
        controller.send(name, replace(report(), limit=LimitReport(3.0, "nothing", 1.0)))
    controller.power.on_time(0.0)
    controller.router.renew_paced(2.5)
    controller.send("b", replace(report(), power_w=9.9, limit=LimitReport(10.0, "frequency", 0.5)))
    controller.power.on_time(3.0)
    assert controller.arbiter.keeper.limits["b"].max_w == pytest.approx(10.0)
