"""The compiled fits agree with NumPy, and bit for bit with each other."""

import hashlib
import platform
import signal
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import joulepace
from joulepace.qtm import _mwls, lattice

from support.qtm_reference import PLANE_CASES, REFERENCES

INSTRUCTION_SETS = _mwls.instruction_sets()


@pytest.fixture(autouse=True)
def _back_to_the_widest():
    yield
    _mwls.use(INSTRUCTION_SETS[0])


def row(count):
    """Return x and a field for `count` unevenly spaced particles on a line."""
    x = np.cumsum(np.random.default_rng(0).uniform(0.02, 0.06, count))
    return np.array([x, np.sin(3 * x) + np.exp(-x)])


def line_fit(x, f, half_width, particle, degree):
    """State one particle's fit on a line in NumPy."""
    low = min(max(particle - half_width, 0), len(x) - 2 * half_width - 1)
    near = slice(low, low + 2 * half_width + 1)
    h = np.abs(x[near] - x[particle]).max()
    u = (x[near] - x[particle]) / h
    a = np.polynomial.polynomial.polyfit(u, f[near] - f[particle], degree, w=(1 - 0.9 * u**2) ** 2)
    return a[0], a[1] / h, 2 * a[2] / h**2, (np.ptp(x[near]) / 2) ** 2


def cloud(size):
    """Return a lattice and its neighbours, sheared and jittered so that no term vanishes."""
    sites = lattice.disc(200)
    jitter = np.random.default_rng(0).uniform(-0.3, 0.3, sites.shape)
    return (sites + jitter) @ np.array([[0.1, 0.03], [0.02, 0.05]]), lattice.nearest(sites, size)


def plane_fit(x, f, near, particle):
    """State one particle's fit in the plane in NumPy."""
    d = x[near] - x[particle]
    metric = np.linalg.inv(d.T @ d)
    distances = np.einsum("ni,ij,nj->n", d, metric, d)
    root_weights = (1 - 0.9 * distances / distances.max())[:, None] ** 2
    powers = [(total - b, b) for total in range(5) for b in range(total + 1)]
    terms = np.column_stack([d[:, 0] ** a * d[:, 1] ** b for a, b in powers])
    a = np.linalg.lstsq(terms * root_weights, (f[near] - f[particle]) * root_weights, rcond=None)[0]
    radius_squared = np.full(f.shape[1], 2 * distances.max() / metric.trace())
    return np.column_stack((a[0], a[1], a[2], 2 * (a[3] + a[5]), radius_squared))


def two_fields(x):
    return np.column_stack((np.sin(3 * x[:, 0] + x[:, 1]), np.exp(x[:, 0] * x[:, 1])))


@pytest.mark.parametrize(("half_width", "degree"), [(3, 4), (15, 4), (70, 4), (3, 2), (15, 6)])
def test_fits_on_a_line_agree_with_numpy(half_width, degree):
    xf = row(141)
    expected = [line_fit(*xf, half_width, particle, degree) for particle in range(141)]
    found = _mwls.fit_line(xf, half_width, 0, 141, degree)
    assert found == pytest.approx(np.array(expected), abs=1e-7)


@pytest.mark.parametrize(("size", "fields"), [(61, 1), (61, 2), (200, 2)])
def test_fits_in_the_plane_agree_with_numpy(size, fields):
    x, neighbours = cloud(size)
    f = two_fields(x)[:, :fields]
    expected = np.array(
        [plane_fit(x, f, near, particle) for particle, near in enumerate(neighbours)]
    )
    assert np.abs(_mwls.fit_plane(np.hstack((x, f)), neighbours, 0, 200) - expected).max() < 1e-7


def test_the_widest_vectors_of_this_processor_are_offered():
    flags = Path("/proc/cpuinfo").read_text().split()
    on_x86 = [name for name in ("avx512f", "avx", "sse2") if name in flags]
    vectors = {"x86_64": on_x86, "aarch64": ["neon"]}
    assert [*vectors.get(platform.machine(), []), "scalar"] == INSTRUCTION_SETS
    with pytest.raises(ValueError, match=r"must be one of .*scalar"):
        _mwls.use("mmx")


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
@pytest.mark.parametrize(
    ("count", "half_width", "degree"),
    [(3, 1, 2), (7, 3, 6), (11, 4, 4), (12, 4, 4), (13, 2, 4), (29, 6, 2), (30, 7, 4), (31, 5, 6)],
)
def test_every_range_of_a_line_has_the_scalar_bits(name, count, half_width, degree):
    xf = row(count)
    wanted = np.random.default_rng(1).integers(0, 2, count) * 0.5
    _mwls.use("scalar")
    whole = _mwls.fit_line(xf, half_width, 0, count, degree)
    masked = np.where(wanted[:, None] > 0, whole, 0)
    assert np.isfinite(whole).all()
    _mwls.use(name)
    for start in range(count + 1):
        for stop in range(start, count + 1):
            found = _mwls.fit_line(xf, half_width, start, stop, degree)
            assert found.tobytes() == whole[start:stop].tobytes()
            found = _mwls.fit_line(xf, half_width, start, stop, degree, wanted[start:stop])
            assert found.tobytes() == masked[start:stop].tobytes()


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
@pytest.mark.parametrize("fields", [1, 2])
def test_chunks_of_the_plane_have_the_scalar_bits(name, fields):
    x, neighbours = cloud(200)
    points = np.hstack((x, two_fields(x)[:, :fields]))
    _mwls.use("scalar")
    whole = _mwls.fit_plane(points, neighbours, 0, 200)
    _mwls.use(name)
    for size in (1, 2, 3, 4, 5, 7, 199):
        bounds = pairwise([*range(0, 200, size), 200])
        chunks = [_mwls.fit_plane(points, neighbours, *chunk) for chunk in bounds]
        assert np.concatenate(chunks).tobytes() == whole.tobytes()


