"""A run says how far it is from the truth, and the solver that tells it is right itself."""

import json
import math

import numpy as np
import pytest
import scipy.interpolate

import joulepace
from joulepace.qtm import accuracy
from joulepace.qtm.split_operator import Axis, SplitOperator

from support.processes import run
from support.qtm_reference import PLANE_CASES, REFERENCES

PACKET = {
    "mass": 2000.0,
    "dt": 0.15,
    "initial": {"kind": "gaussian", "momentum": 9.0, "sigma": 0.25},
}
THIN = {
    **PACKET,
    "steps": 4000,
    "potential": {"kind": "sech2", "V0": 0.03, "alpha": 20.0, "xb": 2.0},
}
THIN_TOML = """
mass = 2000.0
dt = 0.15
steps = 4000
initial = {kind = "gaussian", momentum = 9.0, sigma = 0.25}
potential = {kind = "sech2", V0 = 0.03, alpha = 20.0, xb = 2.0}
"""


def solve(potential, end_time, momentum):
    def log_psi(points):
        return -(points[:, 0] ** 2) / 0.25 + 1j * momentum * points[:, 0]

    axes = [Axis(-2.0, 1 / (8 + abs(momentum)), 32 + 4 * abs(momentum))]
    solver = SplitOperator(2000.0, log_psi, axes, lambda x: potential(x[:, 0]), end_time, 1e9)
    solver.advance(end_time)
    return solver


@pytest.mark.parametrize(("momentum", "force"), [(0, 0), (300, 0), (-5, 0.05)])
def test_the_solver_follows_a_packet_wherever_it_goes(momentum, force):
    centre = (momentum * 2000 + force * 2000**2 / 2) / 2000
    width = 0.25 * math.hypot(1, 2000 / (2 * 2000 * 0.25**2))
    solver = solve(lambda x: -force * x, 2000, momentum)
    assert solver.probability_beyond(centre + width) == pytest.approx(0.158655, abs=1e-4)


@pytest.mark.slow
def test_the_solver_finds_a_barrier_between_its_points():
    """A delta function of the strength g lets the share 1 / (1 + (m g / k)^2) through."""
    k = np.linspace(5, 35, 3001)
    weights = np.exp(-2 * (0.25 * (k - 20)) ** 2)
    expected = np.average(1 / (1 + (2000 * 0.002 / k) ** 2), weights=weights)
    solver = solve(
        lambda x: 0.002 / (0.003 * math.pi**0.5) * np.exp(-(((x - 2.03) / 0.003) ** 2)), 600, 20
    )
    assert solver.probability_beyond(2.03) == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*(each["case"]["name"] for each in REFERENCES), *PLANE_CASES])
def test_a_case_with_a_known_solution_is_trusted(name, caplog):
    case = ({each["case"]["name"]: each["case"] for each in REFERENCES} | PLANE_CASES)[name]
    sizes = {"particles": 1000, "steps": 300} if name in PLANE_CASES else {"particles": 201}
    result = joulepace.qtm.run(case, **sizes)
    assert result.accuracy.error < 0.002
    assert (result.accuracy.trusted, result.accuracy.trusted_until) == (True, result.time)
    assert "trusted" not in caplog.text


