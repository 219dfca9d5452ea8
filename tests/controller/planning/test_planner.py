"""These tests check which nodes the planner keeps, for several services, makes and budgets."""

import dataclasses
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from joulepace.controller.planning.requests import CapacityRequest

from support.parking import IDLING, NODES, SWITCHING, Bench, SteadyDemand, bench_service

# A new board carries two and a half times the load of an old one, on less than half the power.
MIXED = {"old-1": ("old", 7.0), "old-2": ("old", 7.0), "new-1": ("new", 3.0), "old-3": ("old", 7.0)}


def mixed(load):
    return Bench(SWITCHING, makes=MIXED, demand=SteadyDemand(load, new=2.5))


def shared(other_settings=SWITCHING, nodes=NODES):
    return Bench(SWITCHING, others=[bench_service("shop", other_settings, nodes)])


def test_the_cheapest_makes_stay_on_wherever_they_are_listed():
    bench = mixed(1.0)
    bench.run(20)
    assert bench.online == {"new-1"}
    bench.set_load(2.5)
    bench.run(20)
    assert len(bench.online) == 2
    assert "new-1" in bench.online


def test_a_dear_node_is_traded_only_once_the_cheap_one_serves():
    bench = mixed(0.5)
    bench.change("new-1", admin="drain")
    bench.run(20)
    bench.change("new-1", admin="ready")
    bench.planner.adopt_parked(["new-1"])
    bench.boots = False
    assert "wake new-1" in bench.run(8)
    assert len(bench.online) == 1
    bench.boot("new-1")
    bench.run(10)
    assert bench.online == {"new-1"}


def test_traffic_follows_capacity_and_leans_to_the_cheaper_make_when_there_is_room():
    def share_of_new(load):
        bench = mixed(load)
        bench.run(0.1)
        shares = bench.services[0].grant.shares
        assert sum(shares.values()) == pytest.approx(1)
        assert shares["old-1"] == shares["old-3"]
        return shares["new-1"]

    assert share_of_new(4.39) == pytest.approx(2.5 / 5.5, rel=0.01)
    assert share_of_new(1.0) == pytest.approx(1.5 * 2.5 / 5.5)


def test_nodes_of_one_make_keep_the_operators_weights():
    bench = Bench(IDLING)
    bench.run(1)
    assert bench.services[0].grant.shares is None


def test_shared_nodes_must_carry_both_peaks_and_go_off_by_one_command():
    bench = shared()
    bench.set_load(0.6)
    bench.set_load(0.6, service=1)
    done = Counter(bench.run(20))
    assert (bench.online, done["drain c"], done["power-off c"]) == ({"a", "b"}, 2, 1)
    bench.set_load(1.5, service=1)
    bench.run(1)
    assert bench.all_serve()


def test_a_shared_node_waits_for_the_last_request_of_either_service():
    bench = shared()
    shop = bench.services[1].servers
    shop["c"] = shop["c"]._replace(requests=1)
    assert "power-off c" not in bench.run(10)
    shop["c"] = shop["c"]._replace(requests=0)
    assert "power-off c" in bench.run(1)


def test_a_node_of_a_service_that_cannot_park_stays_in_service():
    bench = shared(None, ["c"])
    bench.run(30)
    assert (bench.online, bench.servers["c"].admin) == ({"c"}, "ready")


def test_a_node_that_one_service_cannot_switch_is_only_idled():
    bench = shared(IDLING)
    bench.run(20)
    assert (bench.online, set(bench.parker.phases.values())) == (set(NODES), {"idle"})


def test_a_service_that_joins_or_falls_silent_gets_its_nodes_back():
    bench = shared()
    bench.run(20)
    bench.services, silent = bench.services[:1], bench.services[1]
    assert {"wake b", "wake c"} <= set(bench.run(3))
    assert silent.parker.phases
    bench = Bench(SWITCHING)
    bench.run(20)
    bench.planner.set_services({"blog": NODES, "shop": ["c"]})
    assert "wake c" in bench.run(0.1)


def swing(bench, times):
    """Make the load need three nodes and then two, and count each node's power cycles."""
    cycles = Counter()
    for _ in range(times):
        for load in (2.0, 1.2):
            bench.set_load(load)
            cycles.update(each[-1] for each in bench.run(8) if each.startswith("power-off"))
    return cycles


