"""Wraps a potential that the user gives as a Python function."""

from collections.abc import Callable

import numpy as np

import joulepace
from joulepace.qtm.packets import Field
from joulepace.qtm.propagator import format_position

# The step of a central difference, as a share of the packet's half extent. It is near the cube
# root of a double's precision, where truncation and round-off are equal.
DIFFERENCE_STEP = 1e-5
# A barrier is sought at this many values of x, and of y.
BARRIER_SAMPLES = 8192
BARRIER_SAMPLES_ACROSS = 33


class UserPotential:
    """This `PotentialFunction` calls the user's function, and checks what it returns.

    `function(x)` or `function(x, y)` returns V, or a tuple of V and its slope along each axis.
    Without slopes, they are found by central differences.
    """

    def __init__(
        self, function: Callable[..., object], half_extent: float | Field, count: int
    ) -> None:
        if not callable(function):
            raise joulepace.InputError(
                "potential: it must be a function of x, or in 2-D of x and y; "
                "a built-in potential belongs in the case"
            )
        self._function = function
        self._count = count
        self._steps = DIFFERENCE_STEP * np.atleast_1d(half_extent)

    def __call__(self, x: Field) -> tuple[Field, Field]:
        points = x.reshape(len(x), -1)
        value, *slopes = self._evaluate(points)
        if not slopes:
            slopes = [self._central_difference(points, axis) for axis in range(points.shape[1])]
        return value, np.column_stack(slopes).reshape(x.shape)

    def values_at(self, points: Field, reached: Field) -> Field:
        """Return V at rows of any positions. It may be NaN or infinite where no particle goes.

        `reached` has rows of positions at which the function has worked. It gets arrays of the
        particles' shape, and where it raises, the value at the edge of that region stands in.
        """
        values = []
        for start in range(0, len(points), self._count):
            batch = points[start : start + self._count]
            padded = np.resize(batch, (self._count, points.shape[1]))
            try:
                found = self._unchecked_values(padded)
            except Exception:
                found = self._unchecked_values(padded.clip(reached.min(0), reached.max(0)))
            values.append(found[: len(batch)])
        return np.concatenate(values)

    def _unchecked_values(self, points: Field) -> Field:
        with np.errstate(all="ignore"):
            returned = self._function(*(column.copy() for column in points.T))
        return np.array(returned[0] if isinstance(returned, tuple) else returned, float)

    def _central_difference(self, points: Field, axis: int) -> Field:
        above, below = points.copy(), points.copy()
        above[:, axis] += self._steps[axis]
        below[:, axis] -= self._steps[axis]
        rise = self._evaluate(above)[0] - self._evaluate(below)[0]
        return rise / (above[:, axis] - below[:, axis])

    def _evaluate(self, points: Field) -> list[Field]:
        """Call the function. Return V, followed by the slopes if it gave them."""
        names = ("V", "dV/dx", "dV/dy")[: 1 + points.shape[1]]
        # The function gets copies, so that it cannot move the particles by working in place.
        returned = self._function(*(column.copy() for column in points.T))
        if not isinstance(returned, tuple):
            return [_checked_array("V", returned, points)]
        if len(returned) != len(names):
            raise joulepace.InputError(
                f"potential: it returned a tuple of {len(returned)}; "
                f"return V alone, or ({', '.join(names)})"
            )
        return [
            _checked_array(name, part, points) for name, part in zip(names, returned, strict=True)
        ]


def _checked_array(name: str, returned: object, points: Field) -> Field:
    requirement = f"it must be an array of real numbers with the shape of x, ({len(points)},)"
    try:
        values = np.asarray(returned)
    except ValueError:
        raise joulepace.InputError(f"potential: {name} is a ragged list; {requirement}") from None
    if values.dtype.kind not in "fiu":
        found = "None" if returned is None else f"of type {values.dtype}"
        raise joulepace.InputError(f"potential: {name} is {found}; {requirement}")
    if values.shape != (len(points),):
        raise joulepace.InputError(f"potential: {name} has the shape {values.shape}; {requirement}")
    finite = np.isfinite(values)
    if not finite.all():
        first = finite.argmin()
        raise joulepace.InputError(
            f"potential: {name} is {values[first]} at {format_position(points[first])}; "
            "it must be finite wherever the particles go"
        )
    # This makes a copy, since the function may fill the same array at its next call.
    return values.astype(np.float64)


def find_barrier(potential_at: Callable[[Field], Field], reached: Field) -> float | None:
    """Return the x of the highest peak of V in or near a region, which rows of positions span.

    In the plane, the peak is sought along the floor of the valley: the lowest V over all y.
    """
    low, high = reached.min(0), reached.max(0)
    # Points beyond the particles tell a peak at the region's edge from a slope.
    margin = high[0] - low[0]
    left, right = low[0] - margin, high[0] + margin
    across = [
        np.linspace(*ends, BARRIER_SAMPLES_ACROSS) for ends in zip(low[1:], high[1:], strict=True)
    ]
    for is_first in (True, False):
        x = np.linspace(left, right, BARRIER_SAMPLES // (4 if across else 1))
        grid = np.stack(np.meshgrid(x, *across, indexing="ij"), axis=-1)
        floor = potential_at(grid.reshape(-1, len(low))).reshape(len(x), -1).min(axis=1)
        floor = np.where(np.isfinite(floor), floor, np.inf)
        # A peak has lower ground on both sides, which a wall or a step has not.
        ground = np.maximum(np.minimum.accumulate(floor), np.minimum.accumulate(floor[::-1])[::-1])
        is_peak = np.isfinite(floor) & (floor > ground + 1e-9 * abs(floor))
        is_peak[1:-1] &= (floor[1:-1] >= floor[:-2]) & (floor[1:-1] >= floor[2:])
        if not is_peak.any():
            return None if is_first else float(left + right) / 2
        tops = np.flatnonzero(is_peak & (floor == floor[is_peak].max()))
        # Of equal peaks the first counts, and of a flat top its middle.
        last = tops[0] + np.count_nonzero(tops - tops[0] == np.arange(len(tops))) - 1
        left, right = x[tops[0] - 1], x[last + 1]
    return float(left + right) / 2
