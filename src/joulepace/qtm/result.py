"""What a run has found."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import joulepace
from joulepace.common.files import replace_file
from joulepace.qtm.packets import Field

FORMAT = 1
_SAVED = (
    *("x", "velocity", "density", "phase", "probability", "time", "steps"),
    *("trajectories", "trajectory_times"),
)


@dataclass(frozen=True, eq=False)
class Result:
    # In 2-D, these two have a row of (x, y) for each particle.
    x: Field
    velocity: Field
    density: Field
    # Continuous, not reduced to one turn.
    phase: Field
    # What each particle carries. It sums to 1, and is the weight in any average.
    probability: Field
    time: float
    steps: int
    mean_x: float
    width: float
    # None in 1-D.
    mean_y: float | None
    width_y: float | None
    # The probability beyond the barrier's centre. None without a sech2 potential.
    transmission: float | None
    # `x` at each of the times. None unless asked for.
    trajectories: Field | None
    trajectory_times: Field | None
    # Of stepping. Like `loops`, it leaves out what came before a checkpoint.
    seconds: float
    # Also of stepping, and as in `Pool.stats`.
    energy_j: float | None
    basis: str | None
    nodes: tuple[Any, ...]
    late_steps: int
    problems: tuple[str, ...]
    # The `stats` of the three loops.
    loops: tuple[Any, ...]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the final state and any trajectories as `.npz`."""
        arrays = {name: value for name in _SAVED if (value := getattr(self, name)) is not None}
        replace_file(Path(path), lambda file: np.savez(file, format=FORMAT, **arrays))


class CrossingError(joulepace.JoulepaceError):
    """Trajectories crossed."""

    # The run up to its last sound step.
    result: Result


def probabilities(log_amplitude: Field, volumes: Field) -> Field:
    """What each particle carries for good, from where it starts."""
    carried: Field = np.exp(2 * (log_amplitude - log_amplitude.max())) * volumes
    return carried / float(carried.sum())


def mean_and_width(x: Field, probability: Field) -> tuple[float, float]:
    # Not `dot`, whose rounding depends on how many threads BLAS has.
    mean_x = float(np.sum(probability * x))
    return mean_x, float(np.sqrt(np.sum(probability * (x - mean_x) ** 2)))


def probability_beyond(edge: float, x: Field, probability: Field) -> float:
    order = np.argsort(x, kind="stable")
    below = np.cumsum(probability[order]) - probability[order] / 2
    return 1 - float(np.interp(edge, x[order], below, left=0.0, right=1.0))


def figures(x: Field, probability: Field, edge: float | None) -> dict[str, Any]:
    along_x, *along_y = x.reshape(len(x), -1).T
    mean_x, width = mean_and_width(along_x, probability)
    mean_y, width_y = mean_and_width(along_y[0], probability) if along_y else (None, None)
    return {
        "mean_x": mean_x,
        "width": width,
        "mean_y": mean_y,
        "width_y": width_y,
        "transmission": None if edge is None else probability_beyond(edge, along_x, probability),
    }
