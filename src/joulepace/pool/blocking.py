"""The caller's side of a loop with `reduce` or `seed`. `worker/bodies/blocks.py` has the other."""

from collections.abc import Callable
from typing import Annotated, Any

import numpy as np

from joulepace.common.errors import InputError
from joulepace.common.schema import Rule, check
from joulepace.pool.scheduling.chunk_limits import ChunkLimits
from joulepace.worker.bodies._results import join_rows
from joulepace.worker.bodies.blocks import BlockBody

# A loop has blocks of this size, but no fewer and no more blocks than these. Changing any of the
# three changes the results of users' programs.
BLOCK_ITERATIONS = 1 << 14
MIN_BLOCKS = 64
MAX_BLOCKS = 1024

_Seed = Annotated[int, Rule("a whole number, 0 or more", lambda value: value >= 0)]
Reduce = Callable[[Any, Any], Any]


class Blocking:
    """Cuts each call into blocks that depend on its size alone, and combines their results."""

    def __init__(
        self, body: Callable[..., Any], limits: ChunkLimits, reduce: Any, seed: int | None
    ) -> None:
        if not (reduce is None or callable(reduce)):
            raise InputError("reduce must be a function of two results, such as operator.add")
        self.body = BlockBody(body, check("seed", _Seed | None, seed), returns_rows=reduce is None)
        self._limits = limits
        self._reduce = reduce
        self._calls = 0

    def split(self, n: int) -> tuple[int, tuple[int, int, int]]:
        """Begin a call. Return its number of blocks, and the first argument of its body."""
        blocks = min(max(n // BLOCK_ITERATIONS, MIN_BLOCKS), MAX_BLOCKS)
        size = max(-(-n // blocks), self._limits.min_size(n, MIN_BLOCKS))
        size = min(size, self._limits.max_chunk or size)
        self._calls += 1
        # Only the body knows what the sum of nothing is, so it gets one empty range.
        at_least = 0 if self._reduce is None else 1
        return max(-(-n // size), at_least), (n, size, self._calls - 1)

    def combine(self, rows: list[tuple[Any]]) -> Any:
        """Return the result of a call, given those of its blocks in order."""
        values = [value for (value,) in rows]
        if self._reduce is None or self._reduce is np.concatenate:
            return join_rows(values)
        # Pairs keep the rounding error of a sum small, and the joining of lists quick.
        while len(values) > 1:
            odd = values[-1:] if len(values) % 2 else []
            values = [*map(self._reduce, values[::2], values[1::2]), *odd]
        return values[0]
