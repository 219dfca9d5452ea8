"""Estimates the error of a run, by comparing its particles with an independent solution.

What the method conserves would not do: a run that steps over a thin barrier may conserve it all.
"""

import contextlib
import dataclasses
import math

import numpy as np

from joulepace.qtm.case import Case
from joulepace.qtm.packets import Field
from joulepace.qtm.result import Accuracy, mean_and_width, probability_beyond
from joulepace.qtm.space import ParticleState
from joulepace.qtm.split_operator import (
    Axis,
    PointFunction,
    SplitOperator,
    TooCostlyError,
    fast_size,
)

# A run is trusted up to these errors. The second leaves the solver a tenth of the promised 0.005.
MAX_ERROR = 0.01
MAX_TRANSMISSION_ERROR = 0.0045
# Positions are kept at this many times, to find out when a run has gone wrong.
SNAPSHOTS = 64
MAX_SNAPSHOT_PARTICLES = 20_000
# The solver may do this much work, which takes a few seconds, and about as much as the run's.
MIN_WORK = 1.5e8
WORK_PER_NEIGHBOUR = 0.2
# A packet is very fast if its phase changes by this much from its centre to its edge.
MIN_FAST_PHASE = 100
# Distributions are compared in this many bins.
BINS = 2048


class AccuracyCheck:
    """Keeps the positions at a few steps of a run, and judges the run when it has ended."""

    def __init__(self, case: Case, stencil: int, probability: Field) -> None:
        self._case = case
        self._probability = probability
        self._max_work = MIN_WORK + WORK_PER_NEIGHBOUR * stencil * case.particles * case.steps
        self._stride = math.ceil(case.particles / MAX_SNAPSHOT_PARTICLES)
        self._snapshots: dict[int, Field] = {}
        # `keep` wants the state at each multiple of this many steps.
        self.every = max(case.steps // SNAPSHOTS, 1)

    def keep(self, state: ParticleState) -> None:
        """Keep the positions after a step."""
        self._snapshots[state.steps] = state.x[:: self._stride].copy()

    def judge(
        self, final: ParticleState, potential_at: PointFunction, barrier_x: float | None
    ) -> Accuracy:
        """Return the accuracy of the final state. `potential_at` takes positions anywhere."""
        end_time = final.steps * self._case.dt
        error, is_trusted, good_time = None, False, 0.0
        with np.errstate(all="ignore"), contextlib.suppress(TooCostlyError):
            solver = self._solver(end_time, potential_at)
            solver.advance(end_time)
            error, is_trusted = _compare(solver, final.x, self._probability, barrier_x)
        if is_trusted:
            return Accuracy(error, trusted=True, trusted_until=end_time)
        probability = self._probability[:: self._stride]
        with np.errstate(all="ignore"), contextlib.suppress(TooCostlyError):
            solver = self._solver(end_time, potential_at)
            for step, x in self._snapshots.items():
                solver.advance(min(step, final.steps) * self._case.dt)
                if step >= final.steps or not _compare(solver, x, probability, barrier_x)[1]:
                    break
                good_time = solver.time
        return Accuracy(error, trusted=False, trusted_until=good_time)

    def _solver(self, end_time: float, potential_at: PointFunction) -> SplitOperator:
        packet = self._case.initial
        x0, momentum = np.atleast_1d(packet.x0), np.atleast_1d(packet.momentum)
        axes = []
        for centre, half_extent, p in zip(
            x0, np.atleast_1d(packet.half_extent), momentum, strict=True
        ):
            # A barrier can turn the momentum round. Only for a very fast packet is that left to
            # the solver to notice, since its grid would be too large otherwise.
            carrier = p if abs(p) * half_extent > MIN_FAST_PHASE else 0.0
            size = fast_size(48 + 2.5 * abs(p - carrier) * half_extent)
            axes.append(Axis(centre - 2.5 * half_extent, 5 * half_extent / size, size, carrier))

        def log_psi(points: Field) -> object:
            log_amplitude = packet.log_amplitude(points[:, 0] if len(axes) == 1 else points)
            return log_amplitude + 1j * ((points - x0) * momentum).sum(axis=1)

        return SplitOperator(self._case.mass, log_psi, axes, potential_at, end_time, self._max_work)


def _compare(
    solver: SplitOperator, x: Field, probability: Field, barrier_x: float | None
) -> tuple[float, bool]:
    """Return the particles' error, as `Accuracy` defines it, and whether they can be trusted."""
    probability = probability / probability.sum()
    columns = x.reshape(len(x), -1).T
    transmission_error = 0.0
    if barrier_x is not None:
        transmission = probability_beyond(barrier_x, columns[0], probability)
        transmission_error = abs(transmission - solver.probability_beyond(barrier_x))
    error = transmission_error
    for column, axis, (points, exact) in zip(columns, solver.axes, solver.marginals(), strict=True):
        # Both are sets of points, whose grain is no error. A packet is 8 widths across.
        grain = 8 * mean_and_width(column, probability)[1] / len(x) ** (1 / len(columns))
        positions, weights = np.concatenate((column, points)), np.concatenate((probability, -exact))
        error = max(error, _largest_gap(positions, weights, 0.6 * max(grain, axis.spacing)))
    return error, error <= MAX_ERROR and transmission_error <= MAX_TRANSMISSION_ERROR


def describe_accuracy(accuracy: Accuracy) -> str:
    """Return the error and the verdict in a few words, for a summary."""
    error = "unknown" if accuracy.error is None else f"{accuracy.error:.1e}"
    verdict = (
        "trusted" if accuracy.trusted else f"NOT TRUSTED after t = {accuracy.trusted_until:.4g}"
    )
    return f"estimated error {error}, {verdict}"


def warning_for(accuracy: Accuracy) -> str:
    """Return the sentence that warns of a result which is not trusted."""
    figures = dataclasses.asdict(accuracy)
    if accuracy.error is None:
        return (
            "the result cannot be trusted after t = {trusted_until:.4g}: the independent solver "
            "that checks it cannot follow this case any further"
        ).format_map(figures)
    return (
        "the result cannot be trusted after t = {trusted_until:.4g}: at the end, probabilities are "
        "off by up to {error:.2g}; the method cannot follow thin barriers or interference, so stop "
        "earlier or use a solver on a grid, unless more particles or a shorter dt help"
    ).format_map(figures)


def _largest_gap(positions: Field, weights: Field, blur: float) -> float:
    """Return the largest sum of the weights on one side of an edge, which is blurred by so much."""
    low, high = positions.min() - 4 * blur, positions.max() + 4 * blur
    if not math.isfinite(high - low):
        return 1.0
    places = (positions - low) / (high - low) * BINS
    bins = places.astype(int).clip(0, BINS - 1)
    upper = weights * (places - bins)
    binned = np.bincount(bins, weights - upper, BINS + 1) + np.bincount(bins + 1, upper, BINS + 1)
    frequencies = np.fft.rfftfreq(BINS, (high - low) / BINS)
    spectrum = np.fft.rfft(binned[:BINS]) * np.exp(-2 * (math.pi * blur * frequencies) ** 2)
    return float(abs(np.cumsum(np.fft.irfft(spectrum))).max())
