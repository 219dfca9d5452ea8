"""A potential that the user gives as a Python function."""

from collections.abc import Callable

import numpy as np

import joulepace
from joulepace.qtm.packets import Field
from joulepace.qtm.propagator import place

# The step of a central difference, as a share of the packet's reach. It is near the cube root of a
# double's precision, where truncation and round-off are equal.
DIFFERENCE_STEP = 1e-5


class OwnPotential:
    """`function(x)` or `function(x, y)` returns V, or a tuple of V and its slope on each axis."""

    def __init__(self, function: Callable[..., object], reach: float | Field) -> None:
        if not callable(function):
            raise joulepace.InputError(
                "potential: it must be a function of x, or in 2-D of x and y; "
                "a built-in potential belongs in the case"
            )
        self._function = function
        self._steps = DIFFERENCE_STEP * np.atleast_1d(reach)

    def __call__(self, x: Field) -> tuple[Field, Field]:
        points = x.reshape(len(x), -1)
        value, *slopes = self._ask(points)
        slopes = slopes or [self._difference(points, axis) for axis in range(points.shape[1])]
        return value, np.column_stack(slopes).reshape(x.shape)

    def _difference(self, points: Field, axis: int) -> Field:
        above, below = points.copy(), points.copy()
        above[:, axis] += self._steps[axis]
        below[:, axis] -= self._steps[axis]
        return (self._ask(above)[0] - self._ask(below)[0]) / (above[:, axis] - below[:, axis])

    def _ask(self, points: Field) -> list[Field]:
        names = ("V", "dV/dx", "dV/dy")[: 1 + points.shape[1]]
        # Copies, so that a function that works in place cannot move the particles.
        answer = self._function(*(column.copy() for column in points.T))
        if not isinstance(answer, tuple):
            return [_checked("V", answer, points)]
        if len(answer) != len(names):
            raise joulepace.InputError(
                f"potential: it returned a tuple of {len(answer)}; "
                f"return V alone, or ({', '.join(names)})"
            )
        return [_checked(name, each, points) for name, each in zip(names, answer, strict=True)]


def _checked(name: str, answer: object, points: Field) -> Field:
    wanted = f"it must be an array of real numbers with the shape of x, ({len(points)},)"
    try:
        values = np.asarray(answer)
    except ValueError:
        raise joulepace.InputError(f"potential: {name} is a ragged list; {wanted}") from None
    if values.dtype.kind not in "fiu":
        found = "None" if answer is None else f"of type {values.dtype}"
        raise joulepace.InputError(f"potential: {name} is {found}; {wanted}")
    if values.shape != (len(points),):
        raise joulepace.InputError(f"potential: {name} has the shape {values.shape}; {wanted}")
    finite = np.isfinite(values)
    if not finite.all():
        first = finite.argmin()
        raise joulepace.InputError(
            f"potential: {name} is {values[first]} at {place(points[first])}; "
            "it must be finite wherever the particles go"
        )
    # A copy, since the function may fill the same array at its next call.
    return values.astype(np.float64)
