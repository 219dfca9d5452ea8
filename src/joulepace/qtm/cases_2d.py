"""Packets and potentials in two dimensions, built from those of each axis.

Positions are rows of (x, y).
"""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np

from joulepace.common.schema import Rule
from joulepace.qtm import _arithmetic, packets, potentials
from joulepace.qtm.packets import REACH_SIGMAS, Field, Scale, Signed

_PAIR = Rule("two numbers, [x, y], since the case is 2-D", lambda pair: len(pair) == 2)
SignedPair = Annotated[tuple[Signed, ...], _PAIR]
ScalePair = Annotated[tuple[Scale, ...], _PAIR]


@dataclass(frozen=True, kw_only=True)
class Gaussian:
    kind: ClassVar[str] = "gaussian"
    x0: SignedPair = (0.0, 0.0)
    momentum: SignedPair = (0.0, 0.0)
    sigma: ScalePair

    @property
    def reach(self) -> Field:
        return np.array([REACH_SIGMAS * sigma for sigma in self.sigma])

    def log_amplitude(self, x: Field) -> Field:
        along_x, along_y = (
            packets.Gaussian(x0=x0, sigma=sigma).log_amplitude(column)
            for x0, sigma, column in zip(self.x0, self.sigma, x.T, strict=True)
        )
        return along_x + along_y


@dataclass(frozen=True, kw_only=True)
class TwoGaussians(Gaussian):
    kind: ClassVar[str] = "two_gaussians"
    half_separation: SignedPair
    right_amplitude: Scale = 1.0

    @property
    def reach(self) -> Field:
        reach: Field = super().reach + np.abs(self.half_separation)
        return reach

    def log_amplitude(self, x: Field) -> Field:
        d, b = np.array(self.half_separation), self.right_amplitude
        overlap = np.exp(-np.square(d / self.sigma).sum() / 2)
        left, right = super().log_amplitude(x + d), super().log_amplitude(x - d) + math.log(b)
        return np.logaddexp(left, right) - math.log(1 + b * b + 2 * b * overlap) / 2


def _summed(
    along_x: potentials.Potential, along_y: potentials.Potential, x: Field, mass: float
) -> tuple[Field, Field]:
    (value_x, slope_x), (value_y, slope_y) = along_x.at(x[:, 0], mass), along_y.at(x[:, 1], mass)
    return value_x + value_y, np.column_stack((slope_x, slope_y))


@dataclass(frozen=True)
class Free:
    kind: ClassVar[str] = "free"

    def at(self, x: Field, mass: float) -> tuple[Field, Field]:
        return np.zeros(len(x)), np.zeros_like(x)


@dataclass(frozen=True)
class Harmonic:
    kind: ClassVar[str] = "harmonic"
    omega: SignedPair

    def at(self, x: Field, mass: float) -> tuple[Field, Field]:
        along_x, along_y = map(potentials.Harmonic, self.omega)
        return _summed(along_x, along_y, x, mass)


@dataclass(frozen=True)
class Quartic(Harmonic):
    kind: ClassVar[str] = "quartic"
    k4: SignedPair

    def at(self, x: Field, mass: float) -> tuple[Field, Field]:
        along_x, along_y = map(potentials.Quartic, self.omega, self.k4)
        return _summed(along_x, along_y, x, mass)


@dataclass(frozen=True)
class Sech2(potentials.Sech2):
    """A ridge across x, in a harmonic channel along it: the usual model of a reaction."""

    omega_y: Signed = 0.0

    def at(self, x: Field, mass: float) -> tuple[Field, Field]:
        stiffness = mass * self.omega_y**2
        x = np.ascontiguousarray(x)
        return _arithmetic.ridge(x, self.height, self.alpha, self.xb, stiffness)


Packet = Gaussian | TwoGaussians
Potential = Free | Harmonic | Quartic | Sech2
