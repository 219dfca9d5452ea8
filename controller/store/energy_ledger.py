"""Adds up each node's energy over all runs of its agent. It does no I/O."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from joulepace.wire.node_info import Basis


class LedgerEntry(NamedTuple):
    """An entry is the energy that one run of an agent has counted. Each run counts from zero."""

    node: str
    run: str
    basis: Basis
    energy_j: float


class EnergyLedger:
    """The ledger keeps the highest count of every run of every agent.

    Since each run is remembered, nothing counts twice however agents come and go. Measured and
    modelled energy have separate totals, so a trial on a mock board adds no measured joules.
    """

    def __init__(self, entries: Iterable[LedgerEntry] = ()) -> None:
        """Start with the `entries` that the state file holds."""
        self._runs_by_node: defaultdict[str, dict[str, LedgerEntry]] = defaultdict(dict)
        self._last_basis: dict[str, Basis] = {}
        self._unsaved: dict[tuple[str, str], LedgerEntry] = {}
        self._saved_j: dict[tuple[str, Basis], float] = {}
        for entry in entries:
            self.book(entry)
        self.mark_saved()

    def book(self, entry: LedgerEntry) -> None:
        """Record a run's count, unless a higher one is known."""
        runs = self._runs_by_node[entry.node]
        known = runs.get(entry.run)
        # A run keeps its basis, or its joules would leave one total and swell the other.
        if known is None or (entry.energy_j > known.energy_j and entry.basis == known.basis):
            runs[entry.run] = entry
            # The entry moves to the end, so that the last one saved is the last one reported.
            self._unsaved.pop((entry.node, entry.run), None)
            self._unsaved[entry.node, entry.run] = entry
            self._last_basis[entry.node] = entry.basis

    def book_remote_meter(self, node: str, run_pair: str, counter_j: float) -> None:
        """Record what another agent's meter has counted for a node since the two runs first met.

        What it counted before may be in the node's own runs. The starting count is part of the
        entry's name, so that it outlasts a restart of the controller.
        """
        prefix = f"{run_pair}@"
        known_runs = (run for run in self._runs_by_node[node] if run.startswith(prefix))
        run = next(known_runs, f"{prefix}{counter_j!r}")
        start_j = float(run.rpartition("@")[2])
        self.book(LedgerEntry(node, run, "measured", max(counter_j - start_j, 0.0)))

    def last_basis(self, node: str) -> Basis | None:
        """Return the basis of the energy that was last booked for a node."""
        return self._last_basis.get(node)

    def total_j(self, node: str, basis: Basis | None) -> float | None:
        """Return a node's energy of one basis, or None if it has none."""
        entries = self._runs_by_node[node].values()
        # The sum is exactly rounded, because a restart changes the order of its terms, and
        # Prometheus takes any fall of a counter for a reset.
        return math.fsum(entry.energy_j for entry in entries if entry.basis == basis) or None

    def saved_j(self, node: str, basis: Basis | None) -> float | None:
        """Return a node's total as of the last save, which does not fall even after SIGKILL."""
        return self._saved_j.get((node, basis)) if basis else None

    def saved_totals_j(self) -> dict[tuple[str, Basis], float]:
        """Return all totals as of the last save, by node and basis."""
        return dict(self._saved_j)

    def unsaved(self) -> list[LedgerEntry]:
        """Return the entries that have changed since the last save."""
        return list(self._unsaved.values())

    def mark_saved(self) -> None:
        """Record that the state file holds every entry."""
        for node, basis in {(entry.node, entry.basis) for entry in self._unsaved.values()}:
            if total_j := self.total_j(node, basis):
                self._saved_j[node, basis] = total_j
        self._unsaved.clear()
