"""The state file: what was learned, intervals, energy totals and parked nodes, in SQLite."""

import contextlib
import dataclasses
import json
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from joulepace.common.errors import InputError, JoulepaceError
from joulepace.common.process import exclusive_lock
from joulepace.common.schema import as_text, parse
from joulepace.controller.energy_ledger import EnergyLedger, LedgerEntry
from joulepace.controller.governor.cycle import Interval
from joulepace.controller.governor.parking import Phase
from joulepace.controller.governor.policies.base import Policy
from joulepace.learning.profiles import LoopProfile
from joulepace.learning.table import QTable, Row

SCHEMA_VERSION = 1
APPLICATION_ID = int.from_bytes(b"jpac")
# In `models`, this marks the lessons of a loop. A service's setting is JSON.
_LOOP_SETTING = "loop"
# The most intervals that are deleted at a time, which takes milliseconds.
PRUNE_BATCH = 5000
_PRUNE = """
DELETE FROM intervals WHERE id IN (
    SELECT id FROM intervals WHERE service = :service AND id <= (
        SELECT id FROM intervals WHERE service = :service ORDER BY id DESC LIMIT 1 OFFSET :keep
    ) ORDER BY id LIMIT :most
)"""
# The write-ahead log is cut back to this, after a slow reader has made it grow.
_LOG_BYTES = 8 << 20
_BAD_ENERGY = (
    "SELECT 1 FROM energy WHERE typeof(energy_j) != 'real' OR NOT energy_j BETWEEN 0 AND 1e300"
    " OR basis NOT IN ('measured', 'modelled') OR typeof(node) != 'text' OR typeof(run) != 'text'"
)

