"""Takes derivatives over particles in a plane.

As on a line, a particle keeps the neighbours that it starts with. A stencil then stretches with the
packet, and the kernel maps it back to a circle. Searching again as the run goes costs serial time,
and makes trajectories cross sooner at a barrier.
"""

import logging
import math

import numpy as np

import joulepace
from joulepace.qtm import _arithmetic, _mwls, lattice
from joulepace.qtm.case import PlaneCase
from joulepace.qtm.lattice import Indices
from joulepace.qtm.packets import Field
from joulepace.qtm.space import Space, require_memory

log = logging.getLogger(__name__)

# This many sites fill a circle of the lattice, so the smallest stencil is symmetric.
MIN_STENCIL = 61
# A stencil grows to suit dt, but not beyond the share that still resolves a packet, nor beyond what
# keeps the table of neighbours small.
MAX_STENCIL_SHARE = 0.03
MAX_STENCIL = 600
# Steps are known to be stable while dt / (mass H^2) is at most this. At twice this they are not.
STABLE_STEP = 0.015


def quantum_potential(start: int, stop: int, xc: Field, neighbours: Indices, mass: float) -> Field:
    """Compute rows of (Q, the residual of C), from rows of (x, y, C)."""
    return _arithmetic.plane_quantum_rows(_mwls.fit_plane(xc, neighbours, start, stop), mass)


def quantum_force(start: int, stop: int, xq: Field, neighbours: Indices) -> Field:
    """Compute the quantum force, minus the gradient of Q, from rows of (x, y, Q)."""
    return _arithmetic.plane_force_rows(_mwls.fit_plane(xq, neighbours, start, stop))


def divergence(start: int, stop: int, xv: Field, neighbours: Indices, dt: float) -> Field:
    """Compute the rows of `Space.flow`, from rows of (x, y, vx, vy)."""
    return _arithmetic.plane_flow_rows(_mwls.fit_plane(xv, neighbours, start, stop), dt)


def stable_dt_per_neighbour(case: PlaneCase) -> float:
    """Return how much stable dt each neighbour of a stencil adds, at the start of a run.

    A stencil of K particles covers K / N of the ellipse's area, so H^2 is proportional to K.
    """
    a, b = ((high - low) / 2 for low, high in case.bounds)
    return STABLE_STEP * case.mass * 2 * a * a * b * b / (a * a + b * b) / case.particles


def stencil_size(case: PlaneCase) -> int:
    """Return the smallest stencil that is stable at the case's dt, or warn and give the largest."""
    per_neighbour = stable_dt_per_neighbour(case)
    largest = max(MIN_STENCIL, min(MAX_STENCIL, round(MAX_STENCIL_SHARE * case.particles)))
    if case.dt > largest * per_neighbour:
        advice = "dt = %g may be unstable with %d particles; keep it below %.2g"
        log.warning(advice, case.dt, case.particles, largest * per_neighbour)
        return largest
    return max(MIN_STENCIL, math.ceil(case.dt / per_neighbour))


class PlaneSpace(Space):
    """This is a 2-D case's `Space`, whose particles start on a lattice that fills an ellipse."""

    def __init__(self, case: PlaneCase, pool: joulepace.Pool, schedule: str) -> None:
        self._case = case
        stencil = self.stencil = stencil_size(case)
        # The pool makes a copy of the table, and keeps another for the workers.
        require_memory("the neighbours", 3 * 4 * stencil * case.particles, "use fewer particles")
        sites = lattice.disc(case.particles)
        self.origins = lattice.spread(sites, np.array(case.bounds))
        self.volumes = np.ones(case.particles)
        neighbours = lattice.nearest(sites, stencil)
        self._corners = lattice.corners(sites, neighbours)
        self._neighbours = pool.constant(neighbours)
        bodies = {
            "quantum_potential_2d": quantum_potential,
            "quantum_force_2d": quantum_force,
            "divergence_2d": divergence,
        }
        self.loops = self._make_loops(pool, schedule, bodies)
        self._potential_loop, self._force_loop, self._divergence_loop = self.loops

    def quantum(self, x: Field, c: Field) -> tuple[Field, Field]:
        points = _arithmetic.stack_points(x, c)
        rows = self._potential_loop(len(x), points, self._neighbours, self._case.mass)
        points[:, 2] = rows[:, 0]
        return rows, self._force_loop(len(x), points, self._neighbours)

    def flow(self, x: Field, v: Field) -> Field:
        points = _arithmetic.stack_points(x, v)
        rows: Field = self._divergence_loop(len(x), points, self._neighbours, self._case.dt)
        return rows

    def first_crossed(self, x: Field) -> int:
        """Find a crossing by the fold that it makes, which turns some particle's triangle over."""
        return _arithmetic.first_turned_over(x, self._corners)

    def shorter_dt(self, x: Field) -> float | None:
        points = _arithmetic.stack_points(x, x)
        radius_squared = _mwls.fit_plane(points, self._neighbours, 0, len(x))[:, 0, 4]
        stable_dt = STABLE_STEP * self._case.mass * float(radius_squared.min())
        if not self._case.dt > stable_dt:
            return None
        # A shorter dt gets a smaller stencil, so the advice must hold for the smallest.
        return stable_dt * MIN_STENCIL / int(self._neighbours.shape[1])
