"""These tests drive the dispatcher with made-up events and times, without any workers."""

import itertools
import math
from collections import Counter, deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from joulepace import WorkerError
from joulepace.pool.scheduling._chunker import Chunker
from joulepace.pool.scheduling._dispatcher import CALLER, CostEstimate, Dispatcher
from joulepace.pool.scheduling.chunk_limits import ChunkLimits
from joulepace.pool.scheduling.techniques import TECHNIQUES
from joulepace.pool.scheduling.techniques._feedback import CostMap, Paced, Survey


def new_dispatcher(name, n, workers, **estimate):
    chunker = Chunker(TECHNIQUES[name](), n, len(workers), ChunkLimits())
    return Dispatcher(chunker, workers, CostEstimate(**estimate), 0.0)


def assignments(dispatcher, now_s=0.0):
    return [(worker, str(chunk)) for worker, chunk in dispatcher.assign(now_s)]


def run_with_random_events(dispatcher, workers, rng):
    """Return the chunks that count when workers answer, ask, lag, vanish and join at random."""
    held = {worker: deque() for worker in workers}
    new_ids = itertools.count(100)
    losses = Counter()
    asked = set()
    counted = []
    now_s = 0.0
    while not dispatcher.done:
        now_s += rng.choice([0.0, 1e-6, 0.01, 5.0])
        for worker, chunk in dispatcher.assign(now_s):
            held[worker].append(chunk)
            assert len(held[worker]) <= (1 if worker == CALLER else 2)
        busy = [worker for worker, chunks in held.items() if chunks]
        if not busy or rng.random() < 0.02:
            assert busy or set(held) <= {CALLER}, "work is left, and nobody gets it"
            joiner = next(new_ids)
            held[joiner] = deque()
            dispatcher.on_joined(joiner)
            continue
        worker = rng.choice(busy)
        chunk = held[worker][0]
        if worker != CALLER and losses[chunk.start] < 2 and rng.random() < 0.1:
            losses[chunk.start] += 1
            del held[worker]
            if rng.random() < 0.5:
                dispatcher.on_died(worker, "")
            else:
                dispatcher.on_lost(worker)
        elif chunk.asks_early and (worker, chunk.start) not in asked:
            asked.add((worker, chunk.start))
            dispatcher.on_request(worker)
        else:
            times_s = [rng.choice([0.0, 1e-6, rng.random(), 1e3]) for _ in chunk.bounds[1:]]
            held[worker].popleft()
            if dispatcher.on_result(worker, times_s, now_s):
                counted.append(chunk)
    return counted


@pytest.mark.parametrize("name", [*TECHNIQUES, "survey", "paced"])
@given(
    n=st.integers(0, 400),
    count=st.integers(1, 9),
    with_caller=st.booleans(),
    min_chunk=st.integers(1, 9),
    extra=st.none() | st.integers(0, 50),
    rng=st.randoms(use_true_random=True),
)
def test_each_index_counts_once_whatever_the_order_and_the_failures(
    name, n, count, with_caller, min_chunk, extra, rng
):
    limits = ChunkLimits(min_chunk, None if extra is None else min_chunk + extra)
    workers = list(range(count))
    if with_caller:
        workers[-1] = CALLER
    costs = CostMap(max(n, 1), count)
    estimate = CostEstimate()
    auto_only = {"survey": Survey, "paced": lambda: Paced(costs, rng.choice([0.5, 1]))}
    technique = {**TECHNIQUES, **auto_only}[name]()
    for _ in range(3):
        dispatcher = Dispatcher(Chunker(technique, n, count, limits), workers, estimate, 0.0)
        chunks = run_with_random_events(dispatcher, workers, rng)
        indices = [index for chunk in chunks for index in range(chunk.start, chunk.stop)]
        assert sorted(indices) == list(range(n))
        assert all(0 < chunk.size <= (limits.max_chunk or n) for chunk in chunks)
        pieces = [b - a for chunk in chunks for a, b in itertools.pairwise(chunk.bounds)]
        too_small = [size for size in pieces if size < min_chunk]
        assert len(too_small) <= (count if technique.tiled else 1)
        if n:
            costs.learn(n, dispatcher.timings)
            assert costs.work_before(1) == pytest.approx(1)


