"""These tests check the objectives and the frequency controller on a simulated rack."""

import dataclasses

import numpy as np
import pytest

import joulepace
from joulepace.pool.energy.frequency_control import MAX_PAUSE_S
from joulepace.pool.energy.objective import Objective
from joulepace.pool.scheduling.techniques._feedback import CostMap
from joulepace.pool.scheduling.techniques._sizers import Awf, Wf
from joulepace.pool.scheduling.techniques.base import Timing, Turn
from joulepace.sim.loops.cluster import SimulatedCluster, TransportCosts
from joulepace.sim.loops.energy_rack import FixedFrequencies, LoopWorkload, SimulatedRack
from joulepace.wire.codec import decode, encode
from joulepace.wire.pool_messages import LentNodes, Profiles

pytestmark = pytest.mark.slow

COSTS = TransportCosts(100e-6, 20e-6, 20e-6, 150e-6, 100e-6, 50e-6, 10e-6)
TWO_BOARDS = SimulatedCluster([1.0] * 16, COSTS, speed_noise=0.04, delay_noise=0.3)
TOP = FixedFrequencies(2_000_000, 1_400_000)
COMPUTE_BOUND = LoopWorkload(np.full(512, 0.002))
MEMORY_BOUND = LoopWorkload(COMPUTE_BOUND.costs_s, memory_share=0.7)


def rack_for(objective, fixed=None, schedule="auto"):
    return SimulatedRack(TWO_BOARDS, 7, objective, schedule, fixed)


def run(rack, workload, steps):
    """Run some steps, and return a row with their seconds and a row with their joules."""
    return np.array([rack.step(workload) for _ in range(steps)]).T


def freqs_khz(rack):
    return rack.manager.freqs_khz()["xu3-0"]


@pytest.mark.parametrize("workload", [COMPUTE_BOUND, MEMORY_BOUND], ids=["compute", "memory"])
@pytest.mark.parametrize("objective", ["energy", "edp"])
def test_it_comes_near_the_best_frequency(workload, objective):
    def cost(rack, steps):
        seconds, energy_j = run(rack, workload, steps)[:, 15:].mean(axis=1)
        return energy_j * (seconds if objective == "edp" else 1)

    best = min(
        cost(rack_for(Objective(), FixedFrequencies(1000 * mhz, TOP.little_khz)), 50)
        for mhz in range(600, 2001, 200)
    )
    assert cost(rack_for(Objective(objective)), 500) < 1.04 * best


def test_the_base_load_keeps_a_computing_loop_fast():
    rack = rack_for(Objective("energy"))
    run(rack, COMPUTE_BOUND, 300)
    assert freqs_khz(rack)[0] >= 1_400_000


@pytest.mark.parametrize("schedule", ["auto", "awf", "fac2"])
def test_a_deadline_is_met_on_less_energy_and_follows_a_growing_program(schedule):
    fastest_s = run(rack_for(Objective(), TOP), COMPUTE_BOUND, 30)[0, -5:].mean()
    objective = Objective("deadline", 1.7 * fastest_s)
    rack = rack_for(objective, schedule=schedule)
    seconds, energy_j = run(rack, COMPUTE_BOUND, 400)
    assert (
        energy_j.mean()
        < 0.93 * run(rack_for(objective, TOP, schedule), COMPUTE_BOUND, 50)[1].mean()
    )
    assert (
        np.count_nonzero(seconds > objective.deadline_s)
        == rack.manager.frequency_controller.late_steps
        <= 8
    )
    slow_khz = freqs_khz(rack)[0]
    seconds, _ = run(rack, LoopWorkload(1.3 * COMPUTE_BOUND.costs_s), 200)
    assert np.count_nonzero(seconds > objective.deadline_s) <= 8
    assert freqs_khz(rack)[0] > slow_khz


def test_little_cores_idle_if_they_hold_a_static_loop_up():
    rack = rack_for(Objective("energy"), schedule="static")
    run(rack, COMPUTE_BOUND, 300)
    assert rack.loop.workers == [0, 1, 2, 3, 8, 9, 10, 11]
    assert freqs_khz(rack)[1] == 200_000


def test_a_deadline_out_of_reach_gets_full_speed_and_a_warning(caplog):
    rack = rack_for(Objective("deadline", 0.01))
    run(rack, COMPUTE_BOUND, 200)
    assert freqs_khz(rack) == TOP
    assert "the deadline of 0.01 s is out of reach" in rack.manager.usage().problems[0]
    assert caplog.text.count("out of reach") == 1


