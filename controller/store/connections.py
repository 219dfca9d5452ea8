"""Opens a state file for writing or for reading, and refuses one that is unfit.

A damaged, foreign or newer file is refused untouched. An older one goes to `migrations`.
"""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from joulepace.common.errors import InputError
from joulepace.controller.store import migrations, schema
from joulepace.controller.store.errors import explain_errors, unusable_file
from joulepace.controller.store.migrations import StateFormat

# The wait is short, because whoever else holds the write lock must not stall the leases.
WRITE_LOCK_TIMEOUT_S = 0.2
# The write-ahead log is cut back to this size after a slow reader has made it grow.
MAX_LOG_BYTES = 8 << 20


@contextlib.contextmanager
def write_state(
    path: Path, state_format: StateFormat | None = None
) -> Iterator[sqlite3.Connection]:
    """Open a state file for writing, creating or upgrading it first. The caller holds its lock."""
    state_format = state_format or migrations.CURRENT_FORMAT
    with contextlib.ExitStack() as stack:
        with explain_errors(path):
            version = inspect(path, state_format)
            database = sqlite3.connect(path, timeout=WRITE_LOCK_TIMEOUT_S)
            stack.callback(database.close)
            database.executescript(
                f"PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = {MAX_LOG_BYTES};"
            )
            if version is not None and version < state_format.version:
                with contextlib.closing(connect_read_only(path)) as reader:
                    migrations.upgrade_in_place(database, reader, path, state_format)
            # A commit then survives SIGKILL without waiting for the disk. A power cut may lose the
            # last few, but leaves the file whole.
            database.execute("PRAGMA synchronous = NORMAL")
            if version is None:
                schema.create_tables(database, state_format.tables, state_format.version)
        yield database


class StateReader:
    """A reader connects to a state file as often as needed, and never changes the file.

    A controller may be using the file meanwhile. An older file is read through an upgraded
    temporary copy, which is made once and kept until `close`.
    """

    def __init__(self, path: Path, state_format: StateFormat | None = None) -> None:
        self._path = path
        self._format = state_format or migrations.CURRENT_FORMAT
        self._upgraded: sqlite3.Connection | None = None

    @contextlib.contextmanager
    def connect(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection to tables of the present format. Damage is reported as it is met."""
        path = self._path
        require_file(path)
        with explain_errors(path):
            if self._upgraded is None:
                with contextlib.closing(connect_read_only(path)) as database:
                    if checked_version(database, path, self._format) == self._format.version:
                        yield database
                        return
                    self._upgraded = migrations.upgraded_copy(database, path, self._format)
            yield self._upgraded

    def close(self) -> None:
        if self._upgraded is not None:
            self._upgraded.close()


@contextlib.contextmanager
def read_state(path: Path, state_format: StateFormat | None = None) -> Iterator[sqlite3.Connection]:
    """Connect once to a state file, as `StateReader` does."""
    with (
        contextlib.closing(StateReader(path, state_format)) as reader,
        reader.connect() as database,
    ):
        yield database


def require_file(path: Path) -> None:
    """Raise `InputError` unless there is a file where the user says that the state file is."""
    if not path.is_file():
        raise InputError(f"{path}: no such file; give the controller's `state` file")


def log_path_of(path: Path) -> Path:
    """Return where a state file's write-ahead log is, while it is in use or after a crash."""
    return Path(f"{path.resolve()}-wal")


def connect_read_only(path: Path) -> sqlite3.Connection:
    """Connect to a file as it is, without a check or an upgrade."""
    log_path = log_path_of(path)
    if not path.stat().st_size and log_path.exists() and log_path.stat().st_size:
        # SQLite would delete the log, which is all that is left.
        raise unusable_file(path, "is damaged: it is empty, and its log is not")
    # Without a log there is no writer. `immutable` then needs no right to write in the folder.
    options = "mode=ro" if log_path.exists() else "mode=ro&immutable=1"
    return sqlite3.connect(f"{path.resolve().as_uri()}?{options}", uri=True)


def inspect(path: Path, state_format: StateFormat) -> int | None:
    """Check a whole file and return its version, or None if nothing was ever stored in it.

    It connects read-only, because merely closing a writer would move the log into the file.
    """
    if not path.exists():
        return None
    with contextlib.closing(connect_read_only(path)) as database:
        version = None if _is_blank(database) else checked_version(database, path, state_format)
        # SQLite reads the missing end of a page as zeros.
        page_bytes = schema.read_pragma(database, "page_size")
        if path.stat().st_size % page_bytes and not log_path_of(path).exists():
            raise unusable_file(path, "is damaged or not a state file (it ends within a page)")
        if version is not None and schema.read_pragma(database, "integrity_check(1)") != "ok":
            raise unusable_file(path, "is damaged")
        if version is not None and schema.has_bad_energy(database):
            raise unusable_file(path, "is damaged")
    return version


def _is_blank(database: sqlite3.Connection) -> bool:
    return not (
        schema.columns_by_table(database)
        or schema.read_pragma(database, "application_id")
        or schema.read_pragma(database, "user_version")
    )


def checked_version(database: sqlite3.Connection, path: Path, state_format: StateFormat) -> int:
    """Return the file's version, or raise unless it is a state file fit to use or upgrade."""
    if schema.read_pragma(database, "application_id") != schema.APPLICATION_ID:
        raise unusable_file(path, "is another program's database")
    version: int = schema.read_pragma(database, "user_version")
    if version > state_format.version:
        raise InputError(
            f"{path} has schema version {version} and this joulepace reads "
            f"{state_format.version}; upgrade joulepace, or change `state`"
        )
    if version < migrations.FIRST_VERSION:
        raise unusable_file(path, f"is damaged (there is no schema version {version})")
    if table := schema.find_altered_table(database, state_format.tables_of(version)):
        raise unusable_file(path, f"is damaged (its table {table} is missing or altered)")
    return version
