"""Where the particles of a 2-D run start, and which are neighbours.

Sites are points of the integer lattice. Distances between them are exact, so the neighbours do not
depend on the machine or on SciPy's version, and a checkpoint need not hold them.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from joulepace.qtm.packets import Field

Indices = NDArray[np.int32]

# At this slope no two sites have the same x, so the probability beyond a line has no large jumps.
_TILT = (math.sqrt(5) - 1) / 2
# No circle around a site, of a stencil's size, passes through more sites than this.
_MOST_TIES = 32
# Sites asked of the tree at once. Its answer takes four times the memory of the table.
_BLOCK = 4096


def disc(count: int) -> Indices:
    """The `count` sites nearest to the origin, row by row."""
    reach = math.isqrt(count // 3) + 2
    sites = np.mgrid[-reach : reach + 1, -reach : reach + 1].reshape(2, -1).T
    nearest = np.argsort(np.square(sites).sum(axis=1), kind="stable")[:count]
    return sites[np.sort(nearest)].astype(np.int32)


def spread(sites: Indices, ends: Field) -> Field:
    """Positions that fill the ellipse within `ends`, which has a row of (low, high) per axis."""
    i, j = sites.T
    radius = math.sqrt(len(sites) / math.pi * (1 + _TILT * _TILT))
    unit = np.column_stack((i - _TILT * j, _TILT * i + j)) / radius
    low, high = ends.T
    positions: Field = (low + high) / 2 + unit * (high - low) / 2
    return positions


def nearest(sites: Indices, size: int) -> Indices:
    """For each site, the `size` nearest, itself first. Of equally near ones, the earlier."""
    # Here, since workers and 1-D runs import this module and have no use for SciPy.
    from scipy.spatial import KDTree

    tree, count = KDTree(sites), len(sites)
    table = np.empty((count, size), np.int32)
    for start in range(0, count, _BLOCK):
        distances, found = tree.query(sites[start : start + _BLOCK], min(size + _MOST_TIES, count))
        ranks = np.rint(distances * distances).astype(np.int64) * count + found
        table[start : start + _BLOCK] = np.sort(ranks, axis=1)[:, :size] % count
    return table


def corners(sites: Indices, neighbours: Indices) -> Indices:
    """For each site, two near ones that make an anticlockwise triangle with it."""
    near = neighbours[:, 1:9]
    offsets = sites[near] - sites[:, None]
    turns = _cross(offsets[:, :1], offsets)
    other = near[np.arange(len(sites)), (turns != 0).argmax(axis=1)]
    anticlockwise = _cross(offsets[:, 0], sites[other] - sites) > 0
    pairs = np.column_stack((near[:, 0], other))
    return np.where(anticlockwise[:, None], pairs, pairs[:, ::-1])


def _cross(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    product: NDArray[Any] = a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]
    return product
