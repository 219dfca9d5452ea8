"""Limits on a rate. No I/O."""

import math
from collections.abc import Hashable


class TokenBuckets:
    """A token bucket for each spender, which holds `most` and gains `per_s`."""

    def __init__(self, per_s: float, most: float) -> None:
        self._per_s = per_s
        self._refill_s = most / per_s
        # When each bucket will be full again. A full one needs no entry.
        self._full_s: dict[Hashable, float] = {}
        self._sweep_due_s = -math.inf

    def __len__(self) -> int:
        return len(self._full_s)

    def spend(self, spender: Hashable, amount: float, now_s: float) -> bool:
        """False, and nothing is taken, if the bucket holds less."""
        if now_s >= self._sweep_due_s:
            # From a copy, since threads share the allowances of a log.
            self._full_s = {key: at_s for key, at_s in self._full_s.copy().items() if at_s > now_s}
            self._sweep_due_s = now_s + self._refill_s
        full_s = max(self._full_s.get(spender, now_s), now_s) + amount / self._per_s
        if full_s > now_s + self._refill_s:
            return False
        self._full_s[spender] = full_s
        return True
