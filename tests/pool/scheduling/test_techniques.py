"""These tests check the chunk sizes of each technique, and `joulepace chunks`."""

import json
import math
import statistics

import pytest

from joulepace.pool.scheduling import preview
from joulepace.pool.scheduling._chunker import Chunker
from joulepace.pool.scheduling.chunk_limits import ChunkLimits
from joulepace.pool.scheduling.techniques import TECHNIQUES
from joulepace.pool.scheduling.techniques.base import TimeStatistics, Timing

from support import DATA
from support.processes import run, run_json

CASES = json.loads((DATA / "chunks.json").read_text())


def round_robin(technique, n, workers, iteration_s, limits=ChunkLimits(), overhead_s=0.0):  # noqa: B008
    def time_s(worker, start, stop):
        return sum(iteration_s(worker, index) for index in range(start, stop))

    chunks = preview.round_robin(technique, n, workers, limits, time_s, overhead_s)
    return [chunk.stop - chunk.start for chunk in chunks]


@pytest.mark.parametrize("case", CASES, ids=lambda c: f"{c['technique']}-{c['n']}-{c['workers']}")
def test_the_sizes_match_other_implementations(case):
    params = case["params"]
    figures = {key: params[key] for key in ("mu", "sigma", "h") if key in params}
    technique_class = TECHNIQUES[case["technique"].lower()]
    slowdown = params.get("slowdown", [1] * case["workers"])
    arguments = [TimeStatistics(**figures)] if figures else []
    arguments += [params["alpha"]] if "alpha" in params else []
    arguments += [[1 / factor for factor in slowdown]] if case["technique"] == "WF" else []
    technique = technique_class(*arguments)
    # The other implementations time every iteration.
    technique.pieces = case["n"]
    sizes = round_robin(
        technique,
        case["n"],
        case["workers"],
        lambda worker, index: slowdown[worker] * (1 + index % 7),
        ChunkLimits(params.get("min_chunk", 1)),
        params.get("overhead_per_chunk", 0),
    )
    assert sizes == case["chunks"]


def test_only_three_techniques_lack_references_and_are_worked_by_hand_below():
    assert set(TECHNIQUES) - {case["technique"].lower() for case in CASES} == {
        "awf",
        "maf",
        "fractiling",
    }


@pytest.mark.parametrize(("name", "follows"), [("wf", False), ("awf", True)])
def test_wf_measures_speeds_once_and_awf_in_every_call(name, follows):
    technique = TECHNIQUES[name]()
    first_sizes = [
        round_robin(technique, 1000, 2, lambda worker, index, times_s=times_s: times_s[worker])[:2]
        for times_s in ([1, 3], [3, 1], [1, 1])
    ]
    assert first_sizes[:2] == [[250, 250], [375, 125]]
    # The speeds have swapped, and the later call counts double.
    if follows:
        assert first_sizes[2][0] < first_sizes[2][1]
    else:
        assert first_sizes[2] == first_sizes[1]


def test_maf_counts_the_overhead_and_af_does_not():
    # Worker 0 takes 5 for its probe of 5 and worker 1 takes 15: with 12 of overhead, 17 and 27.
    # Worker 1 then gets its share of the 85 that remain: 1/4, or 17/44.
    sizes = {
        name: round_robin(
            TECHNIQUES[name](), 100, 2, lambda worker, index: 1 + 2 * worker, overhead_s=12
        )
        for name in ("af", "maf")
    }
    assert sizes["af"][:4] == [5, 5, 5, 21]
    assert sizes["maf"][:4] == [5, 5, 5, 32]


def test_fractiling_stays_in_its_tile_and_then_borrows():
    chunker = Chunker(TECHNIQUES["fractiling"](), 15, 2, ChunkLimits())
    chunks = [str(chunker.cut(worker)) for worker in (1, 0, 0, 0, 0, 0)]
    assert chunks == ["[8, 12)", "[0, 4)", "[4, 6)", "[6, 7)", "[7, 8)", "[12, 14)"]


@pytest.mark.parametrize(
    ("words", "start"),
    [
        (["GSS", "--min-chunk", 10], [250, 188, 141]),
        (["ss", "--min-chunk", "expert"], [7, 7, 7]),
        (["static", "--max-chunk", 100], [100, 100, 100]),
        (
            ["tap", "--param", "mu=100", "--param", "sigma=50", "--param", "alpha=1.3"],
            [236, 179, 136],
        ),
        (["wf", "--param", "slowdown=1,2.3,1.1,3.7"], [192, 84, 174]),
    ],
)
def test_the_command_prints_the_sizes(words, start):
    sizes = run_json("chunks", *words, "-n", 1000, "-p", 4)["chunks"]
    assert (sizes[:3], sum(sizes)) == (start, 1000)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["fsc"], "fsc needs --param h=VALUE and --param sigma=VALUE"),
        (["fac", "--param", "sigmaa=1"], 'did you mean "sigma"'),
        (["wf", "--param", "weights=1,2"], "4 numbers with commas"),
        (["tap", "--param", "mu=0"], "--param mu: 0.0 is not valid"),
        (["gss", "--min-chunk", "0"], "min_chunk: 0 is not valid"),
    ],
)
def test_the_command_refuses_bad_usage(words, message):
    assert message in run("chunks", *words, "-n", 1000, "-p", 4, status=2).stderr


def test_single_iterations_give_the_sample_variance():
    values = [1.0, 4.0, 2.0, 9.0]
    technique = TECHNIQUES["fac"]()
    technique.record(Timing(0, [(1, value) for value in values], 0.0))
    technique.start(1)
    assert technique.time_statistics == pytest.approx((4, statistics.stdev(values), 0))


@pytest.mark.parametrize("name", ["fsc", "fac"])
def test_the_time_statistics_are_measured_when_none_are_given(name):
    def iteration_s(worker, index):
        return 150 if index % 2 else 50

    technique = TECHNIQUES[name]()
    technique.pieces = 1000
    assert round_robin(technique, 1000, 4, iteration_s, overhead_s=10) == [25] * 40
    sizes = round_robin(technique, 1000, 4, iteration_s, overhead_s=10)
    assert technique.time_statistics._asdict() == pytest.approx(
        {"mu": 100, "sigma": 50 * math.sqrt(1000 / 999), "h": 10}
    )
    # Other implementations hand out these sizes when they are given those figures.
    assert sizes[:5] == {"fsc": [16] * 5, "fac": [240, 240, 240, 240, 5]}[name]


def test_fsc_keeps_every_worker_busy_on_an_even_loop():
    technique = TECHNIQUES["fsc"]()
    for _ in range(2):
        sizes = round_robin(
            technique, 1000, 4, lambda worker, index: 1 + index * 1e-9, overhead_s=10
        )
    assert sizes == [250] * 4


@pytest.mark.parametrize("name", TECHNIQUES)
@pytest.mark.parametrize("workers", [2, 3, 1024])
def test_no_formula_overflows_on_the_largest_loop(name, workers):
    n = 1 << 62
    limits = ChunkLimits(min_chunk=n >> 12)
    chunks = preview.round_robin(TECHNIQUES[name](), n, workers, limits, lambda _, a, b: b - a)
    sizes = [chunk.size for chunk in chunks]
    assert sum(sizes) == n
    assert max(sizes) <= -(-n // workers) * 1.001
