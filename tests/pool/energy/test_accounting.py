"""These tests check how power readings are charged to each loop and node."""

import pytest

from joulepace.pool.energy.accounting import MAX_READING_AGE_S, Account, EnergyAccounting
from joulepace.wire.node_info import Hardware, LentNode, Reading


def lent_node(name, basis="measured"):
    return LentNode(name, "board", basis, Hardware())


def open_accounts(*nodes):
    """Return the accounting, an account that always runs, and one that runs for a quarter."""
    accounting = EnergyAccounting()
    whole = Account(lambda now_s: now_s)
    quarter = Account(lambda now_s: now_s / 4)
    accounting.open(whole, 0.0)
    accounting.on_nodes(nodes, 0.0)
    accounting.open(quarter, 0.0)
    return accounting, whole, quarter


def test_a_loop_is_charged_for_its_share_of_each_reading():
    accounting, whole, quarter = open_accounts(lent_node("a"), lent_node("b", "modelled"))
    for now_s, power_w in enumerate([2.0, 6.0], 1):
        accounting.on_reading(Reading("a", power_w, 1.0), now_s)
        accounting.on_reading(Reading("b", 1.0, 1.0), now_s)
    usage = accounting.usage(quarter, 2.0)
    assert [(node.name, node.energy_j, node.basis) for node in usage.nodes] == [
        ("a", 2.0, "measured"),
        ("b", 0.5, "modelled"),
    ]
    assert (usage.energy_j, usage.basis, usage.problems) == (2.5, "modelled", ())
    assert accounting.usage(whole, 2.5).energy_j == pytest.approx(10 + 0.5 * 7)


def test_one_node_without_a_sensor_makes_the_total_unknown():
    accounting, whole, _ = open_accounts(lent_node("a"), lent_node("b", None))
    accounting.on_reading(Reading("a", 3.0, 1.0), 1.0)
    accounting.on_reading(Reading("b", None, 1.0), 1.0)
    usage = accounting.usage(whole, 1.0)
    assert (usage.energy_j, usage.basis) == (None, None)
    assert [node.energy_j for node in usage.nodes] == [3.0, None]
    assert usage.problems[0].startswith("b: it has no power sensor")


def test_time_without_readings_is_left_out_and_named():
    accounting, whole, _ = open_accounts(lent_node("a"))
    assert accounting.usage(whole, 1.0).energy_j is None
    accounting.on_reading(Reading("a", 3.0, 1.0), 1.0)
    accounting.on_reading(Reading("a", None, 1.0), 2.0)
    # The controller was away for 7 s.
    accounting.on_reading(Reading("a", 5.0, 1.0), 10.0)
    usage = accounting.usage(whole, 10.0)
    assert (usage.energy_j, usage.problems) == (8.0, ("a: 8 s have no reading, and are left out",))
    assert accounting.usage(whole, 10.1 + MAX_READING_AGE_S).energy_j == 8.0


def test_a_total_that_was_reported_never_falls():
    accounting, whole, _ = open_accounts(lent_node("a"))
    accounting.on_reading(Reading("a", 4.0, 1.0), 1.0)
    assert accounting.usage(whole, 3.0).energy_j == 12.0
    assert accounting.usage(whole, 1.1 + MAX_READING_AGE_S).energy_j == 12.0
    accounting.on_reading(Reading("a", 1.0, 3.0), 4.0)
    assert accounting.usage(whole, 4.0).energy_j == 12.0
    accounting.on_reading(Reading("a", 6.0, 1.0), 5.0)
    assert accounting.usage(whole, 5.0).energy_j == 13.0


def test_a_node_is_charged_for_only_while_it_is_lent():
    accounting, whole, _ = open_accounts(lent_node("a"))
    accounting.on_reading(Reading("a", 3.0, 1.0), 1.0)
    accounting.on_nodes([lent_node("b")], 2.0)
    accounting.on_reading(Reading("a", 3.0, 2.0), 3.0)
    accounting.on_reading(Reading("b", 10.0, 3.0), 3.0)
    accounting.on_nodes([lent_node("a"), lent_node("b")], 3.0)
    accounting.on_reading(Reading("a", 1.0, 1.0), 4.0)
    assert [node.energy_j for node in accounting.usage(whole, 4.0).nodes] == [7.0, 20.0]


def test_a_time_shorter_than_the_sensors_refresh_is_called_an_estimate():
    accounting, whole, _ = open_accounts(lent_node("a"))
    accounting.on_reading(Reading("a", 4.0, 0.0, refresh_s=0.264), 0.0)
    usage = accounting.usage(whole, 0.25)
    assert usage.energy_j == 1.0
    assert "rough estimate" in usage.problems[0]