@pytest.mark.slow
def test_the_command_warns_of_a_thin_barrier_and_says_since_when(tmp_path):
    (tmp_path / "thin.toml").write_text(THIN_TOML)
    done = run("qtm", "thin.toml", "--json", "--out", "thin.npz", cwd=tmp_path)
    output = json.loads(done.stdout)
    assert output["accuracy"]["trusted"] is False
    assert output["transmission"] - 0.6034 < output["accuracy"]["error"] + 1e-3 < 0.2
    until = output["accuracy"]["trusted_until"]
    assert f"cannot be trusted after t = {until:.4g}" in done.stderr
    assert joulepace.qtm.run(THIN, steps=round(until / 0.15)).accuracy.trusted
    assert not joulepace.qtm.run(THIN, steps=round(until / 0.15) + 4000 // 64).accuracy.trusted
    assert "NOT TRUSTED" in run("qtm", "thin.toml", cwd=tmp_path).stdout
    (tmp_path / "thin.json").write_text(done.stdout)
    for name in ("thin.npz", "thin.json"):
        run("report", name, "-o", "report.html", cwd=tmp_path)
        assert "NOT TRUSTED" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_a_users_barrier_has_a_transmission_and_a_verdict():
    def barrier(x):
        return 0.02 * np.exp(-((x - 2) ** 2) / 0.02)

    result = joulepace.qtm.run({**PACKET, "steps": 6000}, potential=barrier, particles=201)
    assert result.barrier_x == pytest.approx(2, abs=1e-5)
    assert not result.accuracy.trusted
    assert result.accuracy.error + 1e-3 > abs(result.transmission - 0.602) > 0.05


@pytest.mark.parametrize(
    ("potential", "barrier_x"),
    [
        (lambda x: 0.001 * (x**2 - 1) ** 2, 0),
        (lambda x: 0.001 * (abs(x - 1.5) < 0.25), 1.5),
        (lambda x: 0.001 * np.exp(-(x**2) * 9) + 0.002 * np.exp(-((x - 2) ** 2) * 9), 2),
        (lambda x: 0.01 * np.tanh(9 * x), None),
        (lambda x: 0.01 * np.sqrt(x + 1.5), None),
        (lambda x: 0 * x, None),
        (lambda x: 0.01 * (np.exp(-((x - 4) ** 2) * 9) + np.exp(-((x - 9) ** 2) * 9)), 9),
        (lambda x: 0.01 * np.exp(-((x + 2) ** 2)), None),
        (lambda x: -0.01 / (x + 3), None),
        (lambda x: 0.001 * np.cos(5 * x), None),
        (scipy.interpolate.interp1d([-3, 0, 3], [0.01, 0, 0.01], "quadratic"), None),
    ],
)
def test_the_barrier_is_the_last_peak_ahead_unless_it_is_given(potential, barrier_x):
    case = {**PACKET, "steps": 0}
    found = joulepace.qtm.run(case, potential=potential).barrier_x
    assert found == (None if barrier_x is None else pytest.approx(barrier_x, abs=1e-3))
    assert joulepace.qtm.run(case, potential=potential, barrier_x=0).transmission == pytest.approx(
        0.5
    )


def test_in_the_plane_the_barrier_is_the_saddle():
    case = {**PACKET, "steps": 0, "initial": {"kind": "gaussian", "sigma": [0.25, 0.25]}}
    result = joulepace.qtm.run(case, potential=lambda x, y: 0.01 * np.exp(-((x - 1) ** 2)) + y * y)
    assert result.barrier_x == pytest.approx(1, abs=1e-3)


def test_a_potential_that_is_known_only_where_the_particles_go_is_checked_too():
    def tabulated(x):
        if abs(x).max() > 1.3:
            raise ValueError("out of the table's range")
        return 0.016 * x * x

    assert joulepace.qtm.run({**PACKET, "steps": 100}, potential=tabulated).accuracy.trusted


def test_a_case_that_the_solver_cannot_afford_is_not_trusted(monkeypatch, caplog):
    monkeypatch.setattr(accuracy, "MIN_WORK", 0)
    result = joulepace.qtm.run(THIN, steps=5)
    assert (result.accuracy.error, result.accuracy.trusted) == (None, False)
    assert "cannot follow this case" in caplog.text


@pytest.mark.parametrize(("momentum", "sigma"), [(10_000, 1.0), ([200, -200], [1.0, 1.0])])
def test_a_very_fast_packet_is_checked_too(momentum, sigma):
    initial = {"kind": "gaussian", "momentum": momentum, "sigma": sigma}
    result = joulepace.qtm.run({**PACKET, "steps": 100, "initial": initial}, particles=501)
    assert result.accuracy.trusted


@pytest.mark.slow
def test_a_very_fast_packet_that_a_wall_reflects_is_not_trusted():
    def wall(x):
        return 2.0 * np.exp(-(((x - 5) / 0.01) ** 2)), 0 * x

    initial = {"kind": "gaussian", "momentum": 40, "sigma": 1.0}
    result = joulepace.qtm.run(
        {**PACKET, "steps": 3000, "initial": initial}, potential=wall, particles=101
    )
    assert result.transmission > 0.99
    assert not result.accuracy.trusted
