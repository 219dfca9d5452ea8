"""These tests check that our weights are set, and that the operator's always come back."""

from joulepace.controller.governor.parking import ServerState
from joulepace.controller.governor.weights import WeightSetter

SHARES = {"slow": 0.2, "fast": 0.8}
OURS = {"slow": 25, "fast": 100}
OPERATORS = {"slow": 10, "fast": 10}


def servers(weights, configured=10):
    return {
        node: ServerState("ready", True, 0, True, 0, weight, configured)
        for node, weight in weights.items()
    }


def in_force():
    setter = WeightSetter()
    assert setter.on_sample(SHARES, servers(OPERATORS)) == OURS
    assert setter.on_sample(SHARES, servers(OURS)) == {}
    return setter


def test_only_a_clear_change_of_shares_changes_a_weight():
    setter = in_force()
    assert setter.on_sample({"slow": 0.21, "fast": 0.79}, servers(OURS)) == {}
    assert setter.on_sample({"slow": 1, "fast": 2}, servers(OURS)) == {"slow": 50}


def test_the_operators_weights_come_back_and_are_kept_until_they_are_seen():
    setter = in_force()
    assert setter.on_sample(None, servers(OURS)) == setter.undo(servers(OURS)) == OPERATORS
    assert (setter.undo({}), len(setter.overrides)) == ({}, 2)
    assert (setter.undo(servers(OPERATORS)), setter.overrides) == ({}, {})


def test_they_come_back_after_a_crash_between_storing_a_weight_and_setting_it():
    setter = in_force()
    setter.on_sample({"slow": 1, "fast": 2}, servers(OURS))
    for seen in (OURS, {**OURS, "slow": 50}):
        assert WeightSetter(setter.overrides).undo(servers(seen)) == OPERATORS


def test_a_reload_with_new_weights_makes_those_the_operators():
    setter = in_force()
    assert setter.on_sample(SHARES, servers({"slow": 7, "fast": 7}, configured=7)) == OURS
    assert setter.undo(servers(OURS, configured=7)) == {"slow": 7, "fast": 7}


def test_a_weight_set_by_hand_stays_and_ends_ours_until_it_is_put_back():
    setter = in_force()
    assert setter.on_sample(SHARES, servers({**OURS, "slow": 3})) == {"fast": 10}
    assert setter.on_sample(SHARES, servers({"slow": 3, "fast": 10})) == {}
    assert setter.on_sample(SHARES, servers(OPERATORS)) == OURS


def test_no_weights_are_set_beside_a_server_that_would_keep_its_own():
    assert WeightSetter().on_sample(SHARES, servers({**OPERATORS, "agentless": 10})) == {}


def test_a_change_by_hand_is_seen_on_a_server_whose_weight_suited_us():
    setter, hundreds = WeightSetter(), {"slow": 100, "fast": 100}
    assert setter.on_sample(SHARES, servers(hundreds, 100)) == {"slow": 25}
    assert setter.on_sample(SHARES, servers({**OURS, "fast": 20}, 100)) == {"slow": 100}
    assert (setter.undo(servers({**hundreds, "fast": 20}, 100)), setter.overrides) == ({}, {})
