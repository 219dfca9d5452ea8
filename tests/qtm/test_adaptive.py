"""Adaptive fits refine only where they must, and are more accurate there."""

import numpy as np
import pytest

import joulepace
from joulepace.qtm import adaptive, space_1d

from support.qtm_reference import REFERENCES, errors

BY_NAME = {reference["case"]["name"]: reference for reference in REFERENCES}


def test_only_particles_where_lower_degrees_disagree_are_refined():
    x = np.linspace(-4, 4, 201)
    # A parabola on the left, which every degree fits alike.
    c = -x * x / 4 + 0.01 * np.maximum(x, 0) ** 6
    exact_q = -((-0.5 + 0.3 * x**4) + (-x / 2 + 0.06 * x**5) ** 2) / 2
    rows, share = adaptive.quantum_potential(0, 201, np.array([x, c]), 6, 1.0)
    q, plain_q = rows[:, 0], space_1d.quantum_potential(0, 201, np.array([x, c]), 6, 1.0)[:, 0]
    left, right = x < -0.3, x > 1.5
    assert (share[left].max(), share[right].min()) == (0, 1)
    assert np.array_equal(q[left], plain_q[left])
    assert np.abs(q - exact_q)[right].max() < 1e-7 < np.abs(plain_q - exact_q)[right].min()


@pytest.mark.slow
def test_an_adaptive_run_is_within_tolerance_where_it_refines():
    """This takes 2,000 longer steps. `benchmarks/qtm_reference.py` runs every case as it stands."""
    reference = BY_NAME["free_two_gaussians"]
    case = {**reference["case"], "adaptive": True, "dt": 0.2, "steps": 2000}
    result = joulepace.qtm.run(case, particles=201)
    names = ("mean_x", "width", "transmission", "x", "density", "phase")
    found = errors(reference, *(getattr(result, name) for name in names))
    assert [name for name in found if not found[name] <= reference["tolerance"][name]] == []
    # The plain fits are further from the exact trajectories.
    plain = joulepace.qtm.run({**case, "adaptive": False}, particles=201)
    plain_errors = errors(reference, *(getattr(plain, name) for name in names))
    assert found["probe_x"] < plain_errors["probe_x"] / 2
    assert [loop.name for loop in result.loops] == [f"{loop.name}_adaptive" for loop in plain.loops]


@pytest.mark.parametrize("particles", [11, 12, 120])
def test_the_wider_stencil_fits_into_few_particles(particles):
    case = {**BY_NAME["free_two_gaussians"]["case"], "adaptive": True}
    assert np.isfinite(joulepace.qtm.run(case, particles=particles, steps=2).velocity).all()
