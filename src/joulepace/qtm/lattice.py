"""Places the particles of a 2-D run, and finds their neighbours.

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
_MAX_TIES = 32
# The tree is queried in blocks, since its answer takes four times the memory of the table.
_SITES_PER_QUERY = 4096


def disc(count: int) -> Indices:
    """Return the `count` sites nearest to the origin, row by row."""
    radius = math.isqrt(count // 3) + 2
    sites = np.mgrid[-radius : radius + 1, -radius : radius + 1].reshape(2, -1).T
    nearest = np.argsort(np.square(sites).sum(axis=1), kind="stable")[:count]
    return sites[np.sort(nearest)].astype(np.int32)


def spread(sites: Indices, bounds: Field) -> Field:
    """Map the sites to positions that fill an ellipse. `bounds` has (low, high) for each axis."""
    i, j = sites.T
    radius = math.sqrt(len(sites) / math.pi * (1 + _TILT * _TILT))
    unit = np.column_stack((i - _TILT * j, _TILT * i + j)) / radius
    low, high = bounds.T
    positions: Field = (low + high) / 2 + unit * (high - low) / 2
    return positions


def nearest(sites: Indices, size: int) -> Indices:
    """Return each site's `size` nearest sites, itself first. A tie goes to the lower index."""
    # SciPy is imported late, since workers and 1-D runs load this module and do not need it.
    from scipy.spatial import KDTree

    tree = KDTree(sites)
    count = len(sites)
    table = np.empty((count, size), np.int32)
    for start in range(0, count, _SITES_PER_QUERY):
        block = slice(start, start + _SITES_PER_QUERY)
        distances, indices = tree.query(sites[block], min(size + _MAX_TIES, count))
        # One integer key orders the candidates by squared distance, and then by index.
        keys = np.rint(distances * distances).astype(np.int64) * count + indices
        table[block] = np.sort(keys, axis=1)[:, :size] % count
    return table


def corners(sites: Indices, neighbours: Indices) -> Indices:
    """Return for each site two neighbours that make an anticlockwise triangle with it."""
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
