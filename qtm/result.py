"""What a run has found."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from joulepace.qtm.packets import Field
from joulepace.wire.files import replace_file

FORMAT = 1


@dataclass(frozen=True, eq=False)
class Result:
    x: Field
    velocity: Field
    density: Field
    # Continuous, not reduced to one turn.
    phase: Field
    time: float
    steps: int
    mean_x: float
    width: float
    # The probability beyond the barrier's centre. None without a sech2 potential.
    transmission: float | None
    # Of stepping.
    seconds: float
    # The `stats` of the three loops.
    loops: tuple[Any, ...]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the final state as `.npz`."""
        names = ("x", "velocity", "density", "phase", "time", "steps")
        arrays = {name: getattr(self, name) for name in names}
        replace_file(Path(path), lambda file: np.savez(file, format=FORMAT, **arrays))


def particle_masses(log_amplitude: Field) -> Field:
    """The probability that each of some equally spaced particles carries for good."""
    masses: Field = np.exp(2 * (log_amplitude - log_amplitude.max()))
    masses[[0, -1]] /= 2
    return masses / float(masses.sum())


def mean_and_width(x: Field, masses: Field) -> tuple[float, float]:
    # Not `dot`, whose rounding depends on how many threads BLAS has.
    mean_x = float(np.sum(masses * x))
    return mean_x, float(np.sqrt(np.sum(masses * (x - mean_x) ** 2)))


def probability_beyond(edge: float, x: Field, masses: Field) -> float:
    below = np.cumsum(masses) - masses / 2
    return 1 - float(np.interp(edge, x, below, left=0.0, right=1.0))
