"""These are the built-in potentials in one dimension. Each one's `evaluate` returns V and dV/dx."""

from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from joulepace.qtm import _arithmetic
from joulepace.qtm.packets import Field, Scale, Signed


@dataclass(frozen=True)
class Free:
    """This potential is V = 0 everywhere."""

    kind: ClassVar[str] = "free"

    def evaluate(self, x: Field, mass: float) -> tuple[Field, Field]:
        return np.zeros_like(x), np.zeros_like(x)


@dataclass(frozen=True)
class Harmonic:
    """This is the harmonic well V = mass omega² x² / 2."""

    kind: ClassVar[str] = "harmonic"
    omega: Signed

    def evaluate(self, x: Field, mass: float) -> tuple[Field, Field]:
        slope = mass * self.omega**2 * x
        return slope * x / 2, slope


@dataclass(frozen=True)
class Quartic(Harmonic):
    """This is a harmonic well with the added term k4 x⁴."""

    kind: ClassVar[str] = "quartic"
    k4: Signed

    def evaluate(self, x: Field, mass: float) -> tuple[Field, Field]:
        value, slope = super().evaluate(x, mass)
        cubic = self.k4 * x * x * x
        return value + cubic * x, slope + 4 * cubic


@dataclass(frozen=True)
class Sech2:
    """V = V0 sech²(alpha (x - xb)) is an Eckart barrier, or for V0 < 0 a Pöschl-Teller well."""

    kind: ClassVar[str] = "sech2"
    height: Signed = field(metadata={"key": "V0"})
    alpha: Scale
    xb: Signed = 0.0

    def evaluate(self, x: Field, mass: float) -> tuple[Field, Field]:
        return _arithmetic.barrier(np.ascontiguousarray(x), *self.coefficients(mass))

    def coefficients(self, mass: float) -> tuple[float, float, float, float]:
        """Return the height, alpha, the centre and the stiffness along y, for compiled code."""
        return self.height, self.alpha, self.xb, 0.0


Potential = Free | Harmonic | Quartic | Sech2
