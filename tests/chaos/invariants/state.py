"""Stored state always opens, with every interval that was committed."""

import contextlib
import json
import shutil
import sqlite3
import time
from collections import Counter

from chaos.invariants import Invariant

# After a disk is freed, an answer that was on its way may still tell of unsaved intervals.
SETTLE_S = 3.0


def query(path, sql, *values):
    """Query a state file read-only, as any other program may while the controller runs."""
    with contextlib.closing(sqlite3.connect(f"file:{path}?mode=ro", 0.1, uri=True)) as database:
        return database.execute(sql, values).fetchall()


class StateInvariant(Invariant):
    """Checks the controller's state file against `status`, and all stored files after an exit."""

    name = "state"

    def __init__(self, rack):
        super().__init__(rack)
        self._rows = []
        self._stored = Counter()
        # For each start of the controller and each service, this counts intervals lost to a full
        # disk.
        self._excused = Counter()
        self._full_s = 0.0

    def on_tick(self, step_s):
        if self.rack.has_fault("controller", "fill-disk"):
            self._full_s = time.monotonic()

    def on_status(self, reading):
        """Check that every interval which `status` has counted is in the file."""
        self.on_tick(0.0)
        if reading.start != self.rack.controller.starts or not self.rack.controller.is_running:
            return
        sql = "SELECT id, service, * FROM intervals WHERE id > ? ORDER BY id"
        try:
            self._add_rows(query(self.rack.state_file, sql, self._rows[-1][0] if self._rows else 0))
        except sqlite3.OperationalError:
            return
        for service in reading.status.services:
            key = reading.start, service.name
            missing = service.intervals - self._stored[service.name]
            if reading.asked_s < self._full_s + SETTLE_S:
                self._excused[key] = max(self._excused[key], missing)
            self.require(
                missing <= self._excused[key],
                f"status counts {service.intervals} intervals of {service.name}, "
                f"and {self._stored[service.name]} are stored",
            )

    def on_exit(self, host):
        if host is self.rack.controller and self._rows:
            self._check_copy()
        for path in host.disk.rglob("[!.]*.json"):
            with contextlib.suppress(FileNotFoundError):
                try:
                    json.loads(path.read_text())
                except ValueError as error:
                    self.require(False, f"{path} is damaged: {error}")
                self.counts["other files opened"] += 1

    def _check_copy(self):
        """Check a copy of the state file, leaving its recovery to the next controller."""
        folder = self.rack.controller.folder / "copy"
        folder.mkdir()
        for path in self.rack.controller.disk.glob("state.db*"):
            if path.is_file():
                shutil.copy(path, folder)
        try:
            with contextlib.closing(sqlite3.connect(folder / "state.db")) as database:
                verdict = database.execute("PRAGMA integrity_check").fetchall()
                rows = database.execute("SELECT id, service, * FROM intervals ORDER BY id")
                rows = rows.fetchall()
        except sqlite3.Error as error:
            verdict, rows = error, []
        shutil.rmtree(folder)
        self.require(verdict == [("ok",)], f"the state file is damaged: {verdict}")
        lost = set(self._rows) - set(rows)
        self.require(not lost, f"{len(lost)} of {len(self._rows)} committed intervals are gone")
        self._add_rows(rows[len(self._rows) :])
        self.counts["state files opened"] += 1

    def _add_rows(self, rows):
        self._rows += rows
        self._stored.update(row[1] for row in rows)
        self.counts["intervals stored"] = len(self._rows)
