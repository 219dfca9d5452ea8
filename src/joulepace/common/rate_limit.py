"""Limits rates with token buckets. The caller passes the time in."""

import math
from collections.abc import Hashable


class TokenBuckets:
    """Keeps a token bucket for each spender, which holds `capacity` and gains `per_s` a second."""

    def __init__(self, per_s: float, capacity: float) -> None:
        self._per_s = per_s
        self._refill_s = capacity / per_s
        # When each bucket will be full again. A full one needs no entry.
        self._full_s: dict[Hashable, float] = {}
        self._sweep_due_s = -math.inf

    def __len__(self) -> int:
        return len(self._full_s)

    def spend(self, spender: Hashable, amount: float, now_s: float) -> bool:
        """Take `amount` from a spender's bucket. Return False and take none if it holds less."""
        if now_s >= self._sweep_due_s:
            # The sweep reads a copy, since several threads share the buckets of a log.
            self._full_s = {key: at_s for key, at_s in self._full_s.copy().items() if at_s > now_s}
            self._sweep_due_s = now_s + self._refill_s
        full_s = max(self._full_s.get(spender, now_s), now_s) + amount / self._per_s
        if full_s > now_s + self._refill_s:
            return False
        self._full_s[spender] = full_s
        return True