def test_a_long_range_of_a_line_has_the_bits_of_short_ones():
    """A long range is computed in slices."""
    xf, wanted = row(6001), np.arange(6001.0) % 7
    chunks = [
        _mwls.fit_line(xf, 2000, start, stop, 2, wanted[start:stop])
        for start, stop in pairwise([0, 2000, 4000, 6001])
    ]
    assert _mwls.fit_line(xf, 2000, 0, 6001, 2, wanted).tobytes() == np.vstack(chunks).tobytes()


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_every_machine_gives_the_same_bits(name):
    """The inputs take only exact arithmetic. A fused multiply-add would change the digest."""
    index = np.arange(200)
    noise = index * index % 17 / 50
    x, sites = (index + noise) / 30, lattice.disc(200)
    points = np.column_stack((sites[:, 0] + noise, sites[:, 1] - noise[::-1], 1 / (1 + x), x))
    _mwls.use(name)
    fits = [_mwls.fit_line(np.array([x, 1 / (1 + x)]), 9, 0, 200, degree) for degree in (2, 4, 6)]
    fits.append(_mwls.fit_plane(points, lattice.nearest(sites, 61), 0, 200))
    digest = hashlib.sha256(b"".join(fit.astype("<f8").tobytes() for fit in fits))
    assert digest.hexdigest()[:16] == "33ce2a4373524664"


@pytest.mark.parametrize(
    "case",
    [
        REFERENCES[6]["case"],
        {**REFERENCES[3]["case"], "adaptive": True},
        PLANE_CASES["two_gaussians_oblique_2d"],
    ],
    ids=["1-D", "adaptive", "2-D"],
)
def test_a_run_is_bit_identical_under_every_instruction_set(case):
    def state(name):
        _mwls.use(name)
        result = joulepace.qtm.run(case, particles=203, steps=10)
        return np.column_stack((result.x, result.velocity, result.density, result.phase)).tobytes()

    assert len({state(name) for name in INSTRUCTION_SETS}) == 1


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_a_stencil_that_cannot_be_fitted_spoils_no_other_lane(name):
    xf = row(40)
    xf[0, 10:15] = xf[0, 12]
    _mwls.use(name)
    fits = _mwls.fit_line(xf, 2, 0, 40)
    assert np.isnan(fits[12, :3]).all()
    assert np.isfinite(np.delete(fits, range(9, 16), axis=0)).all()


def test_a_signal_ends_a_long_fit():
    def interrupt(*_):
        raise KeyboardInterrupt

    # This fit would take hours.
    xf = np.tile(np.arange(4e6), (2, 1))
    before = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.02)
        with pytest.raises(KeyboardInterrupt):
            _mwls.fit_line(xf, 1_000_000, 0, 4_000_000)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


@pytest.mark.parametrize(
    "arguments",
    [
        (1, 3, 0, 9),
        (2, 5, 0, 9),
        (2, 1, 0, 9),
        (2, 3, -1, 9),
        (2, 3, 0, 11),
        (2, 3, 0, 9, 8),
        (2, 3, 0, 9, 4, np.ones(8)),
    ],
)
def test_a_fit_on_a_line_never_reads_outside_its_arrays(arguments):
    rows, *rest = arguments
    with pytest.raises(ValueError, match="must"):
        _mwls.fit_line(row(10)[:rows], *rest)


@pytest.mark.parametrize(
    "wrong",
    [
        {"start": -1},
        {"stop": 201},
        {"points": np.zeros((200, 2))},
        {"points": np.zeros((200, 5))},
        {"neighbours": np.zeros((199, 61), np.int32)},
        {"neighbours": np.zeros((200, 14), np.int32)},
        {"neighbours": np.full((200, 61), 200, np.int32)},
        {"neighbours": np.full((200, 61), -1, np.int32)},
    ],
)
def test_a_fit_in_the_plane_never_reads_outside_its_arrays(wrong):
    x, neighbours = cloud(61)
    right = {"points": np.hstack((x, x)), "neighbours": neighbours, "start": 0, "stop": 200}
    with pytest.raises(ValueError, match="must"):
        _mwls.fit_plane(**{**right, **wrong})
