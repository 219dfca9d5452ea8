"""The compiled arithmetic between the fits agrees with its statement in NumPy."""

import numpy as np
import pytest

from joulepace.qtm import _arithmetic

N = 50
DT, MASS = 0.1, 3.0


def noise(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape) for shape in shapes]


def close(expected):
    return pytest.approx(expected, rel=1e-13, abs=1e-15)


def test_the_rows_of_the_loops():
    line, plane, flow = noise((N, 4), (N, 1, 5), (N, 2, 5))
    q = -(line[:, 2] + line[:, 1] ** 2) / (2 * MASS)
    assert _arithmetic.quantum_rows(line, MASS) == close(np.column_stack((q, line[:, 0])))
    assert np.array_equal(_arithmetic.flow_rows(line), line[:, [1, 3, 0]])
    assert np.array_equal(_arithmetic.force_rows(line), -line[:, 1])
    assert np.array_equal(_arithmetic.plane_force_rows(plane), -plane[:, 0, 1:3])
    q = -(plane[:, 0, 3] + np.square(plane[:, 0, 1:3]).sum(axis=1)) / (2 * MASS)
    expected = np.column_stack((q, plane[:, 0, 0]))
    assert _arithmetic.plane_quantum_rows(plane, MASS) == close(expected)
    rows = _arithmetic.plane_flow_rows(flow, DT)
    assert 1 + DT * rows[:, 0] == close(np.linalg.det(np.eye(2) + DT * flow[:, :, 1:3]))
    assert np.array_equal(rows[:, 1:], np.column_stack((flow[:, 0, 4], flow[:, :, 0])))


def test_a_ridge_in_a_channel():
    [positions] = noise((N, 2))
    x, y = positions.T
    across = 2 / np.cosh(0.7 * (x - 0.1)) ** 2
    value, slope = _arithmetic.barrier(positions, 2, 0.7, 0.1, 3)
    assert value == close(across + 1.5 * y * y)
    assert slope == close(np.column_stack((-1.4 * np.tanh(0.7 * (x - 0.1)) * across, 3 * y)))


def test_the_share_of_the_sextic_is_a_ramp():
    quadratic, quartic, sextic = noise((N, 4), (N, 4), (N, 4))
    quartic[:, 3] = np.abs(quartic[:, 3])
    low, high = (fit[:, 2] + fit[:, 1] ** 2 for fit in (quadratic, quartic))
    shares = _arithmetic.sextic_shares(quadratic, quartic, 0.7)
    assert shares == close(np.clip(np.abs(low - high) * quartic[:, 3] / 0.7 - 1, 0, 1))
    assert {0, 1} < set(shares)
    expected = quartic + shares[:, None] * (sextic - quartic) * [1, 1, 1, 0]
    assert _arithmetic.blended(quartic, sextic, shares) == close(expected)


@pytest.mark.parametrize("shape", [(N,), (N, 2)])
def test_a_kick_and_a_drift(shape):
    x, v, slope, force, residual, c, s, potential, quantum = noise(*[shape] * 5, N, N, N, (N, 2))
    new_v, new_s = _arithmetic.kick(v, s, potential, slope, quantum, force, DT, MASS)
    assert new_v == close(v + DT * (force - slope) / MASS)
    assert new_s == close(s - DT * (potential + quantum[:, 0]))

    expansion, radius_squared = np.linspace(-1, 1, N), np.linspace(0.5, 5, N)
    flow = np.column_stack((expansion, radius_squared, residual))
    pull = np.minimum(1, 50 * DT / (MASS * radius_squared))
    new_x, new_v, new_c, new_s, first_not_finite = _arithmetic.drift(
        x, v, c, s, quantum, flow, DT, MASS, 50
    )
    assert (new_x, new_v, first_not_finite) == (
        close(x + DT * v),
        close(v + (pull * residual.T).T),
        N,
    )
    assert new_c == close(c - np.log1p(DT * expansion) / 2 + pull * quantum[:, 1])
    assert new_s == close(s + DT * MASS / 2 * np.square(v).reshape(N, -1).sum(axis=1))

    for particle, column, value in ((30, 0, -2 / DT), (20, 0, np.nan), (10, 1, np.nan)):
        flow[particle, column] = value
        assert _arithmetic.drift(x, v, c, s, quantum, flow, DT, MASS, 50)[4] == particle


@pytest.mark.parametrize("height", [0.3, -2.0])
def test_a_barrier_or_a_well(height):
    x = np.append(np.linspace(-9, 11, 101), [-1e4, 1e4])
    tanh = np.tanh(0.7 * (x - 1))
    value, slope = _arithmetic.barrier(x, height, 0.7, 1, 0)
    assert (value, slope) == (close(height * (1 - tanh**2)), close(-1.4 * tanh * value))


def test_the_stretching_is_right_to_round_off():
    z = np.geomspace(1e-12, 0.9, 2000) * np.resize([1, -1], 2000)
    zero = np.zeros_like(z)
    flow = np.column_stack((z, zero + 1, zero))
    c = _arithmetic.drift(zero, zero, zero, zero, np.zeros((2000, 2)), flow, 1, 1, 0)[2]
    assert np.abs(-2 * c / np.log1p(z) - 1).max() < 7e-16


@pytest.mark.parametrize(
    ("x", "first"),
    [
        ([0, 1, 2], 3),
        ([0, 1, 1], 1),
        ([0, 2, 1], 1),
        ([0, np.nan, 2], 0),
        ([-np.inf, 1, 2], 0),
        ([0, 1, np.inf], 2),
    ],
)
def test_the_first_crossing_on_a_line(x, first):
    assert _arithmetic.first_out_of_order(np.array(x, float)) == first


@pytest.mark.parametrize(("y", "first"), [(2, 4), (0.5, 4), (-0.5, 3), (np.inf, 3), (np.nan, 3)])
def test_the_first_fold_in_the_plane(y, first):
    x = np.array([[0, 0], [1, 0], [0, 1], [1, y]], float)
    corners = np.array([[1, 2], [2, 0], [0, 1], [0, 1]], np.int32)
    assert _arithmetic.first_turned_over(x, corners) == first
    with pytest.raises(ValueError, match="every corner"):
        _arithmetic.first_turned_over(x, corners + 2)


@pytest.mark.parametrize(
    "field", [np.zeros(N - 1), np.zeros(N, np.int64), np.zeros(N, ">f8"), np.zeros(2 * N)[::2]]
)
def test_an_array_of_another_size_or_kind_is_refused(field):
    with pytest.raises(ValueError, match=r"must hold 50 doubles|contiguous"):
        _arithmetic.stack_points(np.zeros((N, 2)), field)
