"""Defines the six loads. Each lists, step by step, the calls of a time-stepping program."""

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import joulepace

STEPS = 500
Work = NDArray[np.float64]


class LoadCall(NamedTuple):
    """Holds one call of a loop, which can be run for real or simulated from its `work`."""

    body: Callable[..., Any]
    args: tuple[Any, ...]
    # This has the cost of each iteration, in any one unit.
    work: Work


Steps = list[list[LoadCall]]


def spin(start: int, stop: int, rounds: NDArray[np.int64]) -> Work:
    """Keep the interpreter busy for each iteration's number of rounds."""
    rows = []
    for count in rounds[start:stop].tolist():
        value = 1.0
        for _ in range(count):
            value = value * 0.999 + 0.001
        rows.append(value)
    return np.array(rows)


def spin_step(shape: Work) -> list[LoadCall]:
    """Return a step with one call of `spin`, whose costs are in proportion to `shape`."""
    # An iteration has 200 rounds on average, and an overhead of about ten more.
    rounds = np.rint(200 * shape / shape.mean()).astype(np.int64)
    return [LoadCall(spin, (rounds,), rounds + 10.0)]


def uniform(n: int, seed: int) -> Steps:
    """Return steps whose iterations all cost the same."""
    return [spin_step(np.ones(n))] * STEPS


def triangular(n: int, seed: int) -> Steps:
    """Return steps whose iterations' costs fall evenly to nothing."""
    return [spin_step(np.arange(n, 0, -1.0))] * STEPS


def changing(n: int, seed: int) -> Steps:
    """Return uniform steps, and then as many in which a few random iterations cost the most."""
    rng = np.random.default_rng(seed)
    later = [spin_step(rng.lognormal(0, 1.5, n)) for _ in range(STEPS // 2)]
    return uniform(n, seed)[: STEPS - len(later)] + later


MAX_ESCAPE_ROUNDS = 300


def escape(start: int, stop: int, points: NDArray[np.complex128]) -> NDArray[np.int64]:
    """Count the rounds of z -> z^4 + c after which each point escapes."""
    rows = []
    for c in points[start:stop].tolist():
        z = 0j
        count = 0
        while count < MAX_ESCAPE_ROUNDS and abs(z) <= 2:
            z *= z
            z = z * z + c
            count += 1
        rows.append(count)
    return np.array(rows)


def mandelbrot(n: int, seed: int) -> Steps:
    """Return steps that draw the set of z -> z^4 + c, as in DLS4LB, through a drifting window."""
    side = round(n**0.5)
    axis = np.linspace(-1.4, 1.4, side)
    grid = (axis[:, None] + 1j * axis).ravel() + 0.1j * np.random.default_rng(seed).normal()
    steps = []
    for shift in np.linspace(-0.8, 0.8, STEPS):
        points = grid + shift
        z = np.zeros_like(grid)
        counts = np.zeros(len(grid))
        inside = np.arange(len(grid))
        for _ in range(MAX_ESCAPE_ROUNDS):
            z[inside] = (z[inside] ** 2) ** 2 + points[inside]
            counts[inside] += 1
            inside = inside[abs(z[inside]) <= 2]
        steps.append([LoadCall(escape, (points,), counts + 2)])
    return steps


def count_triangles(start: int, stop: int, lower: list[list[int]]) -> NDArray[np.int64]:
    """Count the triangles whose highest vertex is each u. `lower[u]` has its lower neighbours."""
    rows = []
    for u in range(start, stop):
        neighbours = set(lower[u])
        found = 0
        for v in lower[u]:
            for w in lower[v]:
                if w in neighbours:
                    found += 1
        rows.append(found)
    return np.array(rows)


def triangles(n: int, seed: int) -> Steps:
    """Return steps that count the triangles of an R-MAT graph, as in the GAP benchmark.

    The graph has the Graph500's probabilities, and 16 edges for each vertex.
    """
    bits = n.bit_length() - 1
    quadrants = np.random.default_rng(seed).choice(
        4, (16 << bits, bits), p=[0.57, 0.19, 0.19, 0.05]
    )
    ends = np.stack([quadrants // 2, quadrants % 2]) @ (1 << np.arange(bits))
    lower: list[list[int]] = [[] for _ in range(1 << bits)]
    for u, v in sorted({(max(pair), min(pair)) for pair in ends.T.tolist() if len(set(pair)) > 1}):
        lower[u].append(v)
    work = np.array([6.0 + sum(3 + len(lower[v]) for v in row) for row in lower])
    return [[LoadCall(count_triangles, (lower,), work)]] * STEPS


# The packet climbs a barrier, so more and more of its fits are refined.
QTM_CASE = {
    "mass": 2000.0,
    "dt": 0.5,
    "steps": STEPS,
    "adaptive": True,
    "initial": {"kind": "gaussian", "momentum": 12.0, "sigma": 0.25},
    "potential": {"kind": "sech2", "V0": 0.036, "alpha": 2.0, "xb": 1.5},
}
TIMED_BLOCKS = 48
TIMED_EVERY = 20


class _RecordingPool(joulepace.Pool):
    """Stands in for a pool, runs each call serially, and records it with its costs."""

    def __init__(self) -> None:
        super().__init__(workers=1)
        self.calls: list[list[LoadCall]] = []

    def loop(self, body: Callable[..., Any], **options: object) -> Any:
        def run(n: int, *args: Any) -> Any:
            args = tuple(arg.copy() if isinstance(arg, np.ndarray) else arg for arg in args)
            is_timed = len(calls) % TIMED_EVERY == 0
            work = _measure_work(body, n, args) if is_timed else calls[-1].work
            calls.append(LoadCall(body, args, work))
            return body(0, n, *args)

        calls: list[LoadCall] = []
        self.calls.append(calls)
        run.stats = None  # type: ignore[attr-defined]
        return run


def _measure_work(body: Callable[..., Any], n: int, args: tuple[Any, ...]) -> Work:
    """Estimate the seconds of each iteration, from the times of blocks of them."""

    def times_s(start: int, stop: int) -> Iterator[float]:
        for _ in range(5):
            started_s = time.perf_counter()
            body(start, stop, *args)
            yield time.perf_counter() - started_s

    work = np.empty(n)
    call_s = min(times_s(0, 0))
    for block in np.array_split(np.arange(n), TIMED_BLOCKS):
        block_s = min(times_s(int(block[0]), int(block[-1]) + 1))
        work[block] = max(block_s - call_s, block_s / 10) / len(block)
    return work


def qtm(n: int, seed: int) -> Steps:
    """Return the steps of an adaptive QTM run, with the real arguments of its three loops."""
    recorder = _RecordingPool()
    joulepace.qtm.run(QTM_CASE, pool=recorder, particles=n)
    return [list(calls) for calls in zip(*recorder.calls, strict=False)][:STEPS]


LOADS = {
    load.__name__: load for load in (qtm, mandelbrot, triangles, triangular, uniform, changing)
}
