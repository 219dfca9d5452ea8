"""Leapfrog steps of the quantum trajectory equations. docs/qtm.md states the method.

ψ = exp(C + iS). Positions live at whole steps, and velocities at half steps.
"""

import numpy as np

import joulepace
from joulepace.qtm import _mwls
from joulepace.qtm.case import Case
from joulepace.qtm.packets import Field

# The stencil's half width as a share of the particles, so that its length does not depend on them.
STENCIL_SHARE = 0.03
MIN_HALF_WIDTH = 3
# Without this pull of C and v towards their own fits, round-off grows in the tails.
FILTER_STRENGTH = 50.0
# dt / (mass H^2) up to which steps are known to be stable.
STABLE_STEP = 0.04


def quantum_potential(
    start: int, stop: int, x: Field, c: Field, half_width: int, mass: float
) -> tuple[Field, Field]:
    residual, slope, curvature = _mwls.fit(x, c, half_width, start, stop).T
    return (curvature + slope * slope) * (-0.5 / mass), residual


def quantum_force(start: int, stop: int, x: Field, q: Field, half_width: int) -> Field:
    return -_mwls.fit(x, q, half_width, start, stop)[:, 1]


def divergence(start: int, stop: int, x: Field, v: Field, half_width: int) -> tuple[Field, Field]:
    residual, slope, _ = _mwls.fit(x, v, half_width, start, stop).T
    return slope, residual


class Propagator:
    def __init__(self, case: Case, pool: joulepace.Pool, schedule: str) -> None:
        self._case = case
        self.steps = 0
        self.x: Field = np.linspace(case.ends[0], case.ends[1], case.particles)
        self.c = case.initial.log_amplitude(self.x)
        self.s = case.initial.momentum * (self.x - case.initial.x0)
        self.v: Field = np.full(case.particles, case.initial.momentum / case.mass)
        self._half_width = k = max(MIN_HALF_WIDTH, round(STENCIL_SHARE * (case.particles - 1)))
        self._stencil_low = np.clip(np.arange(case.particles) - k, 0, case.particles - 1 - 2 * k)
        self.loops = [
            pool.loop(body, schedule=schedule)
            for body in (quantum_potential, quantum_force, divergence)
        ]

    def step(self) -> None:
        dt, mass = self._case.dt, self._case.mass
        c_residual = self._kick(dt if self.steps else dt / 2)
        v_slope, v_residual = self.loops[2](len(self.x), self.x, self.v, self._half_width)
        pull = np.minimum(1, FILTER_STRENGTH * dt / (mass * self._half_lengths() ** 2))
        x = self.x + dt * self.v
        # The exact stretching of the drift keeps the density second order in dt.
        c = self.c - np.log1p(dt * v_slope) / 2 + pull * c_residual
        # Written so that NaN fails too.
        sound = np.isfinite(c + x) & np.append(x[1:] > x[:-1], True)
        self._require(sound)
        self.x, self.c = x, c
        self.s = self.s + dt * mass / 2 * self.v**2
        self.v = self.v + pull * v_residual
        self.steps += 1

    def finish(self) -> None:
        """Bring the velocity and the phase to the time of the positions."""
        if self.steps:
            self._kick(self._case.dt / 2)
            self._require(np.isfinite(self.v + self.s))

    def _kick(self, span: float) -> Field:
        """Returns the residual of C."""
        n, mass = len(self.x), self._case.mass
        potential, slope = self._case.potential.at(self.x, mass)
        q, c_residual = self.loops[0](n, self.x, self.c, self._half_width, mass)
        force = self.loops[1](n, self.x, q, self._half_width)
        self.v = self.v + span / mass * (force - slope)
        self.s = self.s - span * (potential + q)
        residual: Field = c_residual
        return residual

    def _half_lengths(self) -> Field:
        return (self.x[self._stencil_low + 2 * self._half_width] - self.x[self._stencil_low]) / 2

    def _require(self, sound: np.typing.NDArray[np.bool_]) -> None:
        if sound.all():
            return
        case = self._case
        stable_dt = STABLE_STEP * case.mass * self._half_lengths().min() ** 2
        advice = "the method cannot follow nodes, so stop before interference makes them"
        if case.dt > stable_dt:
            advice = f"try a dt below {stable_dt:.2g}; if it fails at the same time again, {advice}"
        raise joulepace.JoulepaceError(
            f"trajectories crossed in step {self.steps + 1} (t = {(self.steps + 1) * case.dt:g}) "
            f"near x = {self.x[sound.argmin()]:.4g}; {advice}"
        )
