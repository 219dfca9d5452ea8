import itertools
import json
import math
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from joulepace import WorkerError
from joulepace.controller.loops.dispatcher import Dispatcher, Limits
from joulepace.controller.loops.techniques import TECHNIQUES
from joulepace.controller.loops.techniques.base import IterationTimes, Timing
from joulepace.controller.loops.techniques.profiled import Profile

from support import DATA

CASES = json.loads((DATA / "chunks.json").read_text())


def round_robin(technique, n, workers, iteration_s, limits=Limits(), overhead_s=0.0):  # noqa: B008
    """The sizes handed out. A worker's result comes in just before its next request."""
    dispatcher = Dispatcher(technique, n, workers, limits, 0.0)
    sizes, held = [], {}

    def finish(worker):
        pieces = itertools.pairwise(held.pop(worker).bounds)
        times_s = [sum(iteration_s(worker, index) for index in range(*each)) for each in pieces]
        dispatcher.on_result(worker, times_s, sum(times_s) + overhead_s)

    for worker in itertools.cycle(range(workers)):
        if worker in held:
            finish(worker)
        if dispatcher.done:
            return sizes
        if chunk := dispatcher.on_request(worker, 0.0):
            held[worker] = chunk
            sizes.append(chunk.stop - chunk.start)
    return None


@pytest.mark.parametrize("case", CASES, ids=lambda c: f"{c['technique']}-{c['n']}-{c['workers']}")
def test_the_sizes_match_other_implementations(case):
    params = case["params"]
    given_profile = {key: params[key] for key in ("mu", "sigma", "h") if key in params}
    make = TECHNIQUES[case["technique"].lower()]
    technique = make(Profile(**given_profile)) if given_profile else make()
    # They time every iteration.
    technique.pieces = case["n"]
    slowdown = params.get("slowdown", [1] * case["workers"])
    sizes = round_robin(
        technique,
        case["n"],
        case["workers"],
        lambda worker, index: slowdown[worker] * (1 + index % 7),
        Limits(params.get("min_chunk", 1)),
    )
    assert sizes == case["chunks"]


def test_every_technique_has_references():
    assert {case["technique"].lower() for case in CASES} == set(TECHNIQUES)


@pytest.mark.parametrize("name", TECHNIQUES)
@given(
    n=st.integers(0, 400),
    workers=st.integers(1, 9),
    min_chunk=st.integers(1, 9),
    extra=st.none() | st.integers(0, 50),
    rng=st.randoms(use_true_random=True),
)
def test_each_index_counts_once_whatever_the_order_and_the_losses(
    name, n, workers, min_chunk, extra, rng
):
    limits = Limits(min_chunk, None if extra is None else min_chunk + extra)
    technique = TECHNIQUES[name]()
    for _ in range(2):
        dispatcher = Dispatcher(technique, n, workers, limits, 0.0)
        held, lost, covered = {}, set(), []
        while not dispatcher.done:
            worker = rng.randrange(workers)
            chunk = held.pop(worker, None)
            if chunk is None:
                held[worker] = dispatcher.on_request(worker, 0.0)
            elif rng.random() < 0.1 and chunk not in lost:
                lost.add(chunk)
                dispatcher.on_lost(worker, "")
            else:
                pieces = list(itertools.pairwise(chunk.bounds))
                times_s = [rng.choice([0.0, rng.random(), 1e3]) for _ in pieces]
                assert dispatcher.on_result(worker, times_s, rng.random()) == chunk
                covered += range(chunk.start, chunk.stop)
                assert 0 < chunk.stop - chunk.start <= (limits.max_chunk or n)
                assert all(stop - start >= min_chunk or stop == n for start, stop in pieces)
        assert sorted(covered) == list(range(n))


def test_single_iterations_give_the_sample_variance():
    values = [1.0, 4.0, 2.0, 9.0]
    times = IterationTimes()
    times.add(Timing(0, [(1, value) for value in values], 0.0))
    assert (times.mean_s, times.variance_s2) == pytest.approx((4, statistics.variance(values)))


@pytest.mark.parametrize("name", ["fsc", "fac"])
def test_a_profile_is_measured_when_none_is_given(name):
    def iteration_s(worker, index):
        return 150 if index % 2 else 50

    technique = TECHNIQUES[name]()
    technique.pieces = 1000
    assert round_robin(technique, 1000, 4, iteration_s, overhead_s=10) == [25] * 40
    sizes = round_robin(technique, 1000, 4, iteration_s, overhead_s=10)
    assert vars(technique.profile) == pytest.approx(
        {"mu": 100, "sigma": 50 * math.sqrt(1000 / 999), "h": 10}
    )
    # What other implementations hand out when they are given those figures.
    assert sizes[:5] == {"fsc": [16] * 5, "fac": [240, 240, 240, 240, 5]}[name]


def test_fsc_keeps_every_worker_busy_on_an_even_loop():
    technique = TECHNIQUES["fsc"]()
    for _ in range(2):
        sizes = round_robin(
            technique, 1000, 4, lambda worker, index: 1 + index * 1e-9, overhead_s=10
        )
    assert sizes == [250] * 4


def test_a_chunk_that_keeps_killing_workers_is_named():
    dispatcher = Dispatcher(TECHNIQUES["static"](), 10, 2, Limits(), 0.0)
    for _ in range(2):
        dispatcher.on_request(0, 0.0)
        dispatcher.on_lost(0, "somehow")
    dispatcher.on_request(1, 0.0)
    with pytest.raises(
        WorkerError, match=r"3 workers died on iterations \[0, 5\), the last by fire"
    ):
        dispatcher.on_lost(1, "by fire")


def test_imbalance():
    dispatcher = Dispatcher(TECHNIQUES["static"](), 10, 2, Limits(), 100.0)
    for worker, end_s in enumerate([101.0, 104.0]):
        dispatcher.on_request(worker, 100.0)
        dispatcher.on_result(worker, [1.0], end_s)
    assert dispatcher.imbalance == 1 - 2.5 / 4
