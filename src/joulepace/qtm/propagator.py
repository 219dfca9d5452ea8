"""Takes leapfrog steps of the trajectory equations, which docs/qtm.md states.

ψ = exp(C + iS). Positions live at whole steps, and velocities at half steps.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from joulepace.qtm import _arithmetic
from joulepace.qtm.case import Case
from joulepace.qtm.packets import Field
from joulepace.qtm.space import Space

# Without this pull of C and v towards their own fits, round-off grows in the tails.
FILTER_STRENGTH = 50.0

# It takes positions, and returns V and its gradient there.
PotentialFunction = Callable[[Field], tuple[Field, Field]]


class ParticleState(NamedTuple):
    """This is the state of all particles after a number of steps.

    Each step makes a new one, so whatever interrupts a run finds a consistent state.
    """

    steps: int
    # The position and the velocity.
    x: Field
    v: Field
    # The logarithm of the amplitude, C, and the phase, S.
    c: Field
    s: Field
    # V and its gradient at `x`.
    potential: Field
    slope: Field


class InvalidStepError(Exception):
    """A step made trajectories cross or overflow. The message says where, and what to change."""


class Propagator:
    """The propagator advances the particles, with derivatives from the space's three loops.

    The work between the loops is serial, so it is compiled, in `_arithmetic`.
    """

    def __init__(self, case: Case, space: Space, potential_function: PotentialFunction) -> None:
        self._case = case
        self._space = space
        self._potential_function = potential_function

    def start(self) -> ParticleState:
        """Return the state at step 0, from the case's initial packet."""
        x = self._space.origins
        packet = self._case.initial
        momentum = np.array(packet.momentum)
        with np.errstate(all="ignore"):
            v = np.full(x.shape, momentum / self._case.mass)
            c = packet.log_amplitude(x)
            s = (momentum * (x - packet.x0)).reshape(len(x), -1).sum(axis=1)
        return ParticleState(0, x, v, c, s, *self._potential_function(x))

    def step(self, state: ParticleState) -> ParticleState:
        """Return the state one step later, or raise `InvalidStepError`."""
        dt = self._case.dt
        # The first kick is half as long, which puts the velocities at half steps.
        v, s, quantum = self._kick(state, dt if state.steps else dt / 2)
        flow = self._space.flow(state.x, v)
        x, v, c, s, first_not_finite = _arithmetic.drift(
            state.x, v, state.c, s, quantum, flow, dt, self._case.mass, FILTER_STRENGTH
        )
        first_invalid = min(first_not_finite, self._space.first_crossed(x))
        if first_invalid < len(x):
            raise self._crossing_error(state, first_invalid)
        return ParticleState(state.steps + 1, x, v, c, s, *self._potential_function(x))

    def finish(self, state: ParticleState) -> ParticleState:
        """Bring the velocity and the phase to the time of the positions. No step can follow."""
        if not state.steps:
            return state
        v, s, _ = self._kick(state, self._case.dt / 2)
        is_finite = np.isfinite(np.column_stack((v, s))).all(axis=1)
        if not is_finite.all():
            raise self._crossing_error(state, int(is_finite.argmin()))
        return state._replace(v=v, s=s)

    def _kick(self, state: ParticleState, duration: float) -> tuple[Field, Field, Field]:
        """Apply the forces for `duration`. Return the new v and S, and the first loop's rows."""
        quantum, force = self._space.quantum(state.x, state.c)
        v, s = _arithmetic.kick(
            state.v,
            state.s,
            state.potential,
            state.slope,
            quantum,
            force,
            duration,
            self._case.mass,
        )
        return v, s, quantum

    def _crossing_error(self, state: ParticleState, particle: int) -> InvalidStepError:
        advice = "the method cannot follow nodes, so stop before interference makes them"
        shorter_dt = self._space.shorter_dt(state.x)
        if shorter_dt:
            advice = (
                f"try a dt below {shorter_dt:.2g}; if it fails at the same time again, {advice}"
            )
        step = state.steps + 1
        return InvalidStepError(
            f"trajectories crossed in step {step} (t = {step * self._case.dt:g}) "
            f"near {format_position(state.x[particle])}; {advice}"
        )


def format_position(position: Field) -> str:
    """Format one position for a message, as "x = 1" or "x = 1, y = 2"."""
    values = np.atleast_1d(position)
    return ", ".join(f"{axis} = {value:.4g}" for axis, value in zip("xy", values, strict=False))
