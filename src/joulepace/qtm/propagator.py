"""Takes leapfrog steps of the trajectory equations, which docs/qtm.md states.

ψ = exp(C + iS). Positions live at whole steps, and velocities at half steps.
"""

from collections.abc import Callable

import numpy as np

from joulepace.qtm.case import Case
from joulepace.qtm.packets import Field
from joulepace.qtm.space import ParticleState, Space

# It takes positions, and returns V and its gradient there.
PotentialFunction = Callable[[Field], tuple[Field, Field]]


class InvalidStepError(Exception):
    """A step made trajectories cross or overflow. The message says where, and what to change."""


class Propagator:
    """The propagator advances the particles by the space's three loops, and checks each step."""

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
        v, s, quantum = self._space.kick(state, dt if state.steps else dt / 2)
        x, v, c, s, first_invalid, potential = self._space.drift(state, v, s, quantum)
        if first_invalid < len(x):
            raise self._crossing_error(state, first_invalid)
        return ParticleState(
            state.steps + 1, x, v, c, s, *(potential or self._potential_function(x))
        )

    def finish(self, state: ParticleState) -> ParticleState:
        """Bring the velocity and the phase to the time of the positions. No step can follow."""
        if not state.steps:
            return state
        v, s, _ = self._space.kick(state, self._case.dt / 2)
        is_finite = np.isfinite(np.column_stack((v, s))).all(axis=1)
        if not is_finite.all():
            raise self._crossing_error(state, int(is_finite.argmin()))
        return state._replace(v=v, s=s)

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