def test_cycles_are_rotated_and_limited_for_a_day():
    bench = Bench(dataclasses.replace(SWITCHING, max_cycles_per_day=2))
    assert swing(bench, 3) == dict.fromkeys(NODES, 1)
    assert swing(bench, 9) == dict.fromkeys(NODES, 1)
    assert bench.all_serve()
    bench.wait(4320)
    assert swing(bench, 1).total() == 1


def test_a_slow_boot_lengthens_the_forecast_and_the_wait():
    bench = Bench(SWITCHING)
    for node in NODES:
        bench.planner.records.on_woken(node, 0, was_off=True)
        bench.planner.records.on_booted(node, 600)
    assert [bench.run(intervals)[:1] for intervals in (30, 6)] == [[], ["drain c"]]
    assert bench.services[0].demand.lead_time_s == 600


def test_a_node_that_draws_as_much_when_off_stays_on():
    bench = Bench(SWITCHING)
    for node in NODES:
        bench.planner.records.on_off_reading(node, 5.0, 0)
    assert bench.run(100) == []


def test_a_budget_takes_nodes_at_once_and_keeps_them_off_whoever_governs():
    bench = Bench(SWITCHING)
    bench.set_load(2.2)
    bench.run(1)
    bench.budget_w = 12
    assert bench.run(0.3) == ["drain c", "maint c", "power-off c"]
    assert bench.planner.is_held_back("blog")
    assert bench.run(10, trusted=False) == []
    bench.restart(bench.parker.phases)
    assert bench.run(10, trusted=False) == []
    bench.budget_w = 20
    bench.run(1)
    assert bench.all_serve()
    assert not bench.planner.is_held_back("blog")


def test_a_budget_waits_only_ten_seconds_for_a_request():
    bench = Bench(SWITCHING)
    bench.set_load(2.2)
    bench.change("c", requests=1)
    bench.budget_w = 12
    assert bench.run(0.5) == ["drain c"]
    assert bench.run(0.3) == ["maint c", "power-off c"]


def test_no_budget_takes_the_last_nodes():
    bench = Bench(dataclasses.replace(SWITCHING, min_nodes=2))
    bench.budget_w = 1
    bench.run(10)
    assert len(bench.online) == 2


@given(st.lists(st.tuples(st.floats(0, 2), st.floats(0, 2), st.integers(1, 60)), max_size=6))
def test_services_that_share_nodes_always_have_one_and_get_all_back(loads):
    bench = shared(nodes=["b", "c"])
    for blog, shop, samples in loads:
        bench.set_load(blog)
        bench.set_load(shop, service=1)
        bench.run(samples / 10)
        for service in bench.services:
            assert any(each.admin == "ready" and each.healthy for each in service.servers.values())
    bench.run(4, trusted=False)
    assert bench.all_serve()


def test_a_budget_takes_nodes_that_have_no_cycles_left_or_whose_sensors_miss_most_power():
    bench = Bench(dataclasses.replace(SWITCHING, max_cycles_per_day=1))
    swing(bench, 3)
    bench.set_load(2.2)
    bench.run(5)
    bench.planner.makes["board"].unmetered_w = 60
    bench.budget_w = 8
    bench.run(1)
    assert len(bench.online) == 1


def test_a_node_is_not_recalled_if_its_budget_has_no_room_for_its_boot():
    bench = Bench(SWITCHING)
    bench.set_load(1.2)
    bench.run(5)
    bench.budget_w = 16
    bench.set_load(2.2)
    assert (bench.run(5), bench.planner.is_held_back("blog")) == ([], True)


def test_a_neighbour_of_unknown_needs_keeps_only_its_own_nodes():
    bench = shared(None, ["a"])
    bench.services[1].demand.is_known = False
    bench.run(30)
    assert bench.online == {"a"}


def test_a_board_that_needed_help_has_no_boot_time():
    records = Bench(SWITCHING).planner.records
    records.on_woken("a", 0, was_off=True)
    records.on_booted("a", 3600)
    assert records.boot_s("a") is None


def test_a_node_that_a_reload_drops_while_it_is_off_is_still_to_be_woken():
    bench = Bench(SWITCHING)
    bench.set_load(1.2)
    bench.run(5)
    bench.planner.set_services({"blog": ["a", "b"]})
    standings, demand = dict.fromkeys("ab", "serving"), bench.services[0].demand
    request = CapacityRequest("blog", demand, standings, True, SWITCHING, phases={"c": "off"})
    bench.planner.plan(request, [], bench.now_s)
    # A budget makes room only for a node that is to be woken, and no other may boot.
    assert bench.planner.is_to_wake("c")
