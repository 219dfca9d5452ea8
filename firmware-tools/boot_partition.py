"""Loads and saves `config.ini`, and checks the other files on the boot partition that it needs."""

import difflib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from joulepace.common.errors import InputError
from joulepace.common.files import replace_file
from joulepace.firmware_tools.config_ini import ConfigIni

BOOT_SCRIPT_MAGIC = b"odroidxu-uboot-config"
MAX_BYTES = 1 << 16


def load(path: Path) -> ConfigIni:
    """Read a `config.ini`. An error names the file."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InputError(f"too large for a config.ini, whose limit is {MAX_BYTES >> 10} KiB")
        return ConfigIni(data)
    except OSError as error:
        raise InputError(
            f"{path}: cannot be read: {error.strerror}; "
            "Hardkernel's images keep config.ini on the boot partition, at /media/boot"
        ) from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def warnings(path: Path, config: ConfigIni) -> Iterator[str]:
    """Yield the mistakes that U-Boot would pass over in silence."""
    yield from config.warnings()
    script = path.with_name("boot.ini")
    if script.is_file():
        text = script.read_bytes().lower()
        if not text.startswith(BOOT_SCRIPT_MAGIC):
            magic = BOOT_SCRIPT_MAGIC.decode().upper()
            yield f"an XU3 or XU4 will not run {script}: its very first bytes must be {magic}"
        if b"config.ini" not in text:
            yield f"{script} never loads config.ini, so these settings do nothing"
    folder = path.with_name("overlays")
    # With neither, this is a copy of the file and not the partition.
    if script.is_file() or folder.is_dir():
        for name in config.overlays:
            if not (folder / f"{name}.dtbo").is_file():
                yield f"{folder / name}.dtbo is missing, so that overlay will be skipped"


def diff(path: Path, before: bytes, after: bytes) -> str:
    """Return an edit as a unified diff."""
    old, new = (data.decode(errors="replace").splitlines() for data in (before, after))
    return "\n".join(difflib.unified_diff(old, new, str(path), str(path), n=2, lineterm=""))


def save(path: Path, before: bytes, after: bytes) -> Path:
    """Write the edited file, and return the path of a new backup of the old one."""
    path = path.resolve()
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"{path.parent} is not writable; run as root, and mount it for writing")
    mode = path.stat().st_mode & 0o777
    names = (path.with_name(f"{path.name}.bak{number}") for number in itertools.count(1))
    backup = next(name for name in names if not os.path.lexists(name))
    replace_file(backup, lambda file: file.write(before), mode)
    replace_file(path, lambda file: file.write(after), mode)
    return backup
