"""A space is the layout of the particles, as the propagator sees it in any number of dimensions.

A vector at each particle has the shape (N,) in 1-D and (N, 2) in 2-D.
"""

import os
from typing import Any, Protocol

import joulepace
from joulepace.qtm.packets import Field


class Space(Protocol):
    """A space places the particles, and takes their derivatives in three parallel loops."""

    # Where the particles start, and the relative volume that each stands for there.
    origins: Field
    volumes: Field
    # The pool's loops for the quantum potential, the quantum force and the divergence.
    loops: list[Any]

    def quantum(self, x: Field, c: Field) -> tuple[Field, Field]:
        """Run the first two loops. Return rows of (Q, residual of C), and the quantum force.

        A residual is the fitted value at a particle less the particle's own.
        """

    def flow(self, x: Field, v: Field) -> Field:
        """Run the third loop, and return rows of (expansion, H^2, *residual of v).

        It must follow `quantum` at the same x. In one step, the volume around a particle grows by
        the factor 1 + dt * expansion. H is the radius of its stencil.
        """

    def first_crossed(self, x: Field) -> int:
        """Return the first particle that has passed a neighbour or is not finite, or else N."""

    def shorter_dt(self, x: Field) -> float | None:
        """Return a dt that is known to be stable at these positions, or None if the case's is."""


def require_memory(what: str, needed_bytes: int, advice: str) -> None:
    """Refuse arrays that cannot fit in memory, for which the kernel would kill us in silence."""
    if needed_bytes > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise joulepace.InputError(
            f"{what} would need {needed_bytes / 1e9:.0f} GB, which is more memory than this "
            f"machine has; {advice}"
        )
