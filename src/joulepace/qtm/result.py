"""Defines the result of a run, and the statistics of a packet that it reports."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import joulepace
from joulepace.common.files import replace_file
from joulepace.qtm.packets import Field

FORMAT = 1
_SAVED_ATTRIBUTES = (
    *("x", "velocity", "density", "phase", "probability", "time", "steps"),
    *("trajectories", "trajectory_times"),
)


@dataclass(frozen=True)
class Accuracy:
    """This says how far a run is from an independent solution of the same case.

    Attributes:
        error: The largest error of the probability on one side of any value of x, or of y, at the
            end. It is at least that of `transmission`, and None if the case could not be solved.
        trusted: Whether that error is known, and at most 0.01, and that of `transmission` at
            most 0.0045.
        trusted_until: The last time at which the run was found to be that accurate.
    """

    error: float | None
    trusted: bool
    trusted_until: float


@dataclass(frozen=True, eq=False)
class Result:
    """A result holds the final state of a wave packet, and what it cost. `run` returns one.

    Physical quantities are in atomic units, and N is the number of particles. The costs, from
    `seconds` to `loops`, cover the stepping of this call alone, not what came before a checkpoint.

    Attributes:
        x: Each particle's position. The shape is (N,), or (N, 2) in 2-D.
        velocity: Each particle's velocity, with the shape of `x`.
        density: |ψ|² at each particle, with the shape (N,).
        phase: The phase of ψ at each particle, in radians. It is continuous, not reduced modulo 2π.
        probability: The probability that each particle carries. It sums to 1, and is the weight in
            any average.
        time: The simulated time that was reached.
        steps: The number of steps from the initial packet to this state.
        mean_x: The mean of the density along x.
        width: The standard deviation of the density along x.
        mean_y: The mean along y, or None in 1-D.
        width_y: The standard deviation along y, or None in 1-D.
        transmission: The probability beyond `barrier_x`, or None if there is no barrier.
        trajectories: `x` at each of `trajectory_times`, along a new first axis. It is None unless
            `run` was given `trajectory_every`.
        trajectory_times: The simulated times of `trajectories`, from 0 to `time`, or None.
        seconds: The wall-clock time spent stepping.
        energy_j: The joules that the pool's nodes used meanwhile, or None if that is unknown.
        basis: "measured" or "modelled", or None if the energy is unknown.
        nodes: Each node's `name`, `energy_j` and `basis`, as in `Pool.stats`.
        late_steps: The number of steps that took longer than the pool's deadline.
        problems: The pool's remarks on energy, such as why it is unknown, as in `Pool.stats`.
        loops: The `LoopStats` of the three loops: quantum potential, quantum force and divergence.
        barrier_x: The value of x beyond which the packet counts as transmitted, or None.
        accuracy: How far the state is from an independent solution, and whether to trust it.
    """

    x: Field
    velocity: Field
    density: Field
    phase: Field
    probability: Field
    time: float
    steps: int
    mean_x: float
    width: float
    mean_y: float | None
    width_y: float | None
    transmission: float | None
    trajectories: Field | None
    trajectory_times: Field | None
    seconds: float
    energy_j: float | None
    basis: str | None
    nodes: tuple[Any, ...]
    late_steps: int
    problems: tuple[str, ...]
    loops: tuple[Any, ...]
    # A result that the first release has pickled has neither.
    barrier_x: float | None = None
    accuracy: Accuracy | None = None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the final state and any trajectories to a NumPy `.npz` file.

        The file holds `format`, `x`, `velocity`, `density`, `phase`, `probability`, `time` and
        `steps`; the fields of `accuracy` that are known; and `trajectories` and `trajectory_times`
        if they were kept.

        Args:
            path: The file to write. No suffix is added, and an existing file is replaced.

        Raises:
            OSError: The file cannot be written.
        """
        values = {name: getattr(self, name) for name in _SAVED_ATTRIBUTES}
        values |= vars(self.accuracy) if self.accuracy else {}
        arrays = {name: value for name, value in values.items() if value is not None}
        replace_file(Path(path), lambda file: np.savez(file, format=FORMAT, **arrays))


class CrossingError(joulepace.JoulepaceError):
    """Trajectories crossed, which ends a run. `result` holds the run up to its last valid step."""

    result: Result

    def __init__(self, message: str, result: Result | None = None) -> None:
        """Take the result, which only unpickling leaves out: that restores it afterwards."""
        super().__init__(message)
        if result is not None:
            self.result = result


def probabilities(log_amplitude: Field, volumes: Field) -> Field:
    """Return the probability that each particle carries, which the initial packet fixes."""
    carried: Field = np.exp(2 * (log_amplitude - log_amplitude.max())) * volumes
    return carried / float(carried.sum())


def mean_and_width(x: Field, probability: Field) -> tuple[float, float]:
    """Return the mean and the standard deviation of positions along one axis."""
    # `dot` is avoided, since its rounding depends on how many threads BLAS has.
    mean_x = float(np.sum(probability * x))
    return mean_x, float(np.sqrt(np.sum(probability * (x - mean_x) ** 2)))


def probability_beyond(edge: float, x: Field, probability: Field) -> float:
    """Return the probability above `edge`, interpolated between the particles."""
    order = np.argsort(x, kind="stable")
    below = np.cumsum(probability[order]) - probability[order] / 2
    return 1 - float(np.interp(edge, x[order], below, left=0.0, right=1.0))


def packet_statistics(x: Field, probability: Field, barrier_x: float | None) -> dict[str, Any]:
    """Return the means, the widths and the transmission, under their names in `Result`."""
    axes = x.reshape(len(x), -1).T
    mean_x, width = mean_and_width(axes[0], probability)
    mean_y = width_y = transmission = None
    if len(axes) == 2:
        mean_y, width_y = mean_and_width(axes[1], probability)
    if barrier_x is not None:
        transmission = probability_beyond(barrier_x, axes[0], probability)
    return {
        "mean_x": mean_x,
        "width": width,
        "mean_y": mean_y,
        "width_y": width_y,
        "transmission": transmission,
    }
