"""Reduces a wave packet to the samples that a plot can show.

`qtm --json` prints these, so this module must not import matplotlib.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from joulepace.common.schema import FieldError
from joulepace.qtm.packets import Field
from joulepace.sim.series import Figure, rounded

# The key is the number of dimensions.
MAX_PARTICLES = {1: 300, 2: 1500}
MAX_TRAJECTORIES = 40
MAX_FRAMES = 80

_Row = tuple[Figure, ...]


@dataclass(frozen=True)
class PacketSamples:
    """These samples are the final density at some particles, and the trajectories of a few."""

    time: Figure
    # `y` is None in 1-D.
    x: _Row
    y: _Row | None
    density: _Row
    # A path is one particle's position at each of `times`. All are empty if none were kept.
    times: _Row
    paths_x: tuple[_Row, ...]
    paths_y: tuple[_Row, ...]

    def __post_init__(self) -> None:
        if not len(self.x) == len(self.density) == len(self.x if self.y is None else self.y):
            raise FieldError("x and y must be as long as it", "density")
        if any(len(path) != len(self.times) for path in (*self.paths_x, *self.paths_y)):
            raise FieldError("each path must be as long as it", "times")
        if len(self.paths_y) != (0 if self.y is None else len(self.paths_x)):
            raise FieldError("it must match paths_x in 2-D, and be empty in 1-D", "paths_y")


def sample_packet(
    time: float, x: Field, density: Field, trajectories: Field | None, times: Field | None
) -> PacketSamples:
    """Sample the arrays of a QTM result, leaving out values that overflowed in a failed run."""
    positions = x.reshape(len(x), -1)
    dimensions = positions.shape[1]
    valid = np.flatnonzero(_is_valid(positions).all(axis=1) & _is_valid(density))
    shown = valid[_sample_indices(len(valid), MAX_PARTICLES[dimensions], dimensions)]
    paths, kept_times = np.empty((dimensions, 0, 0)), np.empty(0)
    if trajectories is not None and times is not None:
        frames = _sample_indices(len(times), MAX_FRAMES, 1)
        sampled = trajectories[
            np.ix_(frames, _sample_indices(len(x), MAX_TRAJECTORIES, dimensions))
        ]
        paths, kept_times = sampled.reshape(*sampled.shape[:2], dimensions).T, times[frames]
        paths = paths[:, _is_valid(paths).all(axis=(0, 2))]
    return PacketSamples(
        time,
        _rounded_row(positions[shown, 0]),
        _rounded_row(positions[shown, 1]) if dimensions == 2 else None,
        _rounded_row(density[shown]),
        _rounded_row(kept_times),
        tuple(map(_rounded_row, paths[0])),
        tuple(map(_rounded_row, paths[1])) if dimensions == 2 else (),
    )


def _is_valid(values: Field) -> NDArray[np.bool_]:
    """Return where the values are neither NaN nor so large that they must have overflowed."""
    return np.abs(values) < 1e30


def _sample_indices(count: int, limit: int, dimensions: int) -> NDArray[np.intp]:
    """Choose up to `limit` of `count` indices, in order.

    On a line they are evenly spaced and include the ends. On a lattice even steps would pick whole
    rows, so they are drawn at random, from a fixed seed.
    """
    if count <= limit:
        return np.arange(count)
    if dimensions == 1:
        return np.linspace(0, count - 1, limit).round().astype(np.intp)
    return np.sort(np.random.default_rng(0).choice(count, limit, replace=False))


def _rounded_row(values: Field) -> _Row:
    return tuple(rounded(value) or 0.0 for value in values.tolist())
