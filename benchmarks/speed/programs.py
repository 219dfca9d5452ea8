"""Times three kinds of program on two workers, each beside what its author would otherwise use."""

import math
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import joblib
import numba
import numpy as np
from rounds import fastest, interleaved, samplers_of, show

import joulepace

# The stencil's two grids take 32 MB together.
SIDE = 1414
PARTICLES = 1_000_000
TASKS = 10_000
SAMPLE_S = 0.2


def relax_rows(start: int, stop: int, new: Any, old: Any) -> None:
    for row in numba.prange(start + 1, stop + 1):
        for column in range(1, old.shape[1] - 1):
            across = old[row, column - 1] + old[row, column + 1]
            new[row, column] = 0.25 * (old[row - 1, column] + old[row + 1, column] + across)


relax = numba.njit(relax_rows)
relax_with_prange = numba.njit(parallel=True)(relax_rows)


def stencil() -> None:
    """Compare a compiled stencil, which writes in place, with Numba's `prange`."""
    numba.set_num_threads(2)
    for side in (SIDE, round(SIDE * math.sqrt(2))):
        old = np.random.default_rng(0).random((side, side))
        new = np.zeros_like(old)
        with joulepace.Pool(2) as pool:
            shared = pool.shared(new), pool.shared(old)
            calls = {
                "`Pool`": partial(pool.loop(relax), side - 2, *shared),
                "`prange`": partial(relax_with_prange, 0, side - 2, new, old),
                "serial": partial(relax, 0, side - 2, new, old),
            }
            seconds = interleaved(samplers_of(calls, SAMPLE_S))
        assert np.array_equal(shared[0], new)
        show(f"Stencil on two grids of {old.nbytes / 1e6:.0f} MB", seconds, "`prange`")


def walk(start: int, stop: int, x: Any, rng: Any) -> Any:
    return 0.99 * x[start:stop] + 0.1 * rng.standard_normal(stop - start)


def walk_in_place(start: int, stop: int, x: Any, rng: Any) -> None:
    x[start:stop] = walk(start, stop, x, rng)


def monte_carlo() -> None:
    """Compare a seeded step of random walks with the same vectorised code in one process."""
    x, rng = np.zeros(PARTICLES), np.random.default_rng(7)
    with joulepace.Pool(2) as pool:
        returning = pool.loop(walk, seed=7)

        def step_by_returning() -> None:
            nonlocal x
            x = returning(PARTICLES, x)

        calls = {
            "serial": partial(walk, 0, PARTICLES, x, rng),
            "`Pool`, in place": partial(
                pool.loop(walk_in_place, seed=7), PARTICLES, pool.shared(x)
            ),
            "`Pool`, returning rows": step_by_returning,
        }
        show("Monte Carlo step", interleaved(samplers_of(calls, SAMPLE_S)), "serial")


def task(size: int) -> float:
    return math.fsum(map(math.sqrt, range(size)))


def sweep() -> None:
    """Compare a sweep of uneven tasks with joblib and `ProcessPoolExecutor` at their best."""
    sizes = np.random.default_rng(0).lognormal(7, 1.5, TASKS).astype(int).tolist()
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(2, fork) as standard, joulepace.Pool(2) as pool:

        def by_executor(executor: Any, **options: int) -> list[float]:
            return list(executor.map(task, sizes, **options))

        def by_joblib(backend: str) -> list[float]:
            return joblib.Parallel(2, backend)(map(joblib.delayed(task), sizes))

        joulepace.register_joblib(pool)
        chunked = {
            str(size): partial(by_executor, standard, chunksize=size) for size in (10, 100, 500)
        }
        best = fastest(chunked)
        calls = {
            "`pool.map`": partial(pool.map, task, sizes),
            "our executor's `map`": partial(by_executor, pool.executor()),
            "our executor, task by task": partial(by_executor, pool.executor(), chunksize=1),
            "joblib on our back end": partial(by_joblib, "joulepace"),
            "joblib": partial(by_joblib, "loky"),
            "`ProcessPoolExecutor`, task by task": partial(by_executor, standard),
            f"the same in chunks of {best}": chunked[best],
        }
        expected = list(map(task, sizes))
        assert all(call() == expected for call in calls.values())
        show(
            "A sweep of uneven tasks", interleaved(samplers_of(calls, 1e-3), rounds=7), "`pool.map`"
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (stencil, monte_carlo, sweep)}
    for name in sys.argv[1:] or parts:
        parts[name]()
