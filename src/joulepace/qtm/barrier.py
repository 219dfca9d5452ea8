"""Finds the barrier in a user's potential, beyond which a packet counts as transmitted."""

from collections.abc import Callable

import numpy as np

from joulepace.qtm.packets import Field

# The search goes this many of the initial packet's lengths ahead, and as far as any particle has.
REACH = 12
# V is sampled at this many values of x, and of y.
SAMPLES = 8192
SAMPLES_ACROSS = 9
# A peak counts if it stands this share as high above its surroundings as the highest does.
MIN_HEIGHT_SHARE = 0.1
# More peaks than this are a lattice, and no barrier.
MAX_PEAKS = 4


def find_barrier(
    potential_at: Callable[[Field], Field], origins: Field, final: Field
) -> float | None:
    """Return the x of the last peak of V that lies ahead of the packet's centre, if there is one.

    `origins` and `final` have rows of positions. In the plane, the peak is sought along the floor
    of the valley: the lowest V over all y.
    """
    low, high = origins.min(0), origins.max(0)
    across = [np.linspace(*ends, SAMPLES_ACROSS) for ends in zip(low[1:], high[1:], strict=True)]

    def floor_at(x: Field) -> Field:
        grid = np.stack(np.meshgrid(x, *across, indexing="ij"), axis=-1)
        floor = potential_at(grid.reshape(-1, len(low))).reshape(len(x), -1).min(axis=1)
        return np.where(np.isfinite(floor), floor, np.inf)

    length = high[0] - low[0]
    x = np.linspace(low[0], max(high[0] + REACH * length, final[:, 0].max() + length), SAMPLES)
    peaks = [
        (first, last, height)
        for first, last, height in _peaks(floor_at(x))
        if x[last + 1] >= low[0] + length / 2
    ]
    highest = max((height for _, _, height in peaks), default=0.0)
    peaks = [peak for peak in peaks if peak[2] >= MIN_HEIGHT_SHARE * highest]
    if not 0 < len(peaks) <= MAX_PEAKS:
        return None
    first, last, _ = peaks[-1]
    x = np.linspace(x[first - 1], x[last + 1], SAMPLES // 4)
    floor = floor_at(x)
    # Of a flat top, the middle counts.
    return float(x[floor == floor.max()].mean())


def _peaks(values: Field) -> list[tuple[int, int, float]]:
    """Return the first and the last index of each top, and its height above the ground near it."""
    firsts = np.flatnonzero(np.append(True, values[1:] != values[:-1]))
    levels = values[firsts]
    inner = levels[1:-1]
    peaks = []
    for at in 1 + np.flatnonzero((inner > levels[:-2]) & (inner > levels[2:]) & np.isfinite(inner)):
        # The ground on each side is the lowest point before anything higher.
        sides = [
            side[: np.append(side > levels[at], True).argmax()]
            for side in (levels[at::-1], levels[at:])
        ]
        height = levels[at] - max(side.min() for side in sides)
        if height > 1e-9 * abs(levels[at]):
            peaks.append((int(firsts[at]), int(firsts[at + 1]) - 1, float(height)))
    return peaks
