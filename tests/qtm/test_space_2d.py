"""These tests cover the neighbours, the accuracy and the case files of runs in two dimensions."""

import os
import subprocess
import sys

import numpy as np
import pytest

import joulepace
from joulepace.qtm import lattice, space_2d

from support.processes import run_json
from support.qtm_reference import (
    PLANE_CASES,
    PLANE_TOLERANCE,
    as_toml,
    exact_plane,
    plane_error,
)

OBLIQUE = PLANE_CASES["two_gaussians_oblique_2d"]


def test_neighbours_are_the_nearest_and_ties_go_to_the_earlier():
    sites = lattice.disc(500)
    distances = np.square(sites[:, None] - sites).sum(axis=2)
    assert np.array_equal(lattice.nearest(sites, 75), distances.argsort(kind="stable")[:, :75])


@pytest.mark.parametrize("name", PLANE_CASES)
def test_the_exact_solutions(name):
    """This runs to t = 0.25. `benchmarks/qtm_reference.py` goes 8 times as far, at larger sizes."""
    case = {**PLANE_CASES[name], "dt": 0.005}
    result = joulepace.qtm.run(case, particles=2000 if "two" in name else 600, steps=50)
    assert plane_error(case, result.x, result.density, result.time) < PLANE_TOLERANCE

    def turned(shift):
        return exact_plane(case, result.x + shift, result.time) * np.exp(-1j * result.phase)

    velocity = [np.angle(turned(shift) / turned(-shift)) / 2e-6 for shift in 1e-6 * np.eye(2)]
    assert result.probability @ np.abs(np.angle(turned(0))) < 1e-4
    assert result.probability @ np.abs(result.velocity - np.transpose(velocity)).sum(axis=1) < 1e-3

    grid = np.mgrid[-8:8:0.1, -8:8:0.1].reshape(2, -1).T
    density = np.abs(exact_plane(case, grid, result.time)) ** 2
    mean = np.average(grid, axis=0, weights=density)
    width = np.sqrt(np.average((grid - mean) ** 2, axis=0, weights=density))
    assert [result.mean_x, result.mean_y] == pytest.approx(mean, abs=5e-4)
    assert [result.width, result.width_y] == pytest.approx(width, rel=3e-3)


@pytest.mark.parametrize(
    ("flat", "across"),
    [
        ({"kind": "sech2", "V0": 2.0, "alpha": 0.2, "xb": 1.0}, {"omega_y": 0.5}),
        ({"kind": "quartic", "omega": 0.4, "k4": 0.01}, {"omega": [0.4, 0.5], "k4": [0.01, 0]}),
    ],
)
def test_a_separable_potential_gives_the_1d_result_along_x(flat, across):
    def run(momentum, potential, particles):
        initial = {"kind": "gaussian", "sigma": 1, "momentum": momentum}
        case = {"mass": 1, "dt": 0.01, "steps": 40, "initial": initial, "potential": potential}
        return joulepace.qtm.run({**case, "particles": particles})

    line, found = run(2, flat, 101), run([2, 0], {**flat, **across}, 800)
    assert found.mean_x == pytest.approx(line.mean_x, abs=2e-4)
    assert found.transmission == pytest.approx(line.transmission, abs=5e-3)
    # Across, the packet is the channel's ground state. A free one would have grown to 1.02.
    assert found.width_y == pytest.approx(1, abs=3e-3)


def test_more_particles_at_the_same_dt_get_a_wider_stencil(monkeypatch):
    def run():
        result = joulepace.qtm.run(case, particles=10_000, steps=1)
        return plane_error(case, result.x, result.density, result.time)

    def recording_nearest(sites, size):
        sizes.append(size)
        return nearest(sites, size)

    sizes = []
    nearest = lattice.nearest
    monkeypatch.setattr(lattice, "nearest", recording_nearest)
    case = PLANE_CASES["free_gaussian_2d"]
    assert run() < PLANE_TOLERANCE
    # H^2 = 16 sigma^2 K / N, with the harmonic mean of the two sigma^2.
    radius_squared = 16 * 2 / (1 + 0.8**-2) * sizes[0] / 10_000
    assert case["dt"] / radius_squared == pytest.approx(space_2d.STABLE_STEP, rel=0.01)


