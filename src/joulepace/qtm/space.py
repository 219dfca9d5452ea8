"""A space is the layout of the particles, as the propagator sees it in any number of dimensions.

A vector at each particle has the shape (N,) in 1-D and (N, 2) in 2-D.
"""

import abc
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import joulepace
from joulepace.qtm import _arithmetic
from joulepace.qtm.case import Case
from joulepace.qtm.packets import Field

# Without this pull of C and v towards their own fits, round-off grows in the tails.
FILTER_STRENGTH = 50.0


class ParticleState(NamedTuple):
    """This is the state of all particles after a number of steps.

    A step leaves the last two unchanged, so whatever interrupts a run finds a consistent state.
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


# These are x, v, C and S after a step, and the first particle that has crossed or is not finite,
# or N. Last come V and its gradient at the new x, if the loops have computed those.
Drifted = tuple[Field, Field, Field, Field, int, tuple[Field, Field] | None]


class Space(abc.ABC):
    """A space places the particles, and moves them by derivatives from three parallel loops."""

    # Where the particles start, and the relative volume that each stands for there.
    origins: Field
    volumes: Field
    # The number of particles in a stencil.
    stencil: int
    # The pool's loops for the quantum potential, the quantum force and the divergence.
    loops: Sequence[Any]
    _case: Case

    def _make_loops(
        self, pool: joulepace.Pool, schedule: str, bodies: dict[str, Any]
    ) -> Sequence[Any]:
        """Make the three loops, from their bodies by their names."""
        return [pool.loop(body, name=name, schedule=schedule) for name, body in bodies.items()]

    def kick(self, state: ParticleState, duration: float) -> tuple[Field, Field, Field]:
        """Apply the forces for `duration`. Return the new v and S, and the first loop's rows."""
        quantum, force = self.quantum(state.x, state.c)
        mass = self._case.mass
        v, s = _arithmetic.kick(
            state.v, state.s, state.potential, state.slope, quantum, force, duration, mass
        )
        return v, s, quantum

    def drift(self, state: ParticleState, v: Field, s: Field, quantum: Field) -> Drifted:
        """Move the particles for one step, given what `kick` has just returned."""
        flow = self.flow(state.x, v)
        dt, mass = self._case.dt, self._case.mass
        x, v, c, s, first_not_finite = _arithmetic.drift(
            state.x, v, state.c, s, quantum, flow, dt, mass, FILTER_STRENGTH
        )
        return x, v, c, s, min(first_not_finite, self.first_crossed(x)), None

    @abc.abstractmethod
    def quantum(self, x: Field, c: Field) -> tuple[Field, Field]:
        """Run the first two loops. Return rows of (Q, residual of C), and the quantum force.

        A residual is the fitted value at a particle less the particle's own.
        """

    @abc.abstractmethod
    def flow(self, x: Field, v: Field) -> Field:
        """Run the third loop, and return rows of (expansion, H^2, *residual of v).

        It must follow `quantum` at the same x. In one step, the volume around a particle grows by
        the factor 1 + dt * expansion. H is the radius of its stencil.
        """

    @abc.abstractmethod
    def first_crossed(self, x: Field) -> int:
        """Return the first particle that has passed a neighbour or is not finite, or else N."""

    @abc.abstractmethod
    def shorter_dt(self, x: Field) -> float | None:
        """Return a dt that is known to be stable at these positions, or None if the case's is."""


def require_memory(what: str, needed_bytes: int, advice: str) -> None:
    """Refuse arrays that cannot fit in memory, for which the kernel would kill us in silence."""
    if needed_bytes > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise joulepace.InputError(
            f"{what} would need {needed_bytes / 1e9:.0f} GB, which is more memory than this "
            f"machine has; {advice}"
        )
