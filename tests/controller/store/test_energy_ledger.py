"""These tests check that a ledger which keeps few runs in memory counts as one that keeps all."""

import contextlib
import math
import sqlite3
import tempfile
import tracemalloc
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from joulepace.controller.store.database import open_store
from joulepace.controller.store.energy_ledger import RUNS_IN_MEMORY, EnergyLedger, LedgerEntry
from joulepace.controller.store.errors import StoreError

# Some of these names start with others.
RUNS = [str(number) for number in range(3 * RUNS_IN_MEMORY)]
BASES = ["measured", "modelled"]
STEPS = st.tuples(
    st.sampled_from(["measured", "modelled", "meter", "save", "restart"]),
    st.sampled_from(RUNS),
    st.floats(0, 1e12),
)


@settings(deadline=None)
@given(st.lists(STEPS, max_size=60))
def test_runs_that_come_back_from_the_file_count_once(steps):
    starts = [("meter" if len(run) == 1 else "measured", run, 0.1) for run in RUNS]
    reference = EnergyLedger()
    with tempfile.TemporaryDirectory() as folder, open_store(Path(folder, "state.db")) as store:
        ledger = store.load_ledger()
        for step, run, energy_j in [*starts, ("save", "", 0), *steps]:
            if step in ("save", "restart"):
                store.save_ledger(ledger)
                reference.mark_saved()
                ledger = store.load_ledger() if step == "restart" else ledger
            for each in (ledger, reference):
                if step == "meter":
                    each.book_remote_meter("n", f"{run}+host", energy_j)
                elif step in BASES:
                    each.book(LedgerEntry("n", run, step, energy_j))
            for basis in BASES:
                assert ledger.total_j("n", basis) == reference.total_j("n", basis)
            assert ledger.saved_totals_j() == reference.saved_totals_j()


def test_memory_does_not_grow_with_the_starts_of_an_agent(tmp_path):
    rows = [("n", f"{number:016x}", "measured", number / 7) for number in range(20_000)]
    with open_store(tmp_path / "state.db") as store:
        with contextlib.closing(sqlite3.connect(store.path)) as database, database:
            database.executemany("INSERT INTO energy VALUES (?, ?, ?, ?)", rows)
        tracemalloc.start()
        try:
            ledger = store.load_ledger()
            for number in range(1000):
                ledger.book(LedgerEntry("n", f"new{number}", "measured", 0.0))
                store.save_ledger(ledger)
            kept_bytes, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert kept_bytes < 100_000
    assert ledger.saved_j("n", "measured") == math.fsum(row[3] for row in rows)


def test_a_run_that_cannot_be_looked_up_is_booked_once_it_can():
    stored = [LedgerEntry("n", run, "measured", 1.0) for run in RUNS]
    errors = [StoreError("disk I/O error")]

    def find_stored(node, prefix):
        if errors:
            raise errors.pop()
        return [entry for entry in stored if entry.run.startswith(prefix)]

    ledger = EnergyLedger(stored, find_stored)
    ledger.book(LedgerEntry("n", "0", "measured", 5.0))
    assert ledger.total_j("n", "measured") == len(RUNS)
    ledger.book(LedgerEntry("n", "0", "measured", 6.0))
    assert ledger.total_j("n", "measured") == len(RUNS) + 5
