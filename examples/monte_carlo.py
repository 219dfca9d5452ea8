"""Estimates pi from random points. The digits are the same on any number of workers."""

import operator

import joulepace


def count_hits(start, stop, rng):
    """Return how many of this range's points fall inside the unit circle."""
    x, y = rng.random((2, stop - start))
    return int((x * x + y * y < 1).sum())


points = 20_000_000
with joulepace.Pool() as pool:
    hits = pool.loop(count_hits, seed=7, reduce=operator.add)(points)
print(f"pi is about {4 * hits / points:.6f}")
