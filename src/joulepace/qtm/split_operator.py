"""Solves the Schrödinger equation on a grid, by the split-operator method, as a check on a run.

It shares nothing with the trajectory method but the packet and the potential. The solver sizes
itself: the grid follows the wave, in position and in wavenumber, and the step follows its error.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from joulepace.qtm.packets import Field

# The grid may leave out this much probability, at its ends and at its highest wavenumbers.
MAX_TAIL = 1e-6
# These shares of the grid are kept empty: at each end, and among the wavenumbers.
EMPTY_END = 1 / 8
EMPTY_WAVENUMBERS = 1 / 3
# A new grid is this many times as long as the wave.
ROOM = 2.0
# The errors of the steps may add up to this norm. They mostly cancel, so the real one is far less.
STEPPING_TOLERANCE = 1e-3
# Each stretch of time may use at least this share of that.
MIN_TOLERANCE_SHARE = 1 / 16
# Features of the potential between the grid's points may shift the phase by this much in a stretch.
MAX_UNRESOLVED_PHASE = 1e-3
# The potential is sampled at about this many points, to find such features.
FINE_SAMPLES = 1 << 14
# Far above any energy that the grid holds, the potential is cut off at this many times that.
MAX_POTENTIAL_FACTOR = 1e3
MAX_POINTS = 1 << 22
# A step costs as much as this many more points would.
STEP_OVERHEAD_POINTS = 1000

# These take rows of positions, and return ψ or V there.
PointFunction = Callable[[Field], Any]


class TooCostlyError(Exception):
    """The wave needs a larger grid, or more steps, than the solver may spend."""


class Axis(NamedTuple):
    """Evenly spaced points along one direction."""

    low: float
    spacing: float
    size: int
    # The grid holds ψ divided by a plane wave of this wavenumber.
    carrier: float = 0.0

    @property
    def points(self) -> Field:
        return self.low + self.spacing * np.arange(self.size, dtype=float)

    @property
    def wavenumbers(self) -> Any:
        return self.carrier + 2 * math.pi * np.fft.fftfreq(self.size, self.spacing)

    @property
    def max_wavenumber(self) -> float:
        return math.pi / self.spacing


class SplitOperator:
    """Holds a wave function on a grid, and advances it to any later time up to `end_time`."""

    def __init__(
        self,
        mass: float,
        log_psi: PointFunction,
        axes: list[Axis],
        potential: PointFunction,
        end_time: float,
        max_work: float,
    ) -> None:
        """Start from `axes`, which must hold the mean wavenumber. Work is points times steps."""
        self.time = 0.0
        self._mass = mass
        self._log_psi = log_psi
        self._potential_at = potential
        self._end_time = end_time
        self._work_left = max_work
        self._step = end_time
        self.axes = axes
        self._psi: Any = None
        # These are None until the present grid has needed them.
        self._potential: Any = None
        self._regrid(axes)
        while unresolved := self._unresolved_axes(self._psi):
            self._refine(unresolved)

    def marginals(self) -> list[tuple[Field, Field]]:
        """Return for each axis its points, and the probability at each."""
        density = _density(self._psi)
        return [(axis.points, _along(at, density)) for at, axis in enumerate(self.axes)]

    def probability_beyond(self, edge: float) -> float:
        """Return the probability above a value of x, by integrating between the points exactly."""
        axis = self.axes[0]
        size = 2 * axis.size
        density = _along(0, _density(_resampled(self._psi, 0, size)))
        length = axis.spacing * axis.size
        share = min(max((edge - axis.low) / length, 0.0), 1.0)
        angles = 2j * math.pi * np.arange(1, size // 2)
        terms = np.fft.rfft(density)[1:-1] * np.expm1(angles * share) / angles
        return 1 - share - 2 * float(terms.sum().real)

    def advance(self, time: float) -> None:
        """Propagate to this time, or raise `TooCostlyError`."""
        while self.time < time:
            self._make_room()
            self._try_stretch(time)

    def _try_stretch(self, time: float) -> None:
        """Advance for as long as the grid allows, or else make the grid or the step finer."""
        if self._potential is None:
            self._sample_potential()
        density = _density(self._psi)
        span = min(time - self.time, self._longest_span(density))
        if not self.time + span > self.time:
            raise TooCostlyError
        steps = math.ceil(span / self._step)
        self._spend(steps + 8)
        step = span / steps
        kicks, drifts = self._phases(step / 2)
        whole = kicks * kicks, drifts * drifts
        psi = _strang(self._psi, *whole, steps)
        unresolved = self._unresolved_axes(psi) + self._missed_features(
            density + _density(psi), span
        )
        error = steps * max(
            _distance(_strang(end, *whole, 1), _strang(end, kicks, drifts, 2))
            for end in (self._psi, psi)
        )
        allowed = STEPPING_TOLERANCE * max(span / self._end_time, MIN_TOLERANCE_SHARE)
        # The error over a given time goes with the square of the step.
        best_step = step * min(max(0.8 * math.sqrt(allowed / max(error, 1e-300)), 0.02), 4)
        self._step = best_step if steps > 1 or best_step < step else max(best_step, self._step)
        if error > allowed:
            return
        if unresolved:
            self._refine(unresolved)
            return
        self._psi = psi
        self.time = time if span == time - self.time else self.time + span

    def _longest_span(self, density: Field) -> float:
        """Return a time in which the wave cannot cross an empty zone, and so wrap around."""
        spans = []
        for axis, slopes in zip(self.axes, self._slopes, strict=True):
            speed = (abs(axis.carrier) + (1 - EMPTY_WAVENUMBERS) * axis.max_wavenumber) / self._mass
            force = float(np.sum(density * slopes))
            spans.append(EMPTY_END * axis.size * axis.spacing / speed)
            spans.append(EMPTY_WAVENUMBERS * axis.max_wavenumber / max(force, 1e-300))
        return min(spans)

    def _phases(self, step: float) -> tuple[Any, Any]:
        """Return the factors of half a kick and of a whole drift."""
        drifts: Any = 1.0
        for axis in self.axes:
            drifts = np.multiply.outer(
                drifts, np.exp(-0.5j * step / self._mass * axis.wavenumbers**2)
            )
        return np.exp(-0.5j * step * self._potential), drifts

    def _unresolved_axes(self, psi: Any) -> list[int]:
        spectrum = _density(np.fft.fftn(psi))
        return [
            at
            for at, axis in enumerate(self.axes)
            if _along(at, spectrum)[
                abs(np.fft.fftfreq(axis.size)) > (1 - EMPTY_WAVENUMBERS) / 2
            ].sum()
            > MAX_TAIL
        ]

    def _missed_features(self, density: Field, span: float) -> list[int]:
        phases = [float(np.sum(density * abs(defect))) * span for defect in self._defects]
        return [at for at, phase in enumerate(phases) if phase > MAX_UNRESOLVED_PHASE]

    def _refine(self, indices: list[int]) -> None:
        axes = list(self.axes)
        for at in set(indices):
            low, spacing, size, carrier = axes[at]
            finer_size = fast_size(1.3 * size)
            axes[at] = Axis(low, spacing * size / finer_size, finer_size, carrier)
            if self.time:
                self._psi = _resampled(self._psi, at, finer_size)
        self._regrid(axes)

    def _make_room(self) -> None:
        """Move and lengthen the grid if the wave has reached one of its empty ends."""
        axes = list(self.axes)
        for at, (_, probability) in enumerate(self.marginals()):
            low, spacing, size, carrier = axes[at]
            first, last = np.searchsorted(np.cumsum(probability), [MAX_TAIL, 1 - MAX_TAIL]).tolist()
            if min(first, size - 1 - last) >= EMPTY_END * size:
                continue
            new_size = max(fast_size(ROOM * (last - first)), size)
            shift = (first + last - new_size) // 2
            axes[at] = Axis(low + shift * spacing, spacing, new_size, carrier)
            before, after = max(-shift, 0), max(shift + new_size - size, 0)
            widths = [(before, after) if other == at else (0, 0) for other in range(len(axes))]
            kept = np.arange(new_size) + shift + before
            self._psi = np.pad(self._psi, widths).take(kept, at)
        if axes != self.axes:
            self._regrid(axes)

    def _regrid(self, axes: list[Axis]) -> None:
        if math.prod(axis.size for axis in axes) > MAX_POINTS:
            raise TooCostlyError
        self.axes = axes
        self._potential = None
        self._spend(1)
        if not self.time:
            log_psi = _on_grid(self._log_psi, [axis.points for axis in axes])
            log_psi = log_psi - 1j * functools.reduce(
                np.add.outer, [axis.carrier * axis.points for axis in axes]
            )
            self._psi = np.exp(log_psi - log_psi.real.max())
        self._psi /= math.sqrt(float(np.sum(abs(self._psi) ** 2)))

    def _sample_potential(self) -> None:
        """Find V on the grid. A defect is what the points miss of V's mean over each cell."""
        points = [axis.points for axis in self.axes]
        values = _on_grid(self._potential_at, points)
        level = values.flat[abs(self._psi).argmax()]
        if not math.isfinite(level):
            raise TooCostlyError
        limit = (
            MAX_POTENTIAL_FACTOR
            * sum((axis.max_wavenumber + abs(axis.carrier)) ** 2 for axis in self.axes)
            / self._mass
        )

        def bounded(found: Field) -> Field:
            relative: Field = np.nan_to_num(found - level, nan=limit)
            return relative.clip(-limit, limit)

        values = bounded(values)
        samples = max(FINE_SAMPLES // values.size, 4)
        self._spend(samples * len(points))
        self._defects, self._slopes = [], []
        for at, axis in enumerate(self.axes):
            offsets = (np.arange(samples) + 0.5) / samples - 0.5
            fine_points = list(points)
            fine_points[at] = np.add.outer(points[at], axis.spacing * offsets).ravel()
            fine = np.moveaxis(bounded(_on_grid(self._potential_at, fine_points)), at, -1)
            means = np.moveaxis(fine.reshape(*fine.shape[:-1], -1, samples).mean(-1), -1, at)
            curvature = np.roll(values, 1, at) + np.roll(values, -1, at) - 2 * values
            defect = means - values - curvature * np.mean(offsets**2) / 2
            # The two ends are no neighbours.
            np.moveaxis(defect, at, 0)[[0, -1]] = 0
            self._defects.append(defect)
            self._slopes.append(abs(np.gradient(values, axis.spacing, axis=at)))
        self._potential = values + sum(self._defects)

    def _spend(self, steps: int) -> None:
        self._work_left -= steps * (
            math.prod(axis.size for axis in self.axes) + STEP_OVERHEAD_POINTS
        )
        if self._work_left < 0:
            raise TooCostlyError


def fast_size(least: float) -> int:
    """Return the smallest size that is at least this, and is 4, 5 or 6 times a power of two."""
    power = max(math.ceil(math.log2(max(least, 1) / 6)), 3)
    return min(size for factor in (4, 5, 6) if (size := factor << power) >= least)


def _on_grid(function: PointFunction, points: list[Field]) -> Any:
    grid = np.stack(np.meshgrid(*points, indexing="ij"), axis=-1)
    return function(grid.reshape(-1, len(points))).reshape(grid.shape[:-1])


def _strang(psi: Any, half_kicks: Any, drifts: Any, steps: int) -> Any:
    """Return ψ after some steps, each of which is half a kick, a drift and half a kick."""
    forward, back = (np.fft.fft, np.fft.ifft) if psi.ndim == 1 else (np.fft.fft2, np.fft.ifft2)
    kicks = half_kicks * half_kicks
    psi = psi * half_kicks
    for steps_left in reversed(range(steps)):
        spectrum = forward(psi)
        spectrum *= drifts
        psi = back(spectrum)
        psi *= kicks if steps_left else half_kicks
    return psi


def _distance(one: Any, other: Any) -> float:
    """Return the norm of the difference of two wave functions, but for their overall phases."""
    turn = np.exp(1j * np.angle(np.sum(other.conj() * one)))
    return math.sqrt(float(np.sum(abs(one - turn * other) ** 2)))


def _density(psi: Any) -> Field:
    density: Field = psi.real**2 + psi.imag**2
    density /= density.sum()
    return density


def _along(axis: int, density: Field) -> Field:
    marginal: Field = density.sum(axis=tuple(set(range(density.ndim)) - {axis}))
    return marginal


def _resampled(psi: Any, axis: int, size: int) -> Any:
    """Return ψ on more points along one axis, by adding empty wavenumbers."""
    low, high = np.split(np.fft.fft(psi, axis=axis), 2, axis)
    shape = list(psi.shape)
    shape[axis] = size - shape[axis]
    return np.fft.ifft(np.concatenate((low, np.zeros(shape), high), axis), axis=axis)
