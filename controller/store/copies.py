"""Writes a complete and durable copy of a state file, which may be in use."""

import contextlib
import os
import sqlite3
import stat
from pathlib import Path

from joulepace.common.files import sync_to_disk


def write_copy(reader: sqlite3.Connection, destination: Path, original: os.stat_result) -> None:
    """Copy a database into a new file, which gets the owner and the mode of `original`."""
    destination.touch(mode=0o600, exist_ok=False)
    with contextlib.closing(sqlite3.connect(destination)) as copy:
        # An unfinished copy is thrown away, so it needs no journal.
        copy.execute("PRAGMA journal_mode = OFF")
        # Unlike a copy of the file's bytes, this includes what is still in the write-ahead log.
        reader.backup(copy)
    # Only root may give a file away, and some file systems have neither owners nor modes.
    with contextlib.suppress(PermissionError):
        os.chown(destination, -1, original.st_gid)
        os.chown(destination, original.st_uid, -1)
    with contextlib.suppress(PermissionError):
        destination.chmod(stat.S_IMODE(original.st_mode))
    sync_to_disk(destination)
