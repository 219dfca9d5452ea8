"""The method meets the reference solutions, with the same bits under any schedule."""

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
def test_results_are_bit_identical_for_every_technique_and_worker_count(workers):
    def state(**options):
        result = joulepace.qtm.run(CASES["free_two_gaussians"], particles=101, steps=3, **options)
        arrays = (result.x, result.velocity, result.density, result.phase)
        return [array.tobytes() for array in arrays], result.mean_x, result.width

    serial = state()
    with joulepace.Pool(workers, isolate=True) as pool:
        for schedule in (*TECHNIQUES, *SELECTORS):
            assert state(pool=pool, schedule=schedule) == serial, schedule


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [{**CASES["free_two_gaussians"], "adaptive": True}, PLANE_CASES["two_gaussians_oblique_2d"]],
    ids=["adaptive", "2-D"],
)
def test_adaptive_and_2d_results_are_bit_identical_for_any_chunks(case):
    def state(**options):
        result = joulepace.qtm.run(case, particles=203, steps=2, **options)
        return [
            array.tobytes() for array in (result.x, result.velocity, result.density, result.phase)
        ]

    serial = state()
    with joulepace.Pool(3) as pool:
        for schedule in ("static", "ss", "gss"):
            assert state(pool=pool, schedule=schedule) == serial, schedule


@pytest.mark.parametrize("name", ["free_gaussian", "free_two_gaussians", "poschl_teller_ground"])
def test_the_default_interval_holds_the_packet(name):
    case = {key: value for key, value in CASES[name].items() if key != "particle_interval"}
    result = joulepace.qtm.run(case, steps=0)
    assert result.density.sum() * (result.x[1] - result.x[0]) == pytest.approx(1, abs=3e-4)


def test_too_long_a_step_stops_with_advice():
    with pytest.raises(joulepace.JoulepaceError, match=r"crossed in step \d+ .* try a dt below"):
        joulepace.qtm.run({**CASES["harmonic_coherent"], "dt": 20})
