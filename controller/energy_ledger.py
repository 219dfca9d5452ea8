"""Each node's energy over all runs of its agent. A run counts from zero."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from joulepace.wire.node_info import Basis


class LedgerEntry(NamedTuple):
    node: str
    run: str
    basis: Basis
    energy_j: float


class EnergyLedger:
    """Every run is remembered, so nothing counts twice however agents come and go."""

    def __init__(self, entries: Iterable[LedgerEntry] = ()) -> None:
        self._runs: defaultdict[str, dict[str, LedgerEntry]] = defaultdict(dict)
        self._last_basis: dict[str, Basis] = {}
        self._unsaved: dict[tuple[str, str], LedgerEntry] = {}
        self._saved_j: dict[tuple[str, Basis], float] = {}
        for entry in entries:
            self.book(entry)
        self.mark_saved()

    def book(self, entry: LedgerEntry) -> None:
        runs = self._runs[entry.node]
        known = runs.get(entry.run)
        # A run keeps its basis, or its joules would leave one total and swell the other.
        if known is None or (entry.energy_j > known.energy_j and entry.basis == known.basis):
            # Moved to the end, so that the last one saved is the last one heard of.
            self._unsaved.pop((entry.node, entry.run), None)
            runs[entry.run] = self._unsaved[entry.node, entry.run] = entry
            self._last_basis[entry.node] = entry.basis

    def book_share(self, node: str, pair: str, counter_j: float) -> None:
        """Book what another agent's meter has counted since `pair`, two runs, first met.

        What it counted before may be in the node's own runs. The starting count is part of the
        entry's name, so that it outlasts a restart of the controller.
        """
        run = next((each for each in self._runs[node] if each.startswith(f"{pair}@")), None)
        run = run or f"{pair}@{counter_j!r}"
        self.book(
            LedgerEntry(node, run, "measured", max(counter_j - float(run.rpartition("@")[2]), 0.0))
        )

    def last_basis(self, node: str) -> Basis | None:
        return self._last_basis.get(node)

    def total_j(self, node: str, basis: Basis | None) -> float | None:
        """Of one basis only: the joules of a trial on a mock must not turn into measured ones."""
        runs = self._runs[node].values()
        # Exactly rounded: a restart changes the order, and Prometheus takes any fall for a reset.
        return math.fsum(each.energy_j for each in runs if each.basis == basis) or None

    def saved_j(self, node: str, basis: Basis | None) -> float | None:
        """As of the last save. So it does not fall even if we are killed."""
        return self._saved_j.get((node, basis)) if basis else None

    def saved_totals_j(self) -> dict[tuple[str, Basis], float]:
        """By node and basis."""
        return dict(self._saved_j)

    def unsaved(self) -> list[LedgerEntry]:
        return list(self._unsaved.values())

    def mark_saved(self) -> None:
        for key in {(each.node, each.basis) for each in self._unsaved.values()}:
            if total_j := self.total_j(*key):
                self._saved_j[key] = total_j
        self._unsaved.clear()