def test_a_table_of_neighbours_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 1 << 20, "SC_PAGE_SIZE": 4096}.get)
    with pytest.raises(joulepace.InputError, match=r"would need 7 GB.*use fewer particles"):
        joulepace.qtm.run(OBLIQUE, particles=1_000_000)


def test_too_long_a_step_is_warned_of(caplog):
    joulepace.qtm.run({**PLANE_CASES["free_gaussian_2d"], "dt": 0.1}, particles=1000, steps=0)
    assert "dt = 0.1 may be unstable with 1000 particles; keep it below 0.011" in caplog.text


@pytest.mark.slow
def test_a_case_file_on_workers_gives_the_serial_result(tmp_path):
    (tmp_path / "case.toml").write_text(as_toml(OBLIQUE))
    shown = run_json(
        "qtm", "case.toml", "--particles", 300, "--steps", 8, "--workers", 2,
        "--schedule", "sarsa", "--trajectory-every", 4, "--out", "final.npz", cwd=tmp_path,
    )  # fmt: skip
    serial = joulepace.qtm.run(OBLIQUE, particles=300, steps=8, trajectory_every=4)
    for name in ("mean_x", "width", "mean_y", "width_y"):
        assert shown[name] == getattr(serial, name)
    names = [loop["name"] for loop in shown["loops"]]
    assert names == ["quantum_potential_2d", "quantum_force_2d", "divergence_2d"]
    with np.load(tmp_path / "final.npz") as saved:
        assert saved["trajectories"].shape == (3, 300, 2)
        for name in ("x", "velocity", "density", "phase", "probability", "trajectories"):
            assert np.array_equal(saved[name], getattr(serial, name))


def test_the_table_of_neighbours_is_a_constant_of_the_pool():
    class Recording(joulepace.Pool):
        def constant(self, value):
            constants.append(super().constant(value))
            return constants[-1]

        def loop(self, body, **options):
            def recorded(start, stop, *args):
                uses.append(any(np.shares_memory(arg, constants[0]) for arg in args))
                return body(start, stop, *args)

            return super().loop(recorded, **options)

    constants, uses = [], []
    with Recording(1) as pool:
        joulepace.qtm.run(OBLIQUE, pool=pool, particles=200, steps=2)
    assert (constants[0].shape, uses) == ((200, 61), [True] * 8)


@pytest.mark.slow
def test_workers_and_1d_runs_do_without_scipy():
    code = "import sys, joulepace; joulepace.qtm.run(steps=1); print('scipy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-P", "-c", code], text=True) == "False\n"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "momentum = [0.5, -1.0]",
            "momentum = 2",
            "initial.momentum: 2 is not valid; it must be two",
        ),
        ("[1.0, 0.8]", "[1.0, 0.8, 1.0]", "it must be two numbers, [x, y], since the case is 2-D"),
        ("[1.0, 0.8]", "[1.0, -0.8]", "initial.sigma[#2]: -0.8 is not valid"),
        ("steps", "particles = 50\nsteps", "particles: 50 is too few; a 2-D case needs 200"),
        ("steps", "adaptive = true\nsteps", "adaptive: only a 1-D case can be adaptive"),
        ("steps", "particle_interval = [[-1, 1]]\nsteps", "[[x low, x high], [y low, y high]]"),
        ("[1.0, 0.8]", "(1.0, 0.8)", "'sigma = (1.0, 0.8)'"),
    ],
)
def test_a_wrong_case_names_the_file_and_the_key(tmp_path, old, new, message):
    path = tmp_path / "case.toml"
    path.write_text(as_toml(OBLIQUE).replace(old, new))
    with pytest.raises(joulepace.InputError, match=f"^{path}: ") as refusal:
        joulepace.qtm.run(path)
    assert message in str(refusal.value)


def test_the_particles_fill_the_ellipse_within_the_interval():
    result = joulepace.qtm.run({**OBLIQUE, "particle_interval": [[-1, 5], [-2, 0]]}, steps=0)
    radii = np.hypot(*((result.x - [2, -1]) / [3, 1]).T)
    assert (len(radii), radii.max()) == (4000, pytest.approx(1, abs=0.01))
