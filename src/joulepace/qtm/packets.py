"""Defines the initial wave packets in one dimension, in atomic units.

A packet is ψ = exp(C + iS), with S = momentum (x - x0). Its `log_amplitude` gives C, and its
`half_extent` says how far from x0 the particles are placed by default.
"""

import math
from dataclasses import dataclass, field
from typing import Annotated, ClassVar

import numpy as np
from numpy.typing import NDArray

from joulepace.common.schema import FieldError, NonNegative, between

# A field holds one number, or one row of numbers, for each particle.
Field = NDArray[np.float64]
# Squares and fourth powers of these stay well inside a double's range.
Scale = Annotated[float, between(1e-30, 1e30)]
Signed = Annotated[float, between(-1e30, 1e30)]

# The tails beyond this many standard deviations hold 6e-5 of a Gaussian.
EXTENT_SIGMAS = 4


@dataclass(frozen=True, kw_only=True)
class Gaussian:
    """This is a Gaussian packet, whose density has the standard deviation `sigma`."""

    kind: ClassVar[str] = "gaussian"
    x0: Signed = 0.0
    momentum: Signed = 0.0
    sigma: Scale
    # A case may state beta = 1 / (4 sigma^2). It is checked against sigma, and otherwise unused.
    beta: float | None = None

    def __post_init__(self) -> None:
        beta = 1 / (4 * self.sigma**2)
        if self.beta is not None and not math.isclose(self.beta, beta, rel_tol=1e-3):
            problem = f"it must be 1 / (4 sigma^2), which is {beta:g}, or be left out"
            raise FieldError(problem, "beta")

    @property
    def half_extent(self) -> float:
        """Return how far from x0 the particles are placed by default."""
        return EXTENT_SIGMAS * self.sigma

    def log_amplitude(self, x: Field) -> Field:
        """Return C, the logarithm of |ψ|, at each position."""
        return (
            -((x - self.x0) ** 2) / (4 * self.sigma**2) - math.log(2 * math.pi * self.sigma**2) / 4
        )


@dataclass(frozen=True, kw_only=True)
class TwoGaussians(Gaussian):
    """This packet is the normalised sum of two Gaussian packets, at x0 ± half_separation."""

    kind: ClassVar[str] = "two_gaussians"
    half_separation: NonNegative
    right_amplitude: Scale = 1.0

    @property
    def half_extent(self) -> float:
        return super().half_extent + self.half_separation

    def log_amplitude(self, x: Field) -> Field:
        d, b = self.half_separation, self.right_amplitude
        overlap = np.exp(-np.square(d / self.sigma) / 2)
        left = super().log_amplitude(x + d)
        right = super().log_amplitude(x - d) + math.log(b)
        return np.logaddexp(left, right) - math.log(1 + b * b + 2 * b * overlap) / 2


@dataclass(frozen=True, kw_only=True)
class SechPower:
    """The packet sech(alpha (x - x0)) ** lambda is the ground state of a Pöschl-Teller well."""

    kind: ClassVar[str] = "sech_power"
    x0: Signed = 0.0
    momentum: Signed = 0.0
    alpha: Scale
    power: Annotated[float, between(0.1, 1e6)] = field(metadata={"key": "lambda"})

    @property
    def half_extent(self) -> float:
        """Return where the density has fallen as far as a Gaussian's has at its half extent."""
        return math.acosh(math.exp(EXTENT_SIGMAS**2 / (4 * self.power))) / self.alpha

    def log_amplitude(self, x: Field) -> Field:
        y = self.alpha * (x - self.x0)
        log_beta = math.lgamma(0.5) + math.lgamma(self.power) - math.lgamma(self.power + 0.5)
        log_cosh: Field = np.logaddexp(y, -y) - math.log(2)
        return (math.log(self.alpha) - log_beta) / 2 - self.power * log_cosh


Packet = Gaussian | TwoGaussians | SechPower
