"""The method meets the reference solutions, with the same bits under any schedule."""

import itertools
from functools import partial

import numpy as np
import pytest

import joulepace
from joulepace.pool.scheduling.selectors import SELECTORS
from joulepace.pool.scheduling.techniques import TECHNIQUES

from support.qtm_reference import PLANE_CASES, REFERENCES, errors

CASES = {reference["case"]["name"]: reference["case"] for reference in REFERENCES}


@pytest.mark.slow
@pytest.mark.parametrize("reference", REFERENCES, ids=CASES)
def test_the_reference_cases(reference):
    """This uses 501 particles. `benchmarks/qtm_reference.py` runs the larger sizes."""
    result = joulepace.qtm.run(reference["case"], particles=501)
    names = ("mean_x", "width", "transmission", "x", "density", "phase")
    found = errors(reference, *(getattr(result, name) for name in names))
    assert found.keys() == reference["tolerance"].keys()
    assert {
        name: error for name, error in found.items() if not error <= reference["tolerance"][name]
    } == {}


def test_the_velocity_is_brought_to_the_final_time():
    result = joulepace.qtm.run(CASES["harmonic_coherent"], steps=1000)
    # A coherent state moves as one classical particle: v = -x0 omega sin(omega t).
    assert result.velocity == pytest.approx(np.full(501, -0.002 * np.sin(0.8)), abs=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize(
    "make_pool", [partial(joulepace.Pool, isolate=True), joulepace.Pool.threads]
)
def test_results_are_bit_identical_for_every_technique_and_worker_count(make_pool, workers):
    def state(**options):
        result = joulepace.qtm.run(CASES["free_two_gaussians"], particles=101, steps=3, **options)
        arrays = (result.x, result.velocity, result.density, result.phase)
        return [array.tobytes() for array in arrays], result.mean_x, result.width

    serial = state()
    with make_pool(workers) as pool:
        for schedule in (*TECHNIQUES, *SELECTORS):
            assert state(pool=pool, schedule=schedule) == serial, schedule


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        {**CASES["free_two_gaussians"], "adaptive": True},
        PLANE_CASES["two_gaussians_oblique_2d"],
        CASES["eckart_near_barrier_top"],
        {
            **PLANE_CASES["two_gaussians_oblique_2d"],
            "potential": {"kind": "sech2", "V0": 1, "alpha": 1, "omega_y": 0.5},
        },
    ],
    ids=["adaptive", "2-D", "barrier", "ridge"],
)
def test_every_kind_of_case_is_bit_identical_for_any_chunks(case):
    def state(**options):
        result = joulepace.qtm.run(case, particles=203, steps=2, **options)
        return [
            array.tobytes() for array in (result.x, result.velocity, result.density, result.phase)
        ]

    serial = state()
    with joulepace.Pool(3) as processes, joulepace.Pool.threads(3) as threads:
        for pool, schedule in itertools.product((processes, threads), ("static", "ss", "gss")):
            assert state(pool=pool, schedule=schedule) == serial, schedule


@pytest.mark.parametrize("name", ["free_gaussian", "free_two_gaussians", "poschl_teller_ground"])
def test_the_default_interval_holds_the_packet(name):
    case = {key: value for key, value in CASES[name].items() if key != "particle_interval"}
    result = joulepace.qtm.run(case, steps=0)
    assert result.density.sum() * (result.x[1] - result.x[0]) == pytest.approx(1, abs=3e-4)


def test_too_long_a_step_stops_with_advice():
    with pytest.raises(joulepace.JoulepaceError, match=r"crossed in step \d+ .* try a dt below"):
        joulepace.qtm.run({**CASES["harmonic_coherent"], "dt": 20})


@pytest.mark.parametrize("case", [CASES["harmonic_coherent"], PLANE_CASES["harmonic_2d"]])
def test_a_crossing_is_the_same_in_place_as_with_rows(case):
    def failure(pool):
        with pool, pytest.raises(joulepace.JoulepaceError) as raised:
            joulepace.qtm.run({**case, "dt": 200 * case["dt"]}, pool=pool, particles=301)
        return str(raised.value), raised.value.result.x.tobytes()

    assert failure(joulepace.Pool.threads(3)) == failure(joulepace.Pool(1))
