"""What a loop's selectors have learned at other sizes and worker counts. No I/O."""

import abc
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

from joulepace.common.schema import Name, Rule, between, whole
from joulepace.learning.transfer import mean_by_distance

# In doublings of the size plus doublings of the workers: how fast a lesson's weight falls, and how
# far away it is no longer used.
THETA = 0.5
REACH = 4.0


# For each loop.
MAX_PROFILES = 64
MAX_VALUES = 100
_Key = Annotated[str, Rule("up to 64 characters", lambda text: len(text) <= 64)]
_Values = dict[_Key, Annotated[float, between(-1e6, 1e6)]]


@dataclass(frozen=True)
class LoopProfile:
    """What a selector has learned about a loop of about `n` iterations on about so many workers."""

    selector: Name
    n: Annotated[int, whole(1, 1 << 63)]
    workers: Annotated[int, whole(1, 1 << 20)]
    values: Annotated[
        _Values, Rule(f"up to {MAX_VALUES} values", lambda all: len(all) <= MAX_VALUES)
    ]


class ProfileStore(abc.ABC):
    """A place that keeps profiles by the name of their loop."""

    @abc.abstractmethod
    def read(self, loop: str) -> Sequence[LoopProfile]:
        """Return the profiles that are stored for a loop."""

    @abc.abstractmethod
    def write(self, learned: Mapping[str, Sequence[LoopProfile]], is_last: bool) -> None:
        """Merge profiles into those stored. Only the last write may wait for another machine."""

    def close(self) -> None:  # noqa: B027
        """Release whatever the store holds open."""


def size_class(n: int) -> int:
    """The nearest power of two."""
    return 1 << round(math.log2(n))


def worker_class(workers: int) -> int:
    """One worker more or less among many is the same cluster."""
    return workers if workers <= 8 else round(2 ** (round(4 * math.log2(workers)) / 4))


def merge(*sources: Iterable[LoopProfile]) -> list[LoopProfile]:
    """Of one loop. A later lesson replaces an earlier one, and the oldest go first."""
    merged: dict[tuple[str, int, int], LoopProfile] = {}
    for source in sources:
        for lesson in source:
            key = lesson.selector, lesson.n, lesson.workers
            merged.pop(key, None)
            merged[key] = lesson
    return list(merged.values())[-MAX_PROFILES:]


def nearest(
    lessons: Iterable[LoopProfile], selector: str, n: int, workers: int
) -> tuple[dict[str, float], bool]:
    """The values to start from, and whether they are borrowed from neighbours, as in ITLT."""
    donors = [
        (abs(math.log2(each.n / n)) + abs(math.log2(each.workers / workers)), each.values)
        for each in lessons
        if each.selector == selector and each.values
    ]
    donors = [each for each in donors if each[0] <= REACH]
    for distance, values in donors:
        if not distance:
            return values, False
    blended = {}
    for key in {key for _, values in donors for key in values}:
        known = [(distance / THETA, [values[key]]) for distance, values in donors if key in values]
        blended[key] = mean_by_distance(known)[0]
    return blended, True