def test_what_was_learned_at_another_size_is_borrowed():
    def early_cost(saved):
        rack = rack_for(Objective("deadline", 0.25))
        rack.manager.frequency_controller.recall(saved)
        return run(rack, LoopWorkload(np.full(900, 0.002), 0.7), 30)[1].mean()

    earlier_rack = rack_for(Objective("energy"))
    run(earlier_rack, MEMORY_BOUND, 300)
    learned = tuple(earlier_rack.manager.frequency_controller.profiles())
    stored = decode(encode(Profiles("loop", learned)), [Profiles])
    assert early_cost(stored.lessons) < 0.995 * early_cost(())


def test_the_accounting_agrees_with_the_rack():
    rack = rack_for(Objective("deadline", 0.2))
    seconds, _ = run(rack, COMPUTE_BOUND, 150)
    # The sensors lag, so the first refresh, at full speed, counts twice.
    assert rack.manager.usage().energy_j == pytest.approx(rack.metered_j, rel=0.02)
    in_loop_j = rack.loop.stats.energy_j
    assert in_loop_j == pytest.approx(rack.metered_j * seconds.sum() / rack.now_s, rel=0.05)


def test_a_refused_node_is_left_alone_and_the_others_are_steered(caplog):
    rack = rack_for(Objective("deadline", 0.2))
    free, taken = rack.nodes
    rack.manager.on_message(LentNodes((free, dataclasses.replace(taken, refusal="it is taken"))))
    seconds, _ = run(rack, COMPUTE_BOUND, 200)
    assert list(rack.manager.freqs_khz()) == ["xu3-0"]
    assert freqs_khz(rack)[0] <= 1_200_000
    assert np.count_nonzero(seconds <= 0.2) / len(seconds) >= 0.98
    assert "xu3-1 is not steered: it is taken" in caplog.text


def test_boards_are_given_back_while_the_program_does_something_else():
    rack = rack_for(Objective("energy"))
    run(rack, MEMORY_BOUND, 100)
    chosen_khz = freqs_khz(rack)
    rack.idle(MAX_PAUSE_S + 1)
    assert rack.manager.freqs_khz() == {}
    rack.step(MEMORY_BOUND)
    assert freqs_khz(rack) == chosen_khz


@pytest.mark.parametrize("technique_class", [Awf, Wf])
def test_weights_follow_a_change_of_frequency_at_once(technique_class):
    def sizes():
        technique.start(2)
        return [technique.size(Turn(1200, 2, worker, 1200, worker)) for worker in (0, 1)]

    technique = technique_class()
    technique.start(2)
    for worker in (0, 1):
        technique.record(Timing(worker, [(600, 1.0)], 0.0))
    assert sizes() == [300, 300]
    technique.rescale([0.5, 1.0])
    assert sizes() == [200, 400]


def test_the_cost_maps_speeds_follow_a_change_of_frequency_at_once():
    costs = CostMap(100, 2)
    costs.rescale([0.5, 1.5])
    assert [costs.speed(0), costs.speed(1)] == [0.5, 1.5]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "enrgy"}, 'did you mean "energy"'),
        ({"objective": 3}, "it must be one of time, energy, edp, deadline"),
        ({"objective": "deadline"}, "needs deadline_s"),
        ({"objective": "time", "deadline_s": 1}, "leave objective out"),
        ({"deadline_s": 0}, "deadline_s"),
        ({"deadline_s": float("nan")}, "deadline_s"),
    ],
)
def test_a_wrong_objective_is_refused(options, message):
    for open_pool in (joulepace.Pool, joulepace.Pool.connect):
        with pytest.raises(joulepace.InputError, match=message):
            open_pool(**options)


def test_under_a_deadline_auto_keeps_a_reserve():
    def reserved_share(objective):
        # Undisturbed workers make the techniques without a reserve a little faster.
        rack = SimulatedRack(SimulatedCluster([1.0] * 16, COSTS), 7, objective, "auto")
        run(rack, LoopWorkload(np.full(2048, 1e-4)), 300)
        used = rack.loop.stats.techniques
        return (used.get("paced-50", 0) + used.get("paced-30", 0)) / 300

    assert reserved_share(Objective()) < 0.5 < 0.8 < reserved_share(Objective("deadline", 0.025))
