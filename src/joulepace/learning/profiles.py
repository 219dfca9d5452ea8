"""Defines profiles, which hold what was learned about a loop, and finds the nearest for a size."""

import abc
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

from joulepace.common.schema import Name, Rule, between, whole

# The distance between two profiles is the doublings of their size plus those of their workers.
# A profile's weight falls by a factor of e over the first distance, and is 0 beyond the second.
DECAY_DISTANCE = 0.5
MAX_DISTANCE = 4.0
# A loop keeps at most this many profiles, and a profile this many values.
MAX_PROFILES = 64
MAX_VALUES = 100
_Key = Annotated[str, Rule("up to 64 characters", lambda text: len(text) <= 64)]
_Values = dict[_Key, Annotated[float, between(-1e6, 1e6)]]


@dataclass(frozen=True)
class LoopProfile:
    """Holds what was learned about a loop in one class of size and of worker count.

    It lets a later run, or a call of another size, start without exploring everything again. The
    selector that is named defines the keys of `values`. The frequency controller's is "energy".
    """

    selector: Name
    n: Annotated[int, whole(1, 1 << 63)]
    workers: Annotated[int, whole(1, 1 << 20)]
    values: Annotated[
        _Values, Rule(f"up to {MAX_VALUES} values", lambda values: len(values) <= MAX_VALUES)
    ]


class ProfileStore(abc.ABC):
    """A store keeps profiles between runs, by the name of their loop."""

    @abc.abstractmethod
    def read(self, loop: str) -> Sequence[LoopProfile]:
        """Return the profiles that are stored for a loop."""

    @abc.abstractmethod
    def write(self, learned: Mapping[str, Sequence[LoopProfile]], is_last: bool) -> None:
        """Merge profiles into those stored. Only the last write may wait for another machine."""

    def close(self) -> None:  # noqa: B027
        """Release whatever the store holds open."""


def size_class(n: int) -> int:
    """Return the power of two that is nearest to a loop's size, on a logarithmic scale."""
    return 1 << round(math.log2(n))


def worker_class(workers: int) -> int:
    """Round a large worker count, so that one worker more or less seldom needs a new profile."""
    return workers if workers <= 8 else round(2 ** (round(4 * math.log2(workers)) / 4))


def merge(*sources: Iterable[LoopProfile]) -> list[LoopProfile]:
    """Join the profiles of one loop, and drop the oldest if there are too many.

    A profile replaces an earlier one of the same selector, size and worker count.
    """
    merged: dict[tuple[str, int, int], LoopProfile] = {}
    for source in sources:
        for profile in source:
            key = profile.selector, profile.n, profile.workers
            merged.pop(key, None)
            merged[key] = profile
    return list(merged.values())[-MAX_PROFILES:]


def nearest(
    profiles: Iterable[LoopProfile], selector: str, n: int, workers: int
) -> tuple[dict[str, float], bool]:
    """Return the values to start from, and whether they are borrowed from other classes.

    Without a profile of this very class, they are a mean of the neighbours' values, in which the
    nearest weigh most, as in ITLT. They are empty if there is no neighbour either.
    """
    donors = []
    for profile in profiles:
        if profile.selector == selector and profile.values:
            distance = abs(math.log2(profile.n / n)) + abs(math.log2(profile.workers / workers))
            if distance <= MAX_DISTANCE:
                donors.append((distance, profile.values))
    for distance, values in donors:
        if not distance:
            return values, False
    # An agent loads this module for its messages, and is spared the memory of `statistics`.
    from joulepace.learning.transfer import mean_by_distance

    blended = {}
    for key in {key for _, values in donors for key in values}:
        known = [
            (distance / DECAY_DISTANCE, [values[key]])
            for distance, values in donors
            if key in values
        ]
        blended[key] = mean_by_distance(known)[0]
    return blended, True
