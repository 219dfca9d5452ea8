"""This benchmark times the 1-D MWLS kernel on one core: with vectors, without, and in NumPy.

python benchmarks/speed/kernel.py
"""

import statistics
import time
from collections.abc import Callable

import numpy as np
from threadpoolctl import threadpool_limits

from joulepace.qtm import _mwls, space_1d

PARTICLES = 1001
ROUNDS = 31
TIMING_S = 0.02
TERMS = 5


class NumpyFit:
    """NumPy makes the same fit, with a row for each neighbour and a column for each particle.

    It reuses its buffers, sums through BLAS, and eliminates across all particles at once, which is
    quicker than `numpy.linalg.solve` on so many small systems.
    """

    def __init__(self, count: int, half_width: int, rows: int) -> None:
        """Allocate for `rows` neighbours at a time, which decides how the buffers fit a cache."""
        self._half_width = half_width
        self._buffers = np.empty((3, rows, count))
        self._ones = np.ones(rows)
        self._low = np.clip(np.arange(count) - half_width, 0, count - 1 - 2 * half_width)

    def __call__(self, xf: np.ndarray) -> np.ndarray:
        x, f = xf
        size = 2 * self._half_width + 1
        rows = len(self._ones)
        left, right = x[self._low], x[self._low + size - 1]
        scale = 0.9**0.5 / np.maximum(x - left, right - x)
        near_x, near_f = np.lib.stride_tricks.sliding_window_view(xf, len(x) - size + 1, axis=1)
        moments = np.zeros((2 * TERMS - 1, len(x)))
        a = np.zeros((TERMS, len(x)))
        for first in range(0, size, rows):
            count = min(rows, size - first)
            u, difference, weight = self._buffers[:, :count]
            ones = self._ones[:count]
            self._offsets(near_x[first : first + count], x, u)
            self._offsets(near_f[first : first + count], f, difference)
            u *= scale
            np.square(u, out=weight)
            np.subtract(1, weight, out=weight)
            np.square(weight, out=weight)
            np.square(weight, out=weight)
            for power in range(2 * TERMS - 1):
                if power:
                    weight *= u
                moments[power] += ones @ weight
                if power < TERMS:
                    a[power] += np.einsum("jn,jn->n", weight, difference)
        solve([moments[2 * row : row + TERMS].copy() for row in range(TERMS)], a)
        radius = (right - left) / 2
        return np.array((a[0], a[1] * scale, 2 * a[2] * scale * scale, radius * radius)).T

    def _offsets(self, near: np.ndarray, own: np.ndarray, out: np.ndarray) -> None:
        k = self._half_width
        out[:, :k] = near[:, :1]
        out[:, k:-k] = near
        out[:, -k:] = near[:, -1:]
        out -= own


def solve(upper: list[np.ndarray], a: np.ndarray) -> None:
    """Solve the systems in place. `upper` has each row of the matrices from its diagonal on."""
    for pivot, above in enumerate(upper[:-1]):
        factors = above[1:] / above[0]
        for offset, factor in enumerate(factors, 1):
            upper[pivot + offset] -= factor * above[offset:]
        a[pivot + 1 :] -= factors * a[pivot]
    for row in reversed(range(TERMS)):
        a[row] -= np.einsum("jn,jn->n", upper[row][1:], a[row + 1 :])
        a[row] /= upper[row][0]


def seconds_per_call(call: Callable[[], object]) -> float:
    """Return the mean time of `call` over `TIMING_S`, after one call to warm up."""
    call()
    calls = 0
    started_s = time.perf_counter()
    while (spent_s := time.perf_counter() - started_s) < TIMING_S:
        call()
        calls += 1
    return spent_s / calls


def measure() -> dict[str, list[float]]:
    """Return each round's seconds per call for `vector` (which runs use), `scalar` and `numpy`."""
    x = np.cumsum(np.random.default_rng(0).uniform(0.001, 0.003, PARTICLES))
    xf = np.array([x, np.sin(3 * x)])
    half_width = space_1d.half_width_for(PARTICLES)
    widest = _mwls.instruction_sets()[0]

    def compiled() -> np.ndarray:
        return _mwls.fit_line(xf, half_width, 0, PARTICLES)

    def time_numpy(fit: NumpyFit) -> float:
        return seconds_per_call(lambda: fit(xf))

    seconds: dict[str, list[float]] = {"vector": [], "scalar": [], "numpy": []}
    with threadpool_limits(1):
        fits = [NumpyFit(PARTICLES, half_width, rows) for rows in (8, 13, 16, 21, 31, 61)]
        best = min(fits, key=lambda fit: min(time_numpy(fit) for _ in range(5)))
        np.testing.assert_allclose(best(xf), compiled(), atol=1e-7)
        for _ in range(ROUNDS):
            _mwls.use("scalar")
            seconds["scalar"].append(seconds_per_call(compiled))
            _mwls.use(widest)
            seconds["vector"].append(seconds_per_call(compiled))
            seconds["numpy"].append(time_numpy(best))
    return seconds


def main() -> None:
    seconds = measure()
    print(f"One fit at each of {PARTICLES} particles; vectors: {_mwls.instruction_sets()[0]}")
    for name, rounds in seconds.items():
        low, median, high = (1e6 * quartile_s for quartile_s in statistics.quantiles(rounds))
        ratio = median / 1e6 / statistics.median(seconds["vector"])
        print(f"{name:7} {median:7.1f} us (quartiles {low:.1f} to {high:.1f})  {ratio:5.2f}x")


if __name__ == "__main__":
    main()
