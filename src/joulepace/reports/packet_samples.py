"""A wave packet, thinned to what a plot can show."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from joulepace.common.schema import FieldError
from joulepace.qtm.packets import Field
from joulepace.sim.series import Figure, rounded

# By the number of dimensions.
MAX_PARTICLES = {1: 300, 2: 1500}
MAX_TRAJECTORIES = 40
MAX_FRAMES = 80

_Row = tuple[Figure, ...]


@dataclass(frozen=True)
class Packet:
    time: Figure
    # Of some particles, at the end. `y` is None in 1-D.
    x: _Row
    y: _Row | None
    density: _Row
    # For each of a few particles, its place at each of the times. Empty if none were kept.
    times: _Row
    paths_x: tuple[_Row, ...]
    paths_y: tuple[_Row, ...]

    def __post_init__(self) -> None:
        if not len(self.x) == len(self.density) == len(self.x if self.y is None else self.y):
            raise FieldError("x and y must be as long as it", "density")
        if any(len(each) != len(self.times) for each in (*self.paths_x, *self.paths_y)):
            raise FieldError("each path must be as long as it", "times")
        if len(self.paths_y) != (0 if self.y is None else len(self.paths_x)):
            raise FieldError("it must match paths_x in 2-D, and be empty in 1-D", "paths_y")


def thin(
    time: float, x: Field, density: Field, trajectories: Field | None, times: Field | None
) -> Packet:
    """The arrays are those of a QTM result. What has overflowed in a failed run is left out."""
    places = x.reshape(len(x), -1)
    dimensions = places.shape[1]
    sound = np.flatnonzero(_is_sound(places).all(axis=1) & _is_sound(density))
    shown = sound[_some(len(sound), MAX_PARTICLES[dimensions], dimensions)]
    paths, kept_times = np.empty((dimensions, 0, 0)), np.empty(0)
    if trajectories is not None and times is not None:
        frames = _some(len(times), MAX_FRAMES, 1)
        some = trajectories[np.ix_(frames, _some(len(x), MAX_TRAJECTORIES, dimensions))]
        paths, kept_times = some.reshape(*some.shape[:2], dimensions).T, times[frames]
        paths = paths[:, _is_sound(paths).all(axis=(0, 2))]
    return Packet(
        time,
        _row(places[shown, 0]),
        _row(places[shown, 1]) if dimensions == 2 else None,
        _row(density[shown]),
        _row(kept_times),
        tuple(map(_row, paths[0])),
        tuple(map(_row, paths[1])) if dimensions == 2 else (),
    )


def _is_sound(values: Field) -> NDArray[np.bool_]:
    return np.abs(values) < 1e30


def _some(count: int, most: int, dimensions: int) -> NDArray[np.intp]:
    """On a line the ends are kept. On a lattice, even steps would pick whole rows."""
    if count <= most:
        return np.arange(count)
    if dimensions == 1:
        return np.linspace(0, count - 1, most).round().astype(np.intp)
    return np.sort(np.random.default_rng(0).choice(count, most, replace=False))


def _row(values: Field) -> _Row:
    return tuple(rounded(each) or 0.0 for each in values.tolist())
