"""Checks and holds the bounds that a user puts on the size of chunks."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from joulepace.common.errors import InputError
from joulepace.common.schema import Rule, check

# Sums of two indices must fit into 64 bits.
MAX_LOOP_SIZE = 1 << 62
LoopSize = Annotated[
    int, Rule("a whole number, from 0 to 2**62", lambda n: 0 <= n <= MAX_LOOP_SIZE)
]
_Size = Annotated[int, Rule("a whole number, 1 or more", lambda value: value >= 1)]


@dataclass(frozen=True)
class ChunkLimits:
    """Holds a loop's `min_chunk` and `max_chunk`, which overrule the sizes of any technique."""

    min_chunk: int | Literal["expert"] = 1
    max_chunk: int | None = None

    @classmethod
    def checked(cls, min_chunk: int | str | None, max_chunk: int | None) -> "ChunkLimits":
        """Make the limits from a user's arguments, or raise `InputError`."""
        maximum = None if max_chunk is None else check("max_chunk", _Size, max_chunk)
        if isinstance(min_chunk, str):
            return cls(check("min_chunk", Literal["expert"], min_chunk), maximum)
        minimum = 1 if min_chunk is None else check("min_chunk", _Size, min_chunk)
        if maximum and maximum < minimum:
            raise InputError(f"max_chunk ({maximum}) must not be below min_chunk ({minimum})")
        return cls(minimum, maximum)

    def min_size(self, n: int, workers: int) -> int:
        """Return the minimum size of a chunk in a call of `n` iterations.

        The "expert" size of LB4OMP lies a golden section of the way along N/2P, N/4P, ..., 1.
        """
        if self.min_chunk != "expert":
            return self.min_chunk
        halvings = math.floor(0.618 * math.log2(max(n // workers, 1))) + 1
        return max(1, n // (workers << halvings))
