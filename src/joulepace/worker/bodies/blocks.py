"""Runs a body on fixed blocks of iterations, for the loops that have `reduce` or `seed`.

Chunks differ from call to call. Blocks depend only on the size of the loop, and so neither the
rounding of a sum nor a random draw depends on the schedule.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from joulepace.worker.bodies._results import call_body
from joulepace.worker.payloads._fast import Keywords


class BlockBody(NamedTuple):
    """The body that the dispatcher sees. Each of its iterations is one block of the user's."""

    body: Callable[..., Any]
    seed: int | None
    returns_rows: bool

    def __call__(
        self, first: int, last: int, layout: tuple[int, int, int], /, *args: Any, **kwargs: Any
    ) -> list[tuple[Any]]:
        """Return each block's result in a tuple of its own. `layout` is (n, block size, call)."""
        # Only such loops pay for loading NumPy's random module.
        from joulepace.worker.bodies.streams import block_generator

        n, size, call = layout
        results = []
        for block in range(first, last):
            start, stop = block * size, min((block + 1) * size, n)
            if self.seed is not None:
                kwargs["rng"] = block_generator(self.seed, call, block)
            if self.returns_rows:
                results.append((call_body(self.body, start, stop, (*args, Keywords(kwargs))),))
            else:
                results.append((_copied(self.body(start, stop, *args, **kwargs)),))
        return results


def _copied(value: Any) -> Any:
    """Copy the arrays in a value, since the body may use them again for the next block."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if type(value) in (tuple, list):
        return type(value)(map(_copied, value))
    return {key: _copied(item) for key, item in value.items()} if type(value) is dict else value
