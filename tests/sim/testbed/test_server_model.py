"""These tests cover the testbed's model of a server, its arrivals and its scores."""

from random import Random

import pytest

from joulepace.controller.governor.traffic import LatencyTarget
from joulepace.sim.load import Load
from joulepace.sim.score import Energy, Score, Scorecard
from joulepace.sim.testbed.clients import arrival_times_s
from joulepace.sim.testbed.server_model import RequestCost, ServerModel


class MeanSizes:
    def gammavariate(self, shape, scale):
        return shape * scale


def test_a_fifth_request_waits_and_a_change_of_frequency_acts_at_once():
    server = ServerModel(RequestCost(), MeanSizes(), 0.0)
    for job in range(5):
        server.submit(job)
    assert server.tasks == 5
    # Half of 66 ms at 600 MHz, and then half of 24 ms at 2 GHz.
    assert server.advance(0.033, 600_000) == []
    assert server.next_end_s(2_000_000) == pytest.approx(0.045)
    assert server.advance(0.05, 2_000_000) == [0, 1, 2, 3]
    assert server.advance(1.0, 2_000_000) == [4]
    assert server.take_busy_core_s() == pytest.approx(4 * 0.045 + 0.024)


def test_a_span_at_several_frequencies_counts_as_the_work_done_at_each():
    cost = RequestCost()
    assert cost.steady_khz({600_000: 0.004}) == pytest.approx(600_000)
    # Each of the two spans does half of a request.
    assert cost.service_s(cost.steady_khz({600_000: 0.033, 2_000_000: 0.012})) == pytest.approx(
        0.045
    )


def test_arrivals_follow_the_load():
    load = Load.scaled([1, 0, 4], peak_rps=400, step_s=10, cycle_s=1)
    steps = [int(time_s // 10) for time_s in arrival_times_s(load, Random(0))]
    assert [steps.count(step) for step in range(3)] == pytest.approx([1000, 0, 4000], rel=0.06)


def test_a_request_counts_in_the_interval_in_which_it_was_due():
    card = Scorecard(LatencyTarget(80.0), interval_s=1.0)
    card.add(0.5, 0.02)
    card.add(1.9, 3.0)
    card.add(3.0, 0.08)
    card.add(4.0, 0.0, failed=True)
    assert card.score(0, 5, Energy(1, 1), Energy(8, 3)) == Score(
        0.5, 4, 4, 1, (20 + 3000 + 80 + 160) / 4, 7, 2
    )
    assert card.score(2, 4, Energy(0, 0), Energy(0, 0)).qsr == 1
