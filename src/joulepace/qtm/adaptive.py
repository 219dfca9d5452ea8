"""Adaptive fits on a line: a sextic is added only where a quadratic and a quartic disagree.

So the cost of a particle depends on the packet around it, and the loops are uneven.
"""

from collections.abc import Callable
from typing import Any

from joulepace.qtm import _arithmetic, _mwls
from joulepace.qtm.packets import Field
from joulepace.qtm.space_1d import Line

# The disagreement in 2 m H^2 Q at which refining starts. At H = 0.24 sigma, it is 1e-3 in
# 2 m sigma^2 Q.
TOLERANCE = 6e-5
# On the quartic's own stencil, the sextic is unstable in two of the reference cases.
WIDENING = 1.4


def quantum_potential(
    start: int, stop: int, xc: Field, half_width: int, mass: float
) -> tuple[Field, Field]:
    """Also returns each particle's share of the sextic, which the other two loops use too."""
    quadratic = _mwls.fit_line(xc, half_width, start, stop, 2)
    quartic = _mwls.fit_line(xc, half_width, start, stop)
    share = _arithmetic.sextic_shares(quadratic, quartic, TOLERANCE)
    return _arithmetic.quantum_rows(_refined(quartic, share, start, xc, half_width), mass), share


def quantum_force(start: int, stop: int, xq: Field, half_width: int, share: Field) -> Field:
    quartic = _mwls.fit_line(xq, half_width, start, stop)
    return _arithmetic.force_rows(_refined(quartic, share[start:stop], start, xq, half_width))


def divergence(start: int, stop: int, xv: Field, half_width: int, share: Field) -> Field:
    quartic = _mwls.fit_line(xv, half_width, start, stop)
    return _arithmetic.flow_rows(_refined(quartic, share[start:stop], start, xv, half_width))


def _refined(quartic: Field, share: Field, start: int, xf: Field, half_width: int) -> Field:
    sextic = _mwls.fit_line(xf, round(WIDENING * half_width), start, start + len(share), 6, share)
    return _arithmetic.blended(quartic, sextic, share)


class AdaptiveLine(Line):
    _share: Field

    def quantum(self, x: Field, c: Field) -> tuple[Field, Field]:
        self._x[...], self._f[...] = x, c
        rows, self._share = self.loops[0](len(x), self._xf, self._half_width, self._case.mass)
        self._f[...] = rows[:, 0]
        return rows, self.loops[1](len(x), self._xf, self._half_width, self._share)

    def flow(self, x: Field, v: Field) -> Field:
        self._f[...] = v
        rows: Field = self.loops[2](len(x), self._xf, self._half_width, self._share)
        return rows

    def _bodies(self) -> dict[str, Callable[..., Any]]:
        return {
            "quantum_potential_adaptive": quantum_potential,
            "quantum_force_adaptive": quantum_force,
            "divergence_adaptive": divergence,
        }
