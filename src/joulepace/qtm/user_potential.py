"""Wraps a potential that the user gives as a Python function."""

import math
from collections.abc import Callable

import numpy as np

import joulepace
from joulepace.qtm.packets import Field
from joulepace.qtm.propagator import format_position

# The step of a central difference, as a share of the packet's half extent. It is near the cube
# root of a double's precision, where truncation and round-off are equal.
DIFFERENCE_STEP = 1e-5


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
        self._must_clip = False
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
        particles' shape, and once it has raised, the value at the edge of that region stands in.
        """
        if not self._must_clip:
            try:
                return self._in_batches(points)
            except Exception:
                self._must_clip = True
        return self._in_batches(points.clip(reached.min(0), reached.max(0)))

    def _in_batches(self, points: Field) -> Field:
        batches = np.resize(
            points, (math.ceil(len(points) / self._count), self._count, points.shape[1])
        )
        return np.concatenate([self._unchecked_values(batch) for batch in batches])[: len(points)]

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
