"""Leapfrog steps of the quantum trajectory equations. docs/qtm.md states the method.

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

# V and its gradient at some positions.
Landscape = Callable[[Field], tuple[Field, Field]]


class State(NamedTuple):
    """A step makes a new one, so whatever interrupts a run finds a whole state."""

    steps: int
    x: Field
    v: Field
    c: Field
    s: Field
    potential: Field
    slope: Field


class UnsoundError(Exception):
    """A step went wrong. The message says where, and what to change."""


class Propagator:
    """What it does between the loops is serial, so that is compiled."""

    def __init__(self, case: Case, space: Space, landscape: Landscape) -> None:
        self._case = case
        self._space = space
        self._landscape = landscape

    def start(self) -> State:
        x, packet = self._space.origins, self._case.initial
        momentum = np.array(packet.momentum)
        with np.errstate(all="ignore"):
            v = np.full(x.shape, momentum / self._case.mass)
            c = packet.log_amplitude(x)
            s = (momentum * (x - packet.x0)).reshape(len(x), -1).sum(axis=1)
        return State(0, x, v, c, s, *self._landscape(x))

    def step(self, state: State) -> State:
        dt, mass, space = self._case.dt, self._case.mass, self._space
        v, s, quantum = self._kick(state, dt if state.steps else dt / 2)
        flow = space.flow(state.x, v)
        x, v, c, s, unsound = _arithmetic.drift(
            state.x, v, state.c, s, quantum, flow, dt, mass, FILTER_STRENGTH
        )
        if (unsound := min(unsound, space.first_crossed(x))) < len(x):
            raise self._crossing(state, unsound)
        return State(state.steps + 1, x, v, c, s, *self._landscape(x))

    def finish(self, state: State) -> State:
        """Bring the velocity and the phase to the time of the positions. No step can follow."""
        if not state.steps:
            return state
        v, s, _ = self._kick(state, self._case.dt / 2)
        sound = np.isfinite(np.column_stack((v, s))).all(axis=1)
        if not sound.all():
            raise self._crossing(state, int(sound.argmin()))
        return state._replace(v=v, s=s)

    def _kick(self, state: State, span: float) -> tuple[Field, Field, Field]:
        """The new v and S, and the rows of the first loop."""
        quantum, force = self._space.quantum(state.x, state.c)
        v, s = _arithmetic.kick(
            state.v, state.s, state.potential, state.slope, quantum, force, span, self._case.mass
        )
        return v, s, quantum

    def _crossing(self, state: State, particle: int) -> UnsoundError:
        advice = "the method cannot follow nodes, so stop before interference makes them"
        if shorter_dt := self._space.shorter_dt(state.x):
            advice = (
                f"try a dt below {shorter_dt:.2g}; if it fails at the same time again, {advice}"
            )
        step = state.steps + 1
        return UnsoundError(
            f"trajectories crossed in step {step} (t = {step * self._case.dt:g}) "
            f"near {place(state.x[particle])}; {advice}"
        )


def place(position: Field) -> str:
    values = np.atleast_1d(position)
    return ", ".join(f"{axis} = {value:.4g}" for axis, value in zip("xy", values, strict=False))
