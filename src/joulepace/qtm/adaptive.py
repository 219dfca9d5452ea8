"""An adaptive fit on a line adds a sextic only where a quadratic and a quartic disagree.

So the cost of a particle depends on the packet around it, and the loops are uneven.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

import joulepace
from joulepace.qtm import _arithmetic, _mwls
from joulepace.qtm.case import LineCase
from joulepace.qtm.packets import Field
from joulepace.qtm.space_1d import LineSpace

# The disagreement in 2 m H^2 Q at which refining starts. At H = 0.24 sigma, it is 1e-3 in
# 2 m sigma^2 Q.
REFINEMENT_THRESHOLD = 6e-5
# The sextic needs a wider stencil: on the quartic's, two of the reference cases are unstable.
SEXTIC_STENCIL_FACTOR = 1.4


def quantum_potential(
    start: int, stop: int, xc: Field, half_width: int, mass: float
) -> tuple[Field, Field]:
    """Compute rows of (Q, the residual of C), and each particle's share of the sextic fit.

    The other two loops blend their fits by the same shares.
    """
    quadratic = _mwls.fit_line(xc, half_width, start, stop, 2)
    quartic = _mwls.fit_line(xc, half_width, start, stop)
    share = _arithmetic.sextic_shares(quadratic, quartic, REFINEMENT_THRESHOLD)
    return _arithmetic.quantum_rows(_refined(quartic, share, start, xc, half_width), mass), share


def quantum_force(start: int, stop: int, xq: Field, half_width: int, share: Field) -> Field:
    """Compute the quantum force, -dQ/dx, from fits that are blended by `share`."""
    quartic = _mwls.fit_line(xq, half_width, start, stop)
    return _arithmetic.force_rows(_refined(quartic, share[start:stop], start, xq, half_width))


def divergence(start: int, stop: int, xv: Field, half_width: int, share: Field) -> Field:
    """Compute the rows of `Space.flow` from fits of v that are blended by `share`."""
    quartic = _mwls.fit_line(xv, half_width, start, stop)
    return _arithmetic.flow_rows(_refined(quartic, share[start:stop], start, xv, half_width))


def sextic_half_width(half_width: int) -> int:
    """Return how many neighbours a sextic's stencil has on each side, given the quartic's."""
    return round(SEXTIC_STENCIL_FACTOR * half_width)


def _refined(quartic: Field, share: Field, start: int, xf: Field, half_width: int) -> Field:
    """Blend the quartic fits with sextic ones, which are made only where `share` is above 0."""
    sextic = _mwls.fit_line(xf, sextic_half_width(half_width), start, start + len(share), 6, share)
    return _arithmetic.blended(quartic, sextic, share)


BODIES: dict[str, Callable[..., Any]] = {
    "quantum_potential_adaptive": quantum_potential,
    "quantum_force_adaptive": quantum_force,
    "divergence_adaptive": divergence,
}


class AdaptiveLineSpace(LineSpace):
    """This is a line of particles whose fits are refined where the packet needs it."""

    def __init__(self, case: LineCase, pool: joulepace.Pool, schedule: str) -> None:
        super().__init__(case, pool, schedule)
        # The first loop of each step finds these, and the other two use them.
        self._share: Field = np.zeros(case.particles)

    def quantum(self, x: Field, c: Field) -> tuple[Field, Field]:
        self._x[...] = x
        self._f[...] = c
        mass = self._case.mass
        rows, self._share = self._potential_loop(len(x), self._xf, self._half_width, mass)
        self._f[...] = rows[:, 0]
        return rows, self._force_loop(len(x), self._xf, self._half_width, self._share)

    def flow(self, x: Field, v: Field) -> Field:
        self._f[...] = v
        rows: Field = self._divergence_loop(len(x), self._xf, self._half_width, self._share)
        return rows

    def _bodies(self) -> dict[str, Callable[..., Any]]:
        return BODIES
