"""Builds packets and potentials in two dimensions from those of each axis.

Positions are rows of (x, y). The methods mean what they do in `packets` and `potentials`.
"""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np

from joulepace.common.schema import Rule
from joulepace.qtm import packets, potentials
from joulepace.qtm.packets import EXTENT_SIGMAS, Field, Scale, Signed

_PAIR = Rule("two numbers, [x, y], since the case is 2-D", lambda pair: len(pair) == 2)
SignedPair = Annotated[tuple[Signed, ...], _PAIR]
ScalePair = Annotated[tuple[Scale, ...], _PAIR]


@dataclass(frozen=True, kw_only=True)
class Gaussian2D:
    """This packet is the product of a Gaussian packet along x and one along y."""

    kind: ClassVar[str] = "gaussian"
    x0: SignedPair = (0.0, 0.0)
    momentum: SignedPair = (0.0, 0.0)
    sigma: ScalePair

    @property
    def half_extent(self) -> Field:
        return np.array([EXTENT_SIGMAS * sigma for sigma in self.sigma])

    def log_amplitude(self, x: Field) -> Field:
        along_x, along_y = (
            packets.Gaussian(x0=x0, sigma=sigma).log_amplitude(column)
            for x0, sigma, column in zip(self.x0, self.sigma, x.T, strict=True)
        )
        return along_x + along_y


@dataclass(frozen=True, kw_only=True)
class TwoGaussians2D(Gaussian2D):
    """This packet is the normalised sum of two Gaussian packets, at x0 ± half_separation."""

    kind: ClassVar[str] = "two_gaussians"
    half_separation: SignedPair
    right_amplitude: Scale = 1.0

    @property
    def half_extent(self) -> Field:
        half_extent: Field = super().half_extent + np.abs(self.half_separation)
        return half_extent

    def log_amplitude(self, x: Field) -> Field:
        d, b = np.array(self.half_separation), self.right_amplitude
        overlap = np.exp(-np.square(d / self.sigma).sum() / 2)
        left = super().log_amplitude(x + d)
        right = super().log_amplitude(x - d) + math.log(b)
        return np.logaddexp(left, right) - math.log(1 + b * b + 2 * b * overlap) / 2


def _separable(
    along_x: potentials.Potential, along_y: potentials.Potential, x: Field, mass: float
) -> tuple[Field, Field]:
    """Evaluate the sum of a potential along x and one along y, and its gradient."""
    value_x, slope_x = along_x.evaluate(x[:, 0], mass)
    value_y, slope_y = along_y.evaluate(x[:, 1], mass)
    return value_x + value_y, np.column_stack((slope_x, slope_y))


@dataclass(frozen=True)
class Free2D:
    """This potential is V = 0 in the whole plane."""

    kind: ClassVar[str] = "free"

    def evaluate(self, x: Field, mass: float) -> tuple[Field, Field]:
        return np.zeros(len(x)), np.zeros_like(x)


@dataclass(frozen=True)
class Harmonic2D:
    """This potential is the sum of a harmonic well along x and one along y."""

    kind: ClassVar[str] = "harmonic"
    omega: SignedPair

    def evaluate(self, x: Field, mass: float) -> tuple[Field, Field]:
        along_x, along_y = map(potentials.Harmonic, self.omega)
        return _separable(along_x, along_y, x, mass)


@dataclass(frozen=True)
class Quartic2D(Harmonic2D):
    """This potential is the sum of a quartic well along x and one along y."""

    kind: ClassVar[str] = "quartic"
    k4: SignedPair

    def evaluate(self, x: Field, mass: float) -> tuple[Field, Field]:
        along_x, along_y = map(potentials.Quartic, self.omega, self.k4)
        return _separable(along_x, along_y, x, mass)


@dataclass(frozen=True)
class Ridge2D(potentials.Sech2):
    """This usual model of a reaction is a sech² barrier across x, in a harmonic channel along x."""

    omega_y: Signed = 0.0

    def coefficients(self, mass: float) -> tuple[float, float, float, float]:
        return self.height, self.alpha, self.xb, mass * self.omega_y**2


Packet2D = Gaussian2D | TwoGaussians2D
Potential2D = Free2D | Harmonic2D | Quartic2D | Ridge2D
