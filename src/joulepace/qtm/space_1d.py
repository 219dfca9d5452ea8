"""Particles on a line keep their order, so a stencil is a range of indices."""

from collections.abc import Callable
from typing import Any

import numpy as np

import joulepace
from joulepace.qtm import _arithmetic, _mwls
from joulepace.qtm.case import LineCase
from joulepace.qtm.packets import Field
from joulepace.qtm.space import Space

# The stencil's half width as a share of the particles, so that its length does not depend on them.
STENCIL_SHARE = 0.03
MIN_HALF_WIDTH = 3
# Steps are known to be stable while dt / (mass H^2) is at most this.
STABLE_STEP = 0.04


def quantum_potential(start: int, stop: int, xc: Field, half_width: int, mass: float) -> Field:
    """Compute rows of (Q, the residual of C), from a row of x and a row of C."""
    return _arithmetic.quantum_rows(_mwls.fit_line(xc, half_width, start, stop), mass)


def quantum_force(start: int, stop: int, xq: Field, half_width: int) -> Field:
    """Compute the quantum force, -dQ/dx, from a row of x and a row of Q."""
    return _arithmetic.force_rows(_mwls.fit_line(xq, half_width, start, stop))


def divergence(start: int, stop: int, xv: Field, half_width: int) -> Field:
    """Compute the rows of `Space.flow`, from a row of x and a row of v."""
    return _arithmetic.flow_rows(_mwls.fit_line(xv, half_width, start, stop))


def half_width_for(particles: int) -> int:
    """Return how many neighbours a stencil has on each side."""
    return max(MIN_HALF_WIDTH, round(STENCIL_SHARE * (particles - 1)))


class LineSpace(Space):
    """This is the `Space` of a 1-D case, whose particles start evenly spaced."""

    def __init__(self, case: LineCase, pool: joulepace.Pool, schedule: str) -> None:
        self._case = case
        self._half_width = half_width_for(case.particles)
        self.stencil = 2 * self._half_width + 1
        self.origins = np.linspace(case.bounds[0], case.bounds[1], case.particles)
        self.volumes = np.ones(case.particles)
        self.volumes[[0, -1]] = 0.5
        # Each array that a loop is given costs time, so x and the field to fit share one.
        self._xf = np.empty((2, case.particles))
        self._x, self._f = self._xf
        self.loops = self._make_loops(pool, schedule, self._bodies())
        self._potential_loop, self._force_loop, self._divergence_loop = self.loops

    def quantum(self, x: Field, c: Field) -> tuple[Field, Field]:
        self._x[...] = x
        self._f[...] = c
        rows = self._potential_loop(len(x), self._xf, self._half_width, self._case.mass)
        self._f[...] = rows[:, 0]
        return rows, self._force_loop(len(x), self._xf, self._half_width)

    def flow(self, x: Field, v: Field) -> Field:
        self._f[...] = v
        rows: Field = self._divergence_loop(len(x), self._xf, self._half_width)
        return rows

    def first_crossed(self, x: Field) -> int:
        return _arithmetic.first_out_of_order(x)

    def shorter_dt(self, x: Field) -> float | None:
        span = 2 * self._half_width
        radius = float((x[span:] - x[:-span]).min()) / 2
        stable_dt = STABLE_STEP * self._case.mass * radius * radius
        return stable_dt if self._case.dt > stable_dt else None

    def _bodies(self) -> dict[str, Callable[..., Any]]:
        """Return the bodies of the three loops, in order, by the loops' names."""
        return {
            "quantum_potential": quantum_potential,
            "quantum_force": quantum_force,
            "divergence": divergence,
        }
