"""These tests check how the requests of several services are merged, and their node is split."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from joulepace.controller.node import Node
from joulepace.controller.node_requests import NodeRequest, merge
from joulepace.controller.node_sharing import LOOPS, ServiceUse, split_node
from joulepace.wire.speed_rule import SpeedRule

from support.controller import hello

NODE = Node("n", hello("n"))
TOP_KHZ = 2_000_000


def with_rule(floor_khz, knee_tasks=4, top_tasks=8):
    slope = (TOP_KHZ - floor_khz) / (top_tasks - knee_tasks)
    return NodeRequest((floor_khz,), 1.0, SpeedRule(floor_khz, TOP_KHZ, 200_000, knee_tasks, slope))


def khz_at(rule, tasks):
    return min(
        rule.floor_khz + rule.khz_per_task * max(tasks - rule.knee_tasks, 0), rule.ceiling_khz
    )


requests = st.builds(with_rule, st.integers(200_000, TOP_KHZ), st.floats(0, 8), st.floats(9, 30))


@given(st.lists(requests, min_size=2, max_size=4), st.floats(0, 40))
def test_a_merged_rule_is_never_slower_than_any_that_was_asked_for(asked, tasks):
    merged_khz = khz_at(merge(asked, NODE).rule, tasks)
    # A ramp is at least a tenth of a task long.
    assert all(merged_khz >= khz_at(each.rule, tasks - 0.3) - 1 for each in asked)


def test_a_pinned_frequency_is_a_floor_under_another_services_rule():
    rule = merge([with_rule(600_000), NodeRequest((1_200_000,), 1.0)], NODE).rule
    assert (rule.idle_khz, rule.floor_khz, rule.ceiling_khz) == (1_200_000, 1_200_000, TOP_KHZ)


def test_a_service_that_releases_a_node_gets_its_governor_unless_it_has_parked_it():
    assert merge([with_rule(600_000), NodeRequest(None, 0.1)], NODE) == NodeRequest(None, 0.1)
    parked = NodeRequest(None, 1.0, is_parked=True)
    assert merge([with_rule(600_000), parked], NODE) == with_rule(600_000)


def test_cgroups_come_first_and_open_requests_share_the_rest():
    uses = {"blog": ServiceUse(1.0, 50), "shop": ServiceUse(None, 3), "api": ServiceUse(None, 1)}
    split = split_node(uses, busy_cores=2.0, batch_cores=2.0, above_rest=0.4)
    assert split.cpu == pytest.approx({"blog": 0.5, "shop": 0.375, "api": 0.125})
    assert split.power == pytest.approx({"blog": 0.4, "shop": 0.3, "api": 0.1, LOOPS: 0.2})


amounts = st.floats(0, 1000)
uses = st.builds(ServiceUse, st.none() | amounts, amounts)


@given(
    st.dictionaries(st.sampled_from("abc"), uses, min_size=1), amounts, amounts, st.floats(-9, 9)
)
def test_the_parts_always_add_up(services, busy_cores, batch_cores, above_rest):
    for shares in split_node(services, busy_cores, batch_cores, above_rest):
        assert sum(shares.values()) == pytest.approx(1)
        assert min(shares.values()) >= 0
