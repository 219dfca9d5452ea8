"""Where a report may be written. It is checked first, so that no work and no file is lost."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from joulepace.common.errors import InputError

# SQLite's and the controller's own files beside a state file.
_COMPANIONS = ("", "-wal", "-shm", "-journal", ".lock")


def check_output(path: Path, sources: Sequence[Path] = ()) -> None:
    real = Path(os.path.realpath(path))
    for source in sources:
        if any(str(real) == os.path.realpath(source) + each for each in _COMPANIONS):
            raise InputError(f"-o: {path} would overwrite the SOURCE {source}; choose another name")
    if not (real.parent.is_dir() and os.access(real.parent, os.W_OK)):
        raise InputError(f"-o: {real.parent} is not a folder that you can write to")
    if os.path.lexists(real) and not _is_page(real):
        raise InputError(f"-o: {path} exists and is no HTML file; choose another name")


def _is_page(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        head = file.read(200)
    # An empty file is a new one, as from `mktemp`.
    return (
        not head
        or path.suffix.lower() in (".html", ".htm")
        or bool(re.match(rb"<!DOCTYPE html", head))
    )
