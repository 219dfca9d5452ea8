"""Potentials. Each gives V and V' at the particles."""

from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from joulepace.qtm import _arithmetic
from joulepace.qtm.packets import Field, Scale, Signed


@dataclass(frozen=True)
class Free:
    kind: ClassVar[str] = "free"

    def at(self, x: Field, mass: float) -> tuple[Field, Field]:
        return np.zeros_like(x), np.zeros_like(x)


@dataclass(frozen=True)
class Harmonic:
    kind: ClassVar[str] = "harmonic"
    omega: Signed

    def at(self, x: Field, mass: float) -> tuple[Field, Field]:
        slope = mass * self.omega**2 * x
        return slope * x / 2, slope


@dataclass(frozen=True)
class Quartic(Harmonic):
    kind: ClassVar[str] = "quartic"
    k4: Signed

    def at(self, x: Field, mass: float) -> tuple[Field, Field]:
        value, slope = super().at(x, mass)
        cubic = self.k4 * x * x * x
        return value + cubic * x, slope + 4 * cubic


@dataclass(frozen=True)
class Sech2:
    """An Eckart barrier, or with V0 below zero a Pöschl-Teller well."""

    kind: ClassVar[str] = "sech2"
    height: Signed = field(metadata={"key": "V0"})
    alpha: Scale
    xb: Signed = 0.0

    def at(self, x: Field, mass: float) -> tuple[Field, Field]:
        return _arithmetic.sech2(np.ascontiguousarray(x), self.height, self.alpha, self.xb)


Potential = Free | Harmonic | Quartic | Sech2
