"""Particles on a line. They keep their order, so a stencil is a range of indices."""

from collections.abc import Callable
from typing import Any

import numpy as np

import joulepace
from joulepace.qtm import _arithmetic, _mwls
from joulepace.qtm.case import LineCase
from joulepace.qtm.packets import Field

# The stencil's half width as a share of the particles, so that its length does not depend on them.
STENCIL_SHARE = 0.03
MIN_HALF_WIDTH = 3
# dt / (mass H^2) up to which steps are known to be stable.
STABLE_STEP = 0.04


def quantum_potential(start: int, stop: int, xc: Field, half_width: int, mass: float) -> Field:
    return _arithmetic.quantum_rows(_mwls.fit_line(xc, half_width, start, stop), mass)


def quantum_force(start: int, stop: int, xq: Field, half_width: int) -> Field:
    return _arithmetic.force_rows(_mwls.fit_line(xq, half_width, start, stop))


def divergence(start: int, stop: int, xv: Field, half_width: int) -> Field:
    return _arithmetic.flow_rows(_mwls.fit_line(xv, half_width, start, stop))


def half_width_for(particles: int) -> int:
    return max(MIN_HALF_WIDTH, round(STENCIL_SHARE * (particles - 1)))


class Line:
    def __init__(self, case: LineCase, pool: joulepace.Pool, schedule: str) -> None:
        self._case = case
        self._half_width = half_width_for(case.particles)
        self.origins: Field = np.linspace(case.ends[0], case.ends[1], case.particles)
        self.volumes: Field = np.ones(case.particles)
        self.volumes[[0, -1]] = 0.5
        # x and the field to fit. A loop pays for each array that it is given, so they go as one.
        self._xf = np.empty((2, case.particles))
        self._x, self._f = self._xf
        self.loops = [
            pool.loop(body, name=name, schedule=schedule) for name, body in self._bodies().items()
        ]

    def quantum(self, x: Field, c: Field) -> tuple[Field, Field]:
        self._x[...], self._f[...] = x, c
        rows = self.loops[0](len(x), self._xf, self._half_width, self._case.mass)
        self._f[...] = rows[:, 0]
        return rows, self.loops[1](len(x), self._xf, self._half_width)

    def flow(self, x: Field, v: Field) -> Field:
        self._f[...] = v
        rows: Field = self.loops[2](len(x), self._xf, self._half_width)
        return rows

    def first_crossed(self, x: Field) -> int:
        return _arithmetic.first_out_of_order(x)

    def shorter_dt(self, x: Field) -> float | None:
        span = 2 * self._half_width
        radius = float((x[span:] - x[:-span]).min()) / 2
        stable_dt = STABLE_STEP * self._case.mass * radius * radius
        return stable_dt if self._case.dt > stable_dt else None

    def _bodies(self) -> dict[str, Callable[..., Any]]:
        return {
            "quantum_potential": quantum_potential,
            "quantum_force": quantum_force,
            "divergence": divergence,
        }