def test_a_worker_asks_two_round_trips_before_the_end_of_a_long_chunk():
    dispatcher = new_dispatcher("fac2", 400, [0, 1], iteration_s=1.0, round_trip_s=3.0)
    assert [chunk.bounds for _, chunk in dispatcher.assign(0.0)] == [(0, 94, 100), (100, 194, 200)]
    dispatcher.on_request(1)
    assert assignments(dispatcher) == [(1, "[200, 250)")]
    assert str(dispatcher.running_on(1)) == "[100, 200)"


def test_behind_a_brief_chunk_one_more_is_queued_and_no_more():
    dispatcher = new_dispatcher("ss", 5000, [0, 1], iteration_s=1.0, round_trip_s=3.0)
    assert assignments(dispatcher) == [(0, "[0, 1)"), (1, "[1, 2)"), (0, "[2, 3)"), (1, "[3, 4)")]
    assert assignments(dispatcher, 1000.0) == []


def test_a_stragglers_chunk_is_copied_once_and_counts_once():
    dispatcher = new_dispatcher("static", 9, [0, 1, 2])
    dispatcher.assign(0.0)
    for worker in (0, 1):
        dispatcher.on_result(worker, [0.1], 0.1)
    assert assignments(dispatcher, 0.9) == []
    assert assignments(dispatcher, 1.1) == [(1, "[6, 9)")]
    assert assignments(dispatcher, 100.0) == []
    assert [dispatcher.on_result(worker, [0.1], 101.0) for worker in (1, 2)] == [True, False]
    assert (dispatcher.done, dispatcher.finished) == (True, 9)


def test_a_chunk_that_beat_its_copy_gets_more_time_in_the_next_call():
    estimate = CostEstimate()
    copies = []
    for _ in range(2):
        chunker = Chunker(TECHNIQUES["static"](), 2, 2, ChunkLimits())
        dispatcher = Dispatcher(chunker, [0, 1], estimate, 0.0)
        dispatcher.assign(0.0)
        dispatcher.on_result(0, [0.1], 0.1)
        copies.append(len(dispatcher.assign(9.0)))
        dispatcher.on_result(1, [10.0], 10.0)
    assert copies == [1, 0]


@pytest.mark.parametrize("patience_s", [0, math.inf])
def test_the_caller_takes_neither_a_copy_nor_a_dead_workers_chunk(patience_s):
    dispatcher = new_dispatcher("static", 10, [0, CALLER], patience_s=patience_s)
    dispatcher.assign(0.0)
    dispatcher.on_result(CALLER, [0.1], 0.1)
    assert (assignments(dispatcher, 5.0), dispatcher.wants_spare) == ([], not patience_s)
    dispatcher.on_died(0, "somehow")
    assert assignments(dispatcher, 6.0) == []
    dispatcher.on_joined(1)
    assert assignments(dispatcher, 6.0) == [(1, "[0, 5)")]


def test_a_chunk_that_keeps_killing_workers_is_named():
    dispatcher = new_dispatcher("static", 10, [0])
    for worker in range(2):
        dispatcher.assign(0.0)
        dispatcher.on_died(worker, "somehow")
        dispatcher.on_joined(worker + 1)
    dispatcher.assign(0.0)
    # An agent may tell of a death after the link has broken.
    dispatcher.on_lost(2)
    with pytest.raises(
        WorkerError, match=r"3 workers died on iterations \[0, 10\), the last by fi"
    ):
        dispatcher.on_died(2, "by fire")


def test_a_chunk_that_keeps_taking_whole_boards_down_is_named():
    def lose(workers):
        for worker in workers:
            dispatcher.assign(0.0)
            dispatcher.on_lost(worker)
            dispatcher.on_joined(worker + 1)

    dispatcher = new_dispatcher("static", 10, [0])
    lose(range(19))
    with pytest.raises(WorkerError, match=r"20 workers vanished on iterations \[0, 10\)"):
        lose([19])


def test_the_imbalance_compares_the_mean_finishing_time_with_the_latest():
    dispatcher = new_dispatcher("static", 10, [0, 1])
    dispatcher.assign(0.0)
    for worker, end_s in enumerate([1.0, 4.0]):
        dispatcher.on_result(worker, [1.0], end_s)
    assert dispatcher.imbalance() == 1 - 2.5 / 4
