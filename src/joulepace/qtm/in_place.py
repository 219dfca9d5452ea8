"""The spaces for a pool of threads, whose loops are C functions that write to our arrays.

They do the same arithmetic as the loops that return rows, and so give the same bits.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

import joulepace
from joulepace.qtm import _arithmetic, _in_place, adaptive
from joulepace.qtm.case import LineCase, PlaneCase
from joulepace.qtm.packets import Field
from joulepace.qtm.potentials import Sech2
from joulepace.qtm.space import FILTER_STRENGTH, Drifted, ParticleState, Space
from joulepace.qtm.space_1d import LineSpace
from joulepace.qtm.space_2d import PlaneSpace

# Ctrl-C is noticed only between chunks, so none visits more neighbours than this.
MAX_CHUNK_VISITS = 1 << 23
_NO_FAILURES = bytes(8)


class _InPlaceSpace(Space):
    """Runs the second and the third loop, which are the same functions on a line and in a plane."""

    # The first loop fills these: Q, or in the plane rows of (x, y, Q); and the sextic's shares.
    _q: Field
    _share: Field | None = None
    # These are for the plane alone. The second loop fills the rows of (x, y, vx, vy).
    _table: Any = None
    _xv: Field | None = None

    def _prepare(self, stencils: tuple[int, int], barrier: Sech2 | None) -> None:
        """Make the arrays whose indices `_in_place.pyx` names, and those between the loops."""
        case, shape = self._case, self.origins.shape
        self._has_barrier = barrier is not None
        self._sizes = np.array([shape[0], len(shape), *stencils, self._has_barrier], np.int32)
        coefficients = barrier.coefficients(case.mass) if barrier else ()
        threshold = adaptive.REFINEMENT_THRESHOLD
        self._constants = np.array([case.dt, case.mass, FILTER_STRENGTH, threshold, *coefficients])
        self._failures = np.zeros(2, np.int32)
        self._quantum = np.empty((shape[0], 2))
        self._v, self._s = np.empty(shape), np.empty(shape[0])
        # A run keeps two states while it makes the next. Arrays that stay in one place also stay in
        # the caches of the cores that work on them.
        shapes = shape, shape, shape[0], shape[0], shape[0], shape
        self._outputs = itertools.cycle([tuple(map(np.empty, shapes)) for _ in range(3)])

    def _make_loops(
        self, pool: joulepace.Pool, schedule: str, bodies: dict[str, Any]
    ) -> Sequence[Any]:
        first = "line_quantum" if self.origins.ndim == 1 else "plane_quantum"
        max_chunk = MAX_CHUNK_VISITS // self.stencil + 1
        return [
            pool.loop(
                _in_place.__pyx_capi__[function],
                name=name,
                schedule=schedule,
                max_chunk=max_chunk if max_chunk < len(self.origins) else None,
            )
            for name, function in zip(bodies, (first, "kick", "drift"), strict=True)
        ]

    def _fill_quantum(self, x: Field, c: Field) -> None:
        """Run the first loop."""
        raise NotImplementedError

    def kick(self, state: ParticleState, duration: float) -> tuple[Field, Field, Field]:
        """Do as `Space.kick` does. The next call overwrites the arrays that this one returns."""
        _, x, v, c, s, potential, slope = state
        self._fill_quantum(x, c)
        # fmt: off
        self.loops[1](
            len(x), self._sizes, self._constants, self._table, self._share, duration, x, v, s,
            potential, slope, self._quantum, self._q, self._v, self._s, self._xv, self._failures,
        )
        # fmt: on
        if self._failures.tobytes() != _NO_FAILURES:
            self._clear_failures()
        return self._v, self._s, self._quantum

    def drift(self, state: ParticleState, v: Field, s: Field, quantum: Field) -> Drifted:
        """Do as `Space.drift` does. The third call from now overwrites what it returns."""
        x, count = state.x, len(s)
        new_x, new_v, new_c, new_s, potential, slope = next(self._outputs)
        # fmt: off
        self.loops[2](
            count, self._sizes, self._constants, self._table, self._share, self._xv, x, v, state.c,
            s, quantum, new_x, new_v, new_c, new_s, potential, slope, self._failures,
        )
        # fmt: on
        # On a line, the loop has looked for crossings itself.
        first_invalid = count if self._table is None else self.first_crossed(new_x)
        if self._failures.tobytes() != _NO_FAILURES:
            self._clear_failures()
            with np.errstate(all="ignore"):
                is_finite = np.append(np.isfinite(new_c + new_s), False)
            first_invalid = min(int(is_finite.argmin()), self.first_crossed(new_x))
        barrier = (potential, slope) if self._has_barrier else None
        return new_x, new_v, new_c, new_s, first_invalid, barrier

    def _clear_failures(self) -> None:
        _, is_out_of_memory = self._failures.tolist()
        self._failures[:] = 0
        if is_out_of_memory:
            raise MemoryError


class InPlaceLineSpace(_InPlaceSpace, LineSpace):
    """This is the space of a 1-D case, adaptive or not. The loops evaluate any `barrier`."""

    def __init__(
        self, case: LineCase, pool: joulepace.Pool, schedule: str, barrier: Sech2 | None
    ) -> None:
        LineSpace.__init__(self, case, pool, schedule)
        sextic = adaptive.sextic_half_width(self._half_width) if case.adaptive else 0
        self._prepare((self._half_width, sextic), barrier)
        self._q, self._share = np.empty(case.particles), np.empty(case.particles)

    def _bodies(self) -> dict[str, Any]:
        return adaptive.BODIES if self._case.adaptive else super()._bodies()

    def _fill_quantum(self, x: Field, c: Field) -> None:
        self.loops[0](
            len(x), self._sizes, self._constants, x, c, self._quantum, self._q, self._share
        )


class InPlacePlaneSpace(_InPlaceSpace, PlaneSpace):
    """This is the space of a 2-D case. The loops evaluate any `barrier`."""

    def __init__(
        self, case: PlaneCase, pool: joulepace.Pool, schedule: str, barrier: Sech2 | None
    ) -> None:
        PlaneSpace.__init__(self, case, pool, schedule)
        self._prepare((self.stencil, 0), barrier)
        self._table = self._neighbours
        self._q, self._xv = np.empty((case.particles, 3)), np.empty((case.particles, 4))

    def _fill_quantum(self, x: Field, c: Field) -> None:
        xc = _arithmetic.stack_points(x, c)
        settings = self._sizes, self._constants, self._table
        self.loops[0](len(x), *settings, x, xc, self._quantum, self._q, self._failures)
