"""These errors tell the user what is wrong with a state file, and what to do about it."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from joulepace.common.errors import InputError, JoulepaceError
from joulepace.common.schema import as_text


class StoreError(JoulepaceError):
    """The state file cannot be read or written just now."""


def unusable_file(path: Path, why: str) -> InputError:
    """Return the error for a file that no retry will help. `why` follows the file's name."""
    return InputError(f"{path} {why}; restore a backup, or move it away to start afresh")


@contextlib.contextmanager
def explain_errors(path: Path) -> Iterator[None]:
    """Turn SQLite's errors into an `InputError` for damage, and otherwise a `StoreError`."""
    try:
        yield
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        # The error for text that is not UTF-8 has no code. A code's low byte is its kind.
        code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
            why = f"is damaged or not a state file ({as_text(error)})"
            raise unusable_file(path, why) from None
        raise StoreError(f"{path}: {error}; check its permissions and its disk") from None
