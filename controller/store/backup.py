"""Saves a backup of a state file, while a controller may be using it."""

import contextlib
import os
import sqlite3
from pathlib import Path

from joulepace.common.errors import InputError
from joulepace.common.files import sync_to_disk
from joulepace.controller.store import connections, copies, schema
from joulepace.controller.store.errors import StoreError, explain_errors
from joulepace.controller.store.migrations import CURRENT_FORMAT


def save_backup(path: Path, destination: Path) -> None:
    """Copy the state file, in its own version, to `destination`.

    An earlier backup there is replaced, but only by a complete copy of a sound file.
    """
    connections.require_file(path)
    _check_destination(path, destination)
    partial = destination.with_name(f".{destination.name}.{os.urandom(4).hex()}")
    with explain_errors(path), contextlib.closing(connections.connect_read_only(path)) as reader:
        connections.checked_version(reader, path, CURRENT_FORMAT)
        connections.inspect(path, CURRENT_FORMAT)
        try:
            copies.write_copy(reader, partial, path.stat())
            partial.replace(destination)
            sync_to_disk(destination.parent)
        except (OSError, sqlite3.OperationalError) as error:
            raise StoreError(
                f"{destination} was not written ({error}); check its folder and its disk"
            ) from None
        finally:
            partial.unlink(missing_ok=True)


def _check_destination(path: Path, destination: Path) -> None:
    """Raise `InputError` if a backup at `destination` would replace anything but another one."""
    own_files = {Path(f"{path.resolve()}{end}") for end in ("", "-wal", "-shm", ".lock")}
    if destination.resolve() in own_files:
        why = "is the state file itself, or belongs to it"
    elif connections.log_path_of(destination).exists():
        why = "is open in another program, or was when that crashed"
    elif Path(f"{destination}.lock").exists():
        why = "is a controller's own state file"
    elif destination.exists() and not _is_replaceable(destination):
        why = "exists, and is not an earlier backup"
    else:
        return
    raise InputError(f"{destination} {why}; give the backup another name")


def _is_replaceable(path: Path) -> bool:
    """Return whether a file is a state file, or is empty, as one from `mktemp` is."""
    if not path.is_file():
        return False
    if not path.stat().st_size:
        return True
    try:
        with contextlib.closing(connections.connect_read_only(path)) as database:
            return bool(schema.read_pragma(database, "application_id") == schema.APPLICATION_ID)
    except sqlite3.Error:
        return False