_SCHEMA = f"""
BEGIN;
CREATE TABLE q_rows (
    owner TEXT NOT NULL,
    setting TEXT NOT NULL,
    state INTEGER NOT NULL,
    q TEXT NOT NULL,
    epsilon REAL NOT NULL,
    visits INTEGER NOT NULL,
    origin TEXT NOT NULL,
    probes TEXT NOT NULL,
    PRIMARY KEY (owner, setting, state)
);
CREATE TABLE models (
    owner TEXT NOT NULL,
    setting TEXT NOT NULL,
    memory TEXT NOT NULL,
    PRIMARY KEY (owner, setting)
);
CREATE TABLE parked (
    service TEXT NOT NULL,
    node TEXT NOT NULL,
    phase TEXT NOT NULL,
    server TEXT NOT NULL,
    PRIMARY KEY (service, node)
);
CREATE TABLE intervals (
    id INTEGER PRIMARY KEY,
    service TEXT NOT NULL,
    policy TEXT NOT NULL,
    ended_unix_s REAL NOT NULL,
    duration_s REAL NOT NULL,
    verdict TEXT NOT NULL,
    load REAL NOT NULL,
    requests INTEGER NOT NULL,
    failed INTEGER NOT NULL,
    latency_ms REAL,
    target_ms REAL NOT NULL,
    asked_khz INTEGER,
    ran_khz INTEGER,
    power_w REAL,
    basis TEXT,
    reason TEXT NOT NULL
);
CREATE INDEX intervals_by_service ON intervals (service, id);
CREATE TABLE energy (
    node TEXT NOT NULL,
    run TEXT NOT NULL,
    basis TEXT NOT NULL,
    energy_j REAL NOT NULL,
    PRIMARY KEY (node, run)
);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""


class StoreError(JoulepaceError):
    """The state file cannot be read or written just now."""


@dataclasses.dataclass(frozen=True)
class TableKey:
    owner: str
    # Everything that gives the rows their meaning. Under another setting a new table starts, and
    # the old one is kept.
    setting: str


class Parked(NamedTuple):
    service: str
    node: str
    phase: Phase
    # Its name in HAProxy.
    server: str


class Store:
    def __init__(self, database: sqlite3.Connection, path: Path) -> None:
        self._database = database
        self._path = path
        # Services are pruned in the order of their names, and this is the last one done.
        self._pruned_service = ""

    def load_policy(self, key: TableKey, policy: Policy) -> None:
        if policy.table:
            self._load_table(key, policy.table)
        with self._transaction():
            sql = "SELECT memory FROM models WHERE owner = ? AND setting = ?"
            for (memory,) in self._database.execute(sql, (key.owner, key.setting)):
                policy.recall(json.loads(memory))

    def load_profiles(self, loop: str) -> tuple[LoopProfile, ...]:
        with self._transaction():
            sql = "SELECT memory FROM models WHERE owner = ? AND setting = ?"
            row = self._database.execute(sql, (loop, _LOOP_SETTING)).fetchone()
            return tuple(parse(LoopProfile, each) for each in json.loads(row[0])) if row else ()

    def save_profiles(self, loop: str, lessons: Sequence[LoopProfile]) -> None:
        with self._transaction():
            row = loop, _LOOP_SETTING, json.dumps(lessons, default=vars)
            self._database.execute("REPLACE INTO models VALUES (?, ?, ?)", row)

    def load_parked(self) -> list[Parked]:
        with self._transaction():
            return list(map(Parked._make, self._database.execute("SELECT * FROM parked")))

    def save_parked(self, service: str, rows: Sequence[Parked]) -> None:
        with self._transaction():
            # This record is all that would bring a node back, so it must outlast a power cut.
            self._database.execute("PRAGMA synchronous = FULL")
            self._database.execute("DELETE FROM parked WHERE service = ?", (service,))
            self._database.executemany("INSERT INTO parked VALUES (?, ?, ?, ?)", rows)
        with self._transaction():
            self._database.execute("PRAGMA synchronous = NORMAL")

    def _load_table(self, key: TableKey, table: QTable) -> None:
        with self._transaction():
            for state, q, epsilon, visits, origin, probes in self._database.execute(
                "SELECT state, q, epsilon, visits, origin, probes FROM q_rows"
                " WHERE owner = ? AND setting = ?",
                (key.owner, key.setting),
            ):
                measured = [(action, value) for action, value in json.loads(probes)]
                table.rows[state] = Row(json.loads(q), epsilon, visits, origin, measured)
                if len(table.rows[state].q) != table.actions:
                    raise ValueError(f"state {state} does not have {table.actions} values")

    def save_interval(
        self, labels: Mapping[str, object], interval: Interval, key: TableKey, policy: Policy
    ) -> None:
        """Store an interval and what it taught, both or neither. `labels` are its other columns."""
        table, memory = policy.table, policy.memory()
        values = {**labels, **vars(interval)}
        rows = [
            (key.owner, key.setting, state, json.dumps(row.q), row.epsilon, row.visits, row.origin,
             json.dumps(row.probes))
            for state, row in (table.edited() if table else {}).items()
        ]  # fmt: skip
        with self._transaction():
            self._database.execute(
                f"INSERT INTO intervals ({', '.join(values)}) VALUES (:{', :'.join(values)})",
                values,
            )
            self._database.executemany("REPLACE INTO q_rows VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)
            if memory:
                row = key.owner, key.setting, json.dumps(memory)
                self._database.execute("REPLACE INTO models VALUES (?, ?, ?)", row)
        if table:
            table.mark_stored()

    def prune(self, keep: int) -> bool:
        """One step in deleting all but each service's newest `keep` intervals. False at the end.

        By count and not by age, so that a wrong clock cannot wipe the history.
        """
        with self._transaction():
            sql = "SELECT min(service) FROM intervals WHERE service > ?"
            (service,) = self._database.execute(sql, (self._pruned_service,)).fetchone()
            values = {"service": service, "keep": keep, "most": PRUNE_BATCH}
            if service is None or self._database.execute(_PRUNE, values).rowcount < PRUNE_BATCH:
                self._pruned_service = service or ""
        return service is not None

    def count_intervals(
        self, service: str, policy: str, target_ms: float, watching: bool
    ) -> tuple[int, int, int]:
        """The intervals that were run so, those with a latency, and those that met the target."""
        with self._transaction():
            counts: tuple[int, int, int] = self._database.execute(
                "SELECT count(*), count(latency_ms), coalesce(sum(latency_ms <= target_ms), 0)"
                " FROM intervals WHERE service = ? AND policy = ? AND target_ms = ?"
                " AND (asked_khz IS NULL) = ?",
                (service, policy, target_ms, watching),
            ).fetchone()
        return counts

    def load_ledger(self) -> EnergyLedger:
        with self._transaction():
            sql = "SELECT node, run, basis, energy_j FROM energy ORDER BY rowid"
            return EnergyLedger(map(LedgerEntry._make, self._database.execute(sql)))

    def save_ledger(self, ledger: EnergyLedger) -> None:
        if not ledger.unsaved():
            return
        with self._transaction():
            self._database.executemany("REPLACE INTO energy VALUES (?, ?, ?, ?)", ledger.unsaved())
        ledger.mark_saved()

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        try:
            with self._database:
                yield
        except (sqlite3.Error, ValueError, TypeError) as error:
            raise StoreError(f"{self._path}: {error}; check the file and its disk") from None


def check_path(path: Path) -> None:
    if not path.parent.is_dir():
        raise InputError(f"{path}: its folder does not exist; create it, or change `state`")
    if path.is_dir():
        raise InputError(f"{path} is a folder, and `state` must name a file")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a device or a pipe, and `state` must name a file")


@contextlib.contextmanager
def open_store(path: Path) -> Iterator[Store]:
    """Open or create the state file. A damaged, foreign or newer one is refused, untouched."""
    check_path(path)
    taken = f"another controller is using {path}; stop it, or change `state`"
    with (
        exclusive_lock(path.with_name(f"{path.name}.lock"), taken),
        contextlib.ExitStack() as stack,
    ):
        with _explained(path):
            # Judged by a reader: merely closing a writer would move the log into the file.
            is_new = not path.exists() or _is_blank(path)
            # A short wait: whoever else holds the write lock must not stall the leases.
            database = stack.enter_context(contextlib.closing(sqlite3.connect(path, timeout=0.2)))
            # A commit then survives SIGKILL without waiting for the disk. A power cut may lose the
            # last few, but leaves the file whole.
            database.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                f" PRAGMA journal_size_limit = {_LOG_BYTES};"
            )
            if is_new:
                database.executescript(_SCHEMA)
        yield Store(database, path)


@contextlib.contextmanager
def read_state(path: Path) -> Iterator[sqlite3.Connection]:
    """Read a state file, which a controller may be using. Damage is found as it is met."""
    if not path.is_file():
        raise InputError(f"{path}: no such file; give the controller's `state` file")
    with _explained(path), contextlib.closing(_reader(path)) as database:
        _check_kind(database, path)
        yield database


def _log_of(path: Path) -> Path:
    return Path(f"{path.resolve()}-wal")


def _reader(path: Path) -> sqlite3.Connection:
    # Without a log there is no writer. `immutable` then needs no right to write in the folder.
    how = "mode=ro" if _log_of(path).exists() else "mode=ro&immutable=1"
    if not path.stat().st_size and _log_of(path).exists() and _log_of(path).stat().st_size:
        # SQLite would delete the log, which is all that is left.
        raise _unusable(path, "is damaged: it is empty, and its log is not")
    return sqlite3.connect(f"{path.resolve().as_uri()}?{how}", uri=True)


def _is_blank(path: Path) -> bool:
    """Whether nothing was ever stored in it. Raises unless it is that, or a sound state file."""
    with contextlib.closing(_reader(path)) as database:
        marks = (_pragma(database, name) for name in ("application_id", "user_version"))
        is_blank = not (_columns(database) or any(marks))
        if not is_blank:
            _check_kind(database, path)
        # SQLite reads the missing end of a page as zeros.
        if path.stat().st_size % _pragma(database, "page_size") and not _log_of(path).exists():
            raise _unusable(path, "is damaged or not a state file (it ends within a page)")
        if not is_blank and (
            _pragma(database, "integrity_check(1)") != "ok"
            or database.execute(_BAD_ENERGY).fetchone()
        ):
            raise _unusable(path, "is damaged")
    return is_blank


def _check_kind(database: sqlite3.Connection, path: Path) -> None:
    if _pragma(database, "application_id") != APPLICATION_ID:
        raise _unusable(path, "is another program's database")
    if (version := _pragma(database, "user_version")) != SCHEMA_VERSION:
        raise InputError(
            f"{path} has schema version {version} and this joulepace reads {SCHEMA_VERSION}; "
            "upgrade joulepace, or change `state`"
        )
    with contextlib.closing(sqlite3.connect(":memory:")) as pattern:
        pattern.executescript(_SCHEMA)
        found = _columns(database)
        for table, columns in _columns(pattern).items():
            if found.get(table) != columns:
                raise _unusable(path, f"is damaged (its table {table} is missing or altered)")


def _pragma(database: sqlite3.Connection, name: str) -> Any:
    return database.execute(f"PRAGMA {name}").fetchone()[0]


def _columns(database: sqlite3.Connection) -> dict[str, list[Any]]:
    tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
    sql = "SELECT name, type, pk FROM pragma_table_info(?)"
    return {table: database.execute(sql, (table,)).fetchall() for (table,) in tables}


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        # Text that is not UTF-8 has no code. The low byte is the kind of error.
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
            raise _unusable(path, f"is damaged or not a state file ({as_text(error)})") from None
        raise StoreError(f"{path}: {error}; check its permissions and its disk") from None


def _unusable(path: Path, why: str) -> InputError:
    return InputError(f"{path} {why}; restore a backup, or move it away to start afresh")
