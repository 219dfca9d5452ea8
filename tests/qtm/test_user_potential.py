"""A potential that the user gives as a function is used and checked."""

import numpy as np
import pytest

import joulepace

from support.qtm_reference import PLANE_CASES, REFERENCES

QUARTIC = {**REFERENCES[5]["case"], "particles": 101, "steps": 100}
HARMONIC_2D = {**PLANE_CASES["harmonic_2d"], "particles": 200, "steps": 20}


def quartic(x):
    return 0.016 * x**2 + 0.004 * x**4


def bowl(x, y):
    return (0.16 * x**2 + 0.49 * y**2) / 2


def in_place(x):
    x[:] = quartic(x)
    return x


@pytest.mark.parametrize(
    ("case", "potential"),
    [
        (QUARTIC, quartic),
        (QUARTIC, in_place),
        (QUARTIC, lambda x: (quartic(x), 0.032 * x + 0.016 * x**3)),
        (HARMONIC_2D, bowl),
        (HARMONIC_2D, lambda x, y: (bowl(x, y), 0.16 * x, 0.49 * y)),
    ],
)
def test_a_function_gives_what_the_same_built_in_potential_does(case, potential):
    expected = joulepace.qtm.run(case)
    barrier = {"kind": "sech2", "V0": 1, "alpha": 1}
    found = joulepace.qtm.run({**case, "potential": barrier}, potential=potential)
    for name in ("x", "velocity", "density", "phase"):
        assert np.abs(getattr(found, name) - getattr(expected, name)).max() < 1e-9
    assert found.transmission is None


def test_a_given_slope_is_the_one_used():
    result = joulepace.qtm.run(QUARTIC, potential=lambda x: (0 * x, np.full_like(x, -2.0)))
    assert result.mean_x == pytest.approx(0.2 + 2.0 / 2000 * result.time**2 / 2)


@pytest.mark.parametrize(
    ("case", "potential", "message"),
    [
        (QUARTIC, "harmonic", "it must be a function of x"),
        (QUARTIC, lambda x: None, "V is None; it must be an array of real numbers"),
        (QUARTIC, lambda x: x.sum(), "V has the shape (); it must be an array"),
        (QUARTIC, lambda x: x[:, None], "V has the shape (101, 1)"),
        (QUARTIC, lambda x: [x, 1], "V is a ragged list"),
        (QUARTIC, lambda x: 1j * x, "V is of type complex128"),
        (QUARTIC, lambda x: (x, x[1:]), "dV/dx has the shape (100,)"),
        (
            QUARTIC,
            lambda x: np.where(x > 1.19, np.inf, x),
            "V is inf at x = 1.2; it must be finite",
        ),
        (HARMONIC_2D, lambda x, y: (x, y), "a tuple of 2; return V alone, or (V, dV/dx, dV/dy)"),
        (HARMONIC_2D, lambda x, y: (x, x, y * np.nan), "dV/dy is nan at x = "),
    ],
)
def test_a_wrong_return_value_is_named(case, potential, message):
    with pytest.raises(joulepace.InputError, match=r"^potential: ") as refusal:
        joulepace.qtm.run(case, potential=potential)
    assert message in str(refusal.value)


def test_the_users_functions_keep_the_users_floating_point_settings():
    seen = []

    def potential(x):
        seen.append(np.geterr()["divide"])
        return quartic(x), 0 * x

    with np.errstate(divide="raise"):
        joulepace.qtm.run(
            QUARTIC, steps=2, potential=potential, progress=lambda *_: potential(np.ones(1))
        )
    # The check that follows the steps also asks for values far from any particle.
    assert seen[:5] == ["raise"] * 5
