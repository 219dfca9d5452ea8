"""These tests check `auto`, saved profiles and the simulated cluster, mostly in simulated time."""

import dataclasses
import json
import shutil
from collections import Counter

import numpy as np
import pytest

import joulepace
from joulepace.learning import profiles
from joulepace.learning.profiles import LoopProfile
from joulepace.sim.loops.cluster import (
    ClusterState,
    SimulatedCluster,
    SimulatedLoop,
    TransportCosts,
)

from support import DATA

COSTS = TransportCosts(50e-6, 10e-6, 10e-6, 100e-6, 50e-6, 20e-6, 2e-6)
RACK = SimulatedCluster([1, 0.4] * 4, COSTS, speed_noise=0.05, delay_noise=0.3, disturbed_share=0.1)
TINY = np.full(400, 1e-8)
FALLING = np.linspace(2e-3, 0, 400)


def run_calls(loop, loads, cluster=RACK, seed=0):
    """Run a call for each load, and return the seconds and the techniques of the calls."""
    calls = [loop.run(ClusterState(cluster, seed, step), load) for step, load in enumerate(loads)]
    return [call.seconds for call in calls], [call.technique for call in calls]


def total_s(schedule, loads, cluster=RACK, seed=0):
    return sum(run_calls(SimulatedLoop(cluster, schedule, seed), loads, cluster, seed)[0])


def test_a_call_worked_by_hand():
    costs = TransportCosts(
        call_s=1, receive_s=2, send_s=3, delay_s=10, setup_s=4, chunk_s=1, piece_s=0
    )
    load = [np.full(2, 20.0)]
    # The second chunk leaves at 7 and arrives at 17, takes 25 at half speed, and returns.
    assert total_s("static", load, SimulatedCluster([1, 0.5], costs)) == 17 + 50 + 10 + 2
    # The caller's own is done at 4 + 20 + 1, and it then waits for the other.
    assert (
        total_s("static", load, SimulatedCluster([1, 1], costs, with_caller=True))
        == 14 + 25 + 10 + 2
    )


@pytest.mark.slow
def test_a_thousand_workers_share_a_load():
    cluster = dataclasses.replace(RACK, speeds=[1, 0.4] * 512)
    ideal_s = 50_000 * 0.1 / sum(cluster.speeds)
    assert ideal_s < total_s("auto", [np.full(50_000, 0.1)] * 4, cluster) / 4 < 1.5 * ideal_s


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_it_is_near_the_best_technique_with_exploration_counted(seed):
    loads = [FALLING] * 200
    best_s = min(total_s(name, loads, seed=seed) for name in ("static", "ss", "mfsc", "fac2", "af"))
    assert total_s("auto", loads, seed=seed) < 1.05 * best_s


def test_a_tiny_loop_runs_in_the_caller_until_it_grows():
    _, chosen = run_calls(SimulatedLoop(RACK, "auto", 0), [TINY] * 2000 + [FALLING] * 60)
    assert Counter(chosen[:2000])["serial"] > 1950
    assert Counter(chosen[2000:])["serial"] < 10


def test_a_long_loop_is_not_tried_in_the_caller():
    _, chosen = run_calls(SimulatedLoop(RACK, "auto", 0), [FALLING] * 300)
    assert "serial" not in chosen


@pytest.mark.parametrize("size", [400, 1000])
def test_profiles_spare_a_later_run_its_search_even_at_another_size(size):
    # Chunks are costly here, so the incumbent is not the one that it starts with.
    cluster = SimulatedCluster([1] * 8, dataclasses.replace(COSTS, chunk_s=0.02))
    first = SimulatedLoop(cluster, "auto", 0)
    _, first_chosen = run_calls(first, [FALLING] * 100, cluster)
    incumbent = first_chosen[-1]
    later = SimulatedLoop(cluster, "auto", 0, saved_profiles=first.autotuner.profiles())
    loads = [np.linspace(2e-3, 0, size)] * 12
    later_s, chosen = run_calls(later, loads, cluster)
    fresh_s, _ = run_calls(SimulatedLoop(cluster, "auto", 0), loads, cluster)
    assert chosen[1] == incumbent != "paced-50"
    assert sum(later_s) < sum(fresh_s)


def test_nearer_profiles_weigh_more_and_far_ones_nothing():
    known = [
        LoopProfile("sarsa", n, 4, {"q": q}) for n, q in [(256, 0.0), (2048, 1.0), (2**20, 9.0)]
    ]
    values, is_borrowed = profiles.nearest(known, "sarsa", 1024, 4)
    assert 0.5 < values["q"] < 1
    assert is_borrowed
    assert profiles.nearest(known, "sarsa", 256, 4) == ({"q": 0.0}, False)
    assert profiles.nearest(known, "sarsa", 256, 1024)[0] == {}


def explores_from_scratch(state):
    """Tell whether a loop with this state file starts by trying every pair of techniques."""
    with joulepace.Pool(2, state=state) as pool:
        loop = pool.loop(np.arange, name="mine", schedule="sarsa")
        for _ in range(49):
            loop(100)
    return set(loop.stats.techniques.values()) == {7}


def test_a_named_loop_resumes_from_its_file(tmp_path):
    assert [explores_from_scratch(tmp_path / "loops.json") for _ in range(2)] == [True, False]


def test_a_file_of_format_1_opens(tmp_path):
    assert not explores_from_scratch(shutil.copy(DATA / "loops_format_1.json", tmp_path))


@pytest.mark.parametrize("text", ["{", json.dumps({"format": 2, "loops": {}})])
def test_a_damaged_or_newer_file_is_refused_and_left(tmp_path, text):
    (tmp_path / "loops.json").write_text(text)
    with pytest.raises(joulepace.InputError, match=r"loops\.json: (damaged|has format 2)"):
        joulepace.Pool(2, state=tmp_path / "loops.json")
    assert (tmp_path / "loops.json").read_text() == text
