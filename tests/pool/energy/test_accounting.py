"""Joules for each loop and node."""

import pytest

from joulepace.pool.energy.accounting import LATE_S, Account, EnergyAccounting
from joulepace.wire.node_info import Hardware, LentNode, Reading


def node(name, basis="measured"):
    return LentNode(name, "board", basis, Hardware())


def metering(*nodes):
    """An account that runs all the time, and one that runs a quarter of it."""
    meter, whole, quarter = (
        EnergyAccounting(),
        Account(lambda now: now),
        Account(lambda now: now / 4),
    )
    meter.open(whole, 0.0)
    meter.on_nodes(nodes, 0.0)
    meter.open(quarter, 0.0)
    return meter, whole, quarter


def test_a_loop_pays_for_its_share_of_each_reading():
    meter, whole, quarter = metering(node("a"), node("b", "modelled"))
    for now_s, power_w in enumerate([2.0, 6.0], 1):
        meter.on_reading(Reading("a", power_w, 1.0), now_s)
        meter.on_reading(Reading("b", 1.0, 1.0), now_s)
    bill = meter.usage(quarter, 2.0)
    assert [(each.name, each.energy_j, each.basis) for each in bill.nodes] == [
        ("a", 2.0, "measured"),
        ("b", 0.5, "modelled"),
    ]
    assert (bill.energy_j, bill.basis, bill.problems) == (2.5, "modelled", ())
    assert meter.usage(whole, 2.5).energy_j == pytest.approx(10 + 0.5 * 7)


def test_one_node_without_a_sensor_makes_the_total_unknown():
    meter, whole, _ = metering(node("a"), node("b", None))
    meter.on_reading(Reading("a", 3.0, 1.0), 1.0)
    meter.on_reading(Reading("b", None, 1.0), 1.0)
    bill = meter.usage(whole, 1.0)
    assert (bill.energy_j, bill.basis) == (None, None)
    assert [each.energy_j for each in bill.nodes] == [3.0, None]
    assert bill.problems[0].startswith("b: it has no power sensor")


def test_time_without_readings_is_left_out_and_named():
    meter, whole, _ = metering(node("a"))
    assert meter.usage(whole, 1.0).energy_j is None
    meter.on_reading(Reading("a", 3.0, 1.0), 1.0)
    meter.on_reading(Reading("a", None, 1.0), 2.0)
    # The controller was away for 7 s.
    meter.on_reading(Reading("a", 5.0, 1.0), 10.0)
    bill = meter.usage(whole, 10.0)
    assert (bill.energy_j, bill.problems) == (8.0, ("a: 8 s have no reading, and are left out",))
    assert meter.usage(whole, 10.1 + LATE_S).energy_j == 8.0


def test_a_total_that_was_shown_never_falls():
    meter, whole, _ = metering(node("a"))
    meter.on_reading(Reading("a", 4.0, 1.0), 1.0)
    assert meter.usage(whole, 3.0).energy_j == 12.0
    assert meter.usage(whole, 1.1 + LATE_S).energy_j == 12.0
    meter.on_reading(Reading("a", 1.0, 3.0), 4.0)
    assert meter.usage(whole, 4.0).energy_j == 12.0
    meter.on_reading(Reading("a", 6.0, 1.0), 5.0)
    assert meter.usage(whole, 5.0).energy_j == 13.0


def test_a_node_is_paid_for_only_while_it_is_lent():
    meter, whole, _ = metering(node("a"))
    meter.on_reading(Reading("a", 3.0, 1.0), 1.0)
    meter.on_nodes([node("b")], 2.0)
    meter.on_reading(Reading("a", 3.0, 2.0), 3.0)
    meter.on_reading(Reading("b", 10.0, 3.0), 3.0)
    meter.on_nodes([node("a"), node("b")], 3.0)
    meter.on_reading(Reading("a", 1.0, 1.0), 4.0)
    assert [each.energy_j for each in meter.usage(whole, 4.0).nodes] == [7.0, 20.0]


def test_a_time_shorter_than_the_sensors_pace_is_called_an_estimate():
    meter, whole, _ = metering(node("a"))
    meter.on_reading(Reading("a", 4.0, 0.0, refresh_s=0.264), 0.0)
    bill = meter.usage(whole, 0.25)
    assert bill.energy_j == 1.0
    assert "rough estimate" in bill.problems[0]
