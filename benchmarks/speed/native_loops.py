"""Defines the compiled loops of `native.py`, for Numba here and for C in `native_loops.c`."""

import ctypes
import functools
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
from rounds import seconds_per_call

_inlined = numba.njit(inline="always", error_model="numpy")


@_inlined
def tiny(i, n, x, sizes):
    return x[i] + 1


@_inlined
def stencil(i, n, x, sizes):
    return 0.25 * (x[i] + x[i + 2]) + 0.5 * x[i + 1]


@_inlined
def sines(i, n, x, sizes):
    return math.sin(20 * x[i])


@_inlined
def _pull(own, x, count):
    total = 0.0
    for j in range(count):
        distance = x[j] - own
        total += distance / (distance * distance + 0.01)
    return total


@_inlined
def all_pairs(i, n, x, sizes):
    return _pull(x[i], x, n)


@_inlined
def neighbours(i, n, x, sizes):
    return _pull(x[i], x, sizes[i])


@_inlined
def mandelbrot(i, n, x, sizes):
    total, c_imag = 0.0, 1.1 * i / n
    for column in range(64):
        c_real, real, imag = -2 + 2.5 * column / 64, 0.0, 0.0
        for _ in range(200):
            if real * real + imag * imag >= 4:
                break
            real, imag = real * real - imag * imag + c_real, 2 * real * imag + c_imag
            total += 1
    return total


class Case(NamedTuple):
    """One loop. `sizes` takes each index as a share of n, and gives its number of neighbours."""

    iteration: Any
    n: int
    is_even: bool
    sizes: Callable[[Any], Any] = np.zeros_like


TINY = "Tiny"
CASES = {
    TINY: Case(tiny, 1001, True),
    "Stencil": Case(stencil, 200_000, True),
    "Sines": Case(sines, 100_000, True),
    "All pairs": Case(all_pairs, 1200, True),
    "Triangle of pairs": Case(neighbours, 1500, False, lambda share: 1500 * share),
    "Mandelbrot rows": Case(mandelbrot, 256, False),
    "Graph, sorted by degree": Case(
        neighbours, 20_000, False, lambda share: 12 / (share + 1e-3) ** 0.9
    ),
    "A dense cluster": Case(
        neighbours, 10_000, False, lambda share: 10 + 1000 * np.exp(-(((share - 0.7) / 0.05) ** 2))
    ),
    "Random heavy tail": Case(
        neighbours,
        5000,
        False,
        lambda share: 60 * np.random.default_rng(1).lognormal(0, 1.3, len(share)),
    ),
}


@functools.cache
def arguments(name: str) -> tuple[int, Any, Any, Any]:
    """Return n, x, the sizes and the output of a case."""
    case = CASES[name]
    sizes = case.sizes(np.arange(case.n) / case.n).astype(np.int64).clip(0, case.n)
    return case.n, np.random.default_rng(0).random(case.n + 2), sizes, np.zeros(case.n)


@functools.cache
def numba_body(iteration: Any) -> Any:
    """Return a case's iteration as a body for a pool."""

    @numba.njit(error_model="numpy")
    def body(start, stop, n, x, sizes, out):
        # As under prange, the compiler may know that no index is negative.
        for i in range(max(start, 0), stop):
            out[i] = iteration(i, n, x, sizes)

    return body


@functools.cache
def _prange_loop(iteration: Any) -> Any:
    @numba.njit(parallel=True, error_model="numpy")
    def loop(n, x, sizes, out):
        for i in numba.prange(n):
            out[i] = iteration(i, n, x, sizes)

    return loop


def use_layer(layer: str) -> None:
    """Choose the threading layer of this process, which Numba allows only once."""
    if layer == "tbb":
        # The wheel puts it where the loader does not look.
        ctypes.CDLL(str(Path(sys.prefix, "lib/libtbb.so.12")))
    numba.config.THREADING_LAYER = layer
    numba.set_num_threads(2)


def sample_prange(name: str, chunk: int, sample_s: float) -> float:
    """Time a case under `prange`. A chunk size of 0 is its default."""
    numba.set_parallel_chunksize(chunk)
    return seconds_per_call(
        functools.partial(_prange_loop(CASES[name].iteration), *arguments(name)), sample_s
    )


def c_function(library: str, name: str, suffix: str) -> Any:
    """Return a case's `body` or its `openmp` loop from the compiled library."""
    function = getattr(ctypes.CDLL(library), f"{CASES[name].iteration.__name__}_{suffix}")
    first = ctypes.c_int if suffix == "openmp" else ctypes.c_int64
    function.argtypes = [first, first, ctypes.c_int64, *[ctypes.c_void_p] * 3]
    function.restype = None
    return function


def bound(function: Any, name: str, first: int, second: int) -> Callable[[], None]:
    """Return a call of a C function whose arguments are converted already, to spare that time."""
    n, *arrays = arguments(name)
    values = first, second, n, *(array.ctypes.data for array in arrays)
    return functools.partial(
        function, *(kind(value) for kind, value in zip(function.argtypes, values, strict=True))
    )


def sample_serial(library: str, name: str, sample_s: float) -> float:
    """Time a case's C body over its whole range."""
    return seconds_per_call(
        bound(c_function(library, name, "body"), name, 0, CASES[name].n), sample_s
    )
