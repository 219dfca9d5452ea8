"""Keeps what has been measured about switching each node off and on. It does no I/O."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field
from statistics import median_low
from typing import Annotated, Any

from joulepace.common.schema import Name, NonNegative, Text, between, parse

DAY_S = 86_400
# A node's boot time is the median of so many boots, so that one that hung is soon outvoted.
BOOTS_KEPT = 3
# Servers may take ten minutes. A board that takes longer than this has needed help.
MAX_BOOT_S = 900.0
# This is the weight of one reading in the power of a node that is off.
OFF_SMOOTHING = 0.1


@dataclass(frozen=True)
class _Saved:
    make: Text
    boots_s: tuple[NonNegative, ...]
    off_w: Annotated[float, between(0, 1e15)] | None
    cycle_ages_s: tuple[NonNegative, ...]


@dataclass(frozen=True)
class _AllSaved:
    nodes: dict[Name, _Saved]


@dataclass
class _Record:
    make: str = ""
    boots_s: deque[float] = field(default_factory=lambda: deque(maxlen=BOOTS_KEPT))
    off_w: float | None = None
    # These are the times at which it was switched off, within the last day.
    cycles_s: deque[float] = field(default_factory=deque)
    changed_s: float = -math.inf
    down_by_s: float = -math.inf
    woken_s: float | None = None


class PowerRecords:
    """The records have each node's make, boot time, power when off, and its recent power cycles.

    All services share them, since a node is switched as a whole.
    """

    def __init__(self) -> None:
        self._records: defaultdict[str, _Record] = defaultdict(_Record)

    def make(self, node: str) -> str:
        """Return the node's make as it was last seen, or "" if it never was."""
        return self._of(node).make

    def boot_s(self, node: str) -> float | None:
        """Return the time from a wake-up until the node serves, if that has been measured."""
        boots_s = self._of(node).boots_s
        return median_low(boots_s) if boots_s else None

    def off_w(self, node: str) -> float | None:
        """Return what a meter has shown while the node was off, if it has one."""
        return self._of(node).off_w

    def changed_s(self, node: str) -> float:
        """Return when the node was last switched off or on."""
        return self._of(node).changed_s

    def cycles(self, node: str, now_s: float) -> int:
        """Return how often the node was switched off within the last day."""
        cycles_s = self._of(node).cycles_s
        while cycles_s and now_s - cycles_s[0] >= DAY_S:
            cycles_s.popleft()
        return len(cycles_s)

    def shutdown_left_s(self, node: str, now_s: float) -> float:
        """Return for how long the node may still be shutting down."""
        return max(self._of(node).down_by_s - now_s, 0.0)

    def is_late_off(self, node: str, now_s: float) -> bool:
        """Return whether the node was switched off, and has had the time to shut down."""
        return -math.inf < self._of(node).down_by_s <= now_s

    def on_seen(self, node: str, make: str) -> None:
        """Note a node's make. What was measured on another make under its name is dropped."""
        if self._records[node].make not in ("", make):
            del self._records[node]
        self._records[node].make = make

    def on_shutting_down(self, node: str, down_by_s: float) -> None:
        """Note that a node may be shutting down until that time."""
        self._records[node].down_by_s = down_by_s

    def on_switched_off(self, node: str, now_s: float, down_by_s: float) -> None:
        """Count a power cycle."""
        record = self._records[node]
        record.cycles_s.append(now_s)
        record.changed_s = now_s
        record.down_by_s = down_by_s
        record.woken_s = None

    def on_off_reading(self, node: str, power_w: float, now_s: float) -> None:
        """Take a meter's reading of a node that has been switched off, once it has shut down."""
        record = self._records[node]
        if now_s >= record.down_by_s:
            before_w = power_w if record.off_w is None else record.off_w
            record.off_w = before_w + OFF_SMOOTHING * (power_w - before_w)

    def on_woken(self, node: str, now_s: float, was_off: bool) -> None:
        """Start to time a boot, unless the node never went down or another service has begun."""
        record = self._records[node]
        record.changed_s = now_s
        record.down_by_s = -math.inf
        if was_off and record.woken_s is None:
            record.woken_s = now_s

    def on_booted(self, node: str, now_s: float) -> None:
        """Note that a node that was woken is serving."""
        record = self._records[node]
        if record.woken_s is not None and now_s - record.woken_s <= MAX_BOOT_S:
            record.boots_s.append(now_s - record.woken_s)
        record.woken_s = None

    def forget(self, node: str) -> None:
        """Drop all that is known of a node."""
        self._records.pop(node, None)

    def export(self, now_s: float) -> dict[str, Any]:
        """Return the records in a form that JSON can hold."""
        nodes = {}
        for node, record in self._records.items():
            ages_s = tuple(round(now_s - cycle_s) for cycle_s in record.cycles_s)
            nodes[node] = vars(_Saved(record.make, tuple(record.boots_s), record.off_w, ages_s))
        return {"nodes": nodes}

    def load(self, saved: object, now_s: float) -> None:
        """Restore what `export` returned, as if no time had passed since. Raises `FieldError`."""
        for node, kept in parse(_AllSaved, saved, ignore_unknown=True).nodes.items():
            cycles_s = deque(now_s - age_s for age_s in kept.cycle_ages_s)
            boots_s = deque(kept.boots_s, BOOTS_KEPT)
            self._records[node] = _Record(kept.make, boots_s, kept.off_w, cycles_s)

    def _of(self, node: str) -> _Record:
        return self._records.get(node) or _NO_RECORD


_NO_RECORD = _Record()
