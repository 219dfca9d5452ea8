"""A node's queue hands out every iteration once, and two levels scale where one does not."""

from random import Random

import numpy as np
import pytest

from joulepace.pool.scheduling.levels import LevelChooser
from joulepace.sim.loops.cluster import (
    ClusterState,
    SimulatedCluster,
    SimulatedLoop,
    TransportCosts,
)
from joulepace.sim.loops.two_levels import RelayCosts, TwoLevelLoop
from joulepace.worker.node.node_queue import NodeQueue


@pytest.mark.parametrize("seed", range(50))
def test_chunks_finish_in_order_with_each_iteration_once(seed):
    rng = Random(seed)
    min_size, max_size = rng.choice([(1, 10**6), (1, 5), (4, 10**6)])
    queue = NodeQueue(range(rng.randint(1, 9)), rng.choice([0, 1e-6, 1e-2]), min_size, max_size)
    chunks = [(1000 * index, 1000 * index + rng.randint(4, 300)) for index in range(6)]
    waiting, running, finished = list(chunks), {}, []
    while len(finished) < len(chunks):
        if waiting and (len(chunks) - len(waiting) == len(finished) or queue.should_ask()):
            queue.add(*waiting.pop(0))
        assert len(chunks) - len(waiting) - len(finished) <= 2
        for worker, start, stop in queue.assign():
            assert worker not in running
            assert min_size <= stop - start <= max_size
            running[worker] = range(start, stop)
        worker = rng.choice(list(running))
        queue.on_result(worker, rng.random() * 1e-3, running.pop(worker))
        finished += queue.take_finished()
    rows = [
        [row for _, part in sorted(chunk.rows_by_start.items()) for row in part]
        for chunk in finished
    ]
    assert rows == [list(range(*chunk)) for chunk in chunks]


@pytest.mark.parametrize("is_two_faster", [False, True])
def test_the_faster_level_runs_most_calls(is_two_faster):
    chooser, choices = LevelChooser(), []
    for _ in range(2000):
        choices.append(chooser.choose(1000, 100, 1e-3))
        chooser.on_call(choices[-1], 1000, 0.01 if choices[-1] == is_two_faster else 0.015)
    assert choices[0] is False
    assert 0.98 < choices.count(is_two_faster) / 2000 < 0.997
    assert not chooser.choose(1000, 100, 10.0)
    chooser.require_one_level()
    assert not chooser.choose(1000, 100, 1e-3)


def test_two_levels_keep_workers_busy_that_one_dispatcher_cannot():
    costs = TransportCosts(1e-4, 3e-5, 3e-5, 1e-4, 2e-5, 2e-5, 1e-6)
    cluster = SimulatedCluster([1.0] * 256, costs, speed_noise=0.03)
    costs_s = np.linspace(0, 1, 25_600) ** 2 * 6e-4
    loops = (
        SimulatedLoop(cluster, "auto", 0, False),
        TwoLevelLoop(16, 16, costs, RelayCosts(2e-5, 3e-5)),
    )
    one_s, two_s = (
        [loop.run(ClusterState(cluster, 0, step), costs_s).seconds for step in range(8)][-1]
        for loop in loops
    )
    ideal_s = costs_s.sum() / 256
    assert ideal_s / one_s < 0.6 < 0.75 < ideal_s / two_s < 1
