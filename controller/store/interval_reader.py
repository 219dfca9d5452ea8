"""Reads the stored intervals as records, for `joulepace savings`."""

import contextlib
import sqlite3
import sys
from collections.abc import Iterator
from pathlib import Path

from joulepace.controller.store.connections import read_state
from joulepace.controller.store.errors import unusable_file
from joulepace.controller.store.records import IntervalRecord

_INTERVALS = f"""
SELECT {", ".join(IntervalRecord._fields)} FROM intervals WHERE service = ? ORDER BY id
"""
# SQLite keeps any value in any column, and sorts text after every number.
_BAD_INTERVAL = """
SELECT id FROM intervals WHERE NOT (
    duration_s BETWEEN 0 AND 1e12 AND requests BETWEEN 0 AND 1e18 AND target_ms BETWEEN 0 AND 1e12
    AND coalesce(latency_ms, 0) BETWEEN 0 AND 1e30 AND coalesce(power_w, 0) BETWEEN 0 AND 1e30
    AND coalesce(power_coverage, 0) BETWEEN 0 AND 1 AND coalesce(power_gap_s, 0) BETWEEN 0 AND 1e12
    AND typeof(service) = 'text' AND typeof(policy) = 'text'
    AND typeof(block) IN ('integer', 'null') AND arm IN ('policy', 'baseline')
    AND coalesce(basis, 'measured') IN ('measured', 'modelled')
)
"""


class IntervalReader:
    """A reader sees one snapshot, whatever the controller adds or prunes meanwhile."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def services(self) -> list[str]:
        """Return the names of the services that have intervals, in order."""
        sql = "SELECT DISTINCT service FROM intervals ORDER BY service"
        return [name for (name,) in self._database.execute(sql)]

    def intervals(self, service: str) -> list[IntervalRecord]:
        """Return a service's intervals, the oldest first."""
        # Sharing the texts, which repeat, saves memory in a long history.
        return [
            IntervalRecord._make(sys.intern(cell) if type(cell) is str else cell for cell in row)
            for row in self._database.execute(_INTERVALS, (service,))
        ]


@contextlib.contextmanager
def read_intervals(path: Path) -> Iterator[IntervalReader]:
    """Open a snapshot of a state file, or raise `InputError` if an interval makes no sense."""
    with read_state(path) as database:
        database.execute("BEGIN")
        if bad := database.execute(_BAD_INTERVAL).fetchone():
            raise unusable_file(path, f"is damaged (interval {bad[0]} has an impossible value)")
        yield IntervalReader(database)
