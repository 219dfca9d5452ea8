"""Defines the loop bodies that every pool in the comparison runs."""

import time
from typing import Any

import numpy as np

N = 1001
X = np.linspace(0, 1, N)
HALVES = [(0, N // 2 + 1), (N // 2 + 1, N)]


def empty(start: int, stop: int, x: Any) -> Any:
    """Do next to no work, so that the overhead of a call is what is timed."""
    return x[start:stop] + 1.0


def ten_ms(start: int, stop: int, x: Any) -> Any:
    """Keep a core busy so that two take 10 ms for the loop, whatever their speed."""
    end_s = time.perf_counter() + 0.02 * (stop - start) / N
    while time.perf_counter() < end_s:
        pass
    return x[start:stop] + 1.0


def uneven(start: int, stop: int, x: Any) -> Any:
    """Do work that rises with the square of an iteration's index."""
    rows = []
    for index in range(start, stop):
        value = float(x[index])
        for _ in range(index * index // 1500):
            value = value * 0.999 + 0.001
        rows.append(value)
    return np.array(rows)


def ranges(chunks: int) -> list[tuple[int, int]]:
    """Return equal ranges, the costliest first, which suits a peer that takes them in order."""
    edges = np.linspace(0, N, chunks + 1).astype(int).tolist()
    return list(zip(edges, edges[1:], strict=False))[::-1]  # noqa: RUF007
