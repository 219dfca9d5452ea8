"""Adds up each node's energy over all runs of its agent."""

import itertools
import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, get_args

from joulepace.controller.store.errors import StoreError
from joulepace.wire.node_info import Basis

# Only this many of a node's runs stay in memory, since an agent that crashes makes thousands a day.
RUNS_IN_MEMORY = 8
_BASES: tuple[Basis, ...] = get_args(Basis)


class LedgerEntry(NamedTuple):
    """An entry is the energy that one run of an agent has counted. Each run counts from zero."""

    node: str
    run: str
    basis: Basis
    energy_j: float


# This returns the stored entries of a node whose runs start with a prefix, or raises `StoreError`.
FindStored = Callable[[str, str], Iterable[LedgerEntry]]


class EnergyLedger:
    """The ledger keeps the highest count of every run of every agent.

    Since each run is remembered, nothing counts twice however agents come and go. Measured and
    modelled energy have separate totals, so a trial on a mock board adds no measured joules.

    With `find_stored`, only a node's newest runs stay in memory, beside the sum of its earlier
    ones. A run that is not in memory is looked up once, in case it is one of those.
    """

    def __init__(
        self, entries: Iterable[LedgerEntry] = (), find_stored: FindStored | None = None
    ) -> None:
        """Start with the `entries` that the state file holds, oldest first."""
        self._find_stored = find_stored
        self._runs_by_node: defaultdict[str, dict[str, LedgerEntry]] = defaultdict(dict)
        self._last_basis: dict[str, Basis] = {}
        self._unsaved: dict[tuple[str, str], LedgerEntry] = {}
        self._saved_j: dict[tuple[str, Basis], float] = {}
        earlier_j: defaultdict[tuple[str, Basis], array[float]] = defaultdict(lambda: array("d"))
        for entry in entries:
            self._runs_by_node[entry.node][entry.run] = entry
            self._last_basis[entry.node] = entry.basis
            if oldest := self._pop_surplus_run(entry.node):
                earlier_j[oldest.node, oldest.basis].append(oldest.energy_j)
        # Each of these lists adds up to exactly the energy of the runs that are not in memory.
        self._earlier_j = {key: _exact_sum(values_j) for key, values_j in earlier_j.items()}
        self._update_saved_totals(itertools.product(self._runs_by_node, _BASES))

    def book(self, entry: LedgerEntry) -> None:
        """Record a run's count, unless a higher one is known."""
        runs = self._runs_by_node[entry.node]
        if entry.run not in runs and not self._recall(entry.node, entry.run):
            return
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
        runs = self._runs_by_node[node]
        if not any(run.startswith(prefix) for run in runs) and not self._recall(node, prefix):
            return
        run = next((run for run in runs if run.startswith(prefix)), f"{prefix}{counter_j!r}")
        start_j = float(run.rpartition("@")[2])
        self.book(LedgerEntry(node, run, "measured", max(counter_j - start_j, 0.0)))

    def last_basis(self, node: str) -> Basis | None:
        """Return the basis of the energy that was last booked for a node."""
        return self._last_basis.get(node)

    def total_j(self, node: str, basis: Basis | None) -> float | None:
        """Return a node's energy of one basis, or None if it has none."""
        entries = self._runs_by_node[node].values()
        recent_j = [entry.energy_j for entry in entries if entry.basis == basis]
        earlier_j = self._earlier_j.get((node, basis), []) if basis else []
        # The sum is exactly rounded, because a restart changes the order of its terms, and
        # Prometheus takes any fall of a counter for a reset.
        return math.fsum(earlier_j + recent_j) or None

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
        changed = {(entry.node, entry.basis) for entry in self._unsaved.values()}
        self._unsaved.clear()
        self._update_saved_totals(changed)
        for node, _ in changed:
            while oldest := self._pop_surplus_run(node):
                self._add_to_earlier(oldest.node, oldest.basis, oldest.energy_j)

    def _update_saved_totals(self, keys: Iterable[tuple[str, Basis]]) -> None:
        for node, basis in keys:
            if total_j := self.total_j(node, basis):
                self._saved_j[node, basis] = total_j

    def _pop_surplus_run(self, node: str) -> LedgerEntry | None:
        runs = self._runs_by_node[node]
        if self._find_stored is None or len(runs) <= RUNS_IN_MEMORY:
            return None
        return runs.pop(next(iter(runs)))

    def _add_to_earlier(self, node: str, basis: Basis, energy_j: float) -> None:
        self._earlier_j[node, basis] = _exact_sum(
            [*self._earlier_j.get((node, basis), []), energy_j]
        )

    def _recall(self, node: str, prefix: str) -> bool:
        """Bring the runs that start with `prefix` back into memory, and return whether that worked.

        If it did not, the caller books nothing. No energy is lost, since a count only grows.
        """
        has_earlier_runs = any((node, basis) in self._earlier_j for basis in _BASES)
        if not (self._find_stored and has_earlier_runs):
            return True
        try:
            stored = list(self._find_stored(node, prefix))
        except StoreError:
            return False
        runs = self._runs_by_node[node]
        for entry in stored:
            if entry.run not in runs:
                runs[entry.run] = entry
                self._add_to_earlier(node, entry.basis, -entry.energy_j)
        return True


def _exact_sum(values: Sequence[float]) -> list[float]:
    """Return a few numbers whose sum is that of `values`, with no rounding error."""
    parts: list[float] = []
    while rest := math.fsum(itertools.chain(values, (-part for part in parts))):
        parts.append(rest)
    return parts
