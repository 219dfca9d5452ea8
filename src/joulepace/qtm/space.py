"""What the propagator needs of the particles' layout, in any number of dimensions.

A vector at each particle has the shape (N,) in 1-D and (N, 2) in 2-D.
"""

from typing import Any, Protocol

from joulepace.qtm.packets import Field


class Space(Protocol):
    # Where the particles start, and the relative volume that each stands for there.
    origins: Field
    volumes: Field
    loops: list[Any]

    def quantum(self, x: Field, c: Field) -> tuple[Field, Field]:
        """The first two loops: rows of (Q, the fit of C less C itself), and the quantum force."""

    def flow(self, x: Field, v: Field) -> Field:
        """The third loop, after `quantum` at the same x: rows of (expansion, H^2, *residual of v).

        In one step, the volume around a particle grows by the factor 1 + dt * expansion. H is the
        radius of its stencil.
        """

    def first_crossed(self, x: Field) -> int:
        """The first particle that has passed a neighbour or is not finite, or else N."""

    def shorter_dt(self, x: Field) -> float | None:
        """A dt that is known to be stable at these positions, unless the case's own is."""
