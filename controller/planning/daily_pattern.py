"""Remembers a service's request rate by the time of day, to be ready for what happens every day."""

import math
from statistics import median_low
from typing import Any

DAY_S = 86_400
SLOT_S = 300
# A rise is expected if it came on most of so many days, so that a single crowd is soon forgotten.
DAYS = 3
# A rise by less than this share is left to the margin for noise.
MIN_RISE_SHARE = 0.75
# Days of the same weekday are not told apart, but none older than this counts.
MAX_AGE_DAYS = 7


class DailyPattern:
    """The pattern holds the mean rate in each five minutes of the last few days."""

    def __init__(self) -> None:
        # A slot's number counts from the start of Unix time.
        self._rates_rps: dict[int, float] = {}
        self._slot: int | None = None
        self._requests = self._covered_s = 0.0

    def observe(self, requests: float, span_s: float, unix_s: float) -> None:
        """Count the requests of the `span_s` that have just ended."""
        slot = int(unix_s // SLOT_S)
        if slot != self._slot:
            self._close_slot()
            self._slot = slot
        self._requests += requests
        self._covered_s += span_s

    def rise_rps(self, unix_s: float, ahead_s: float) -> float:
        """Return by how much the rate has usually risen between this time of day and soon after."""
        # The present slot may hold the start of the rise, and the last one only a part of it.
        before = int(unix_s // SLOT_S) - 1
        last = int((unix_s + ahead_s) // SLOT_S)
        rises_rps = []
        for day in range(1, MAX_AGE_DAYS + 1):
            back = day * DAY_S // SLOT_S
            start_rps = self._rates_rps.get(before - back)
            if start_rps is None:
                continue
            coming = range(before - back + 1, last - back + 1)
            rise_rps = max(self._rates_rps.get(slot, 0.0) for slot in coming) - start_rps
            rises_rps.append(rise_rps if rise_rps > MIN_RISE_SHARE * start_rps else 0.0)
        return median_low(rises_rps[:DAYS]) if rises_rps else 0.0

    def export(self) -> list[list[float]]:
        """Return what it has learned, in a form that JSON can hold."""
        return [[slot, float(f"{rate_rps:.3g}")] for slot, rate_rps in self._rates_rps.items()]

    def load(self, saved: Any) -> None:
        """Restore what `export` returned. Raise `ValueError` or `TypeError` if it is damaged."""
        rates_rps = {int(slot): float(rate_rps) for slot, rate_rps in saved}
        if not all(0 <= rate_rps < math.inf for rate_rps in rates_rps.values()):
            raise ValueError("the daily pattern is damaged")
        self._rates_rps = rates_rps

    def _close_slot(self) -> None:
        if self._slot is not None and self._covered_s >= SLOT_S / 2:
            oldest = self._slot - MAX_AGE_DAYS * DAY_S // SLOT_S
            kept = {
                slot: rps for slot, rps in self._rates_rps.items() if oldest < slot < self._slot
            }
            self._rates_rps = kept | {self._slot: self._requests / self._covered_s}
        self._requests = self._covered_s = 0.0
