"""Reads and writes of single kernel attributes, which may also be ordinary files."""

import errno
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

# No attribute needs more digits, and these fit 64 bits.
_NUMBER = re.compile(r"-?[0-9]{1,18}")


class HardwareError(OSError):
    """The hardware refused something. The message says what to do."""


class Problem(NamedTuple):
    what: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.what}; {self.remedy}"


def may(path: Path, mode: int) -> bool:
    return os.access(path, mode, effective_ids=True)


def cpu_list(cpus: Iterable[int]) -> str:
    """As the kernel writes them: 0-3,6."""
    runs: list[list[int]] = []
    for cpu in sorted(cpus):
        if runs and runs[-1][-1] == cpu - 1:
            runs[-1][1:] = [cpu]
        else:
            runs.append([cpu])
    return ",".join("-".join(map(str, run)) for run in runs)


def read_text(path: Path) -> str | None:
    """None if it cannot be read: sensors fail, and an offline cluster answers EBUSY."""
    try:
        return path.read_text(errors="replace").strip(" \t\r\n\0")
    except OSError:
        return None


def read_int(path: Path) -> int | None:
    """None also for `<unknown>`, `<unsupported>` and a file caught while it is being written."""
    return _number(read_text(path) or "")


def read_ints(path: Path) -> list[int]:
    """Its words that are numbers, 0 or more."""
    numbers = map(_number, (read_text(path) or "").split())
    return [each for each in numbers if each is not None and each >= 0]


def read_positive(path: Path) -> int | None:
    value = read_int(path)
    return value if value and value > 0 else None


def _number(text: str) -> int | None:
    """As the kernel prints one. `int` would also take underscores, other scripts and any size."""
    return int(text) if _NUMBER.fullmatch(text) else None


def write(path: Path, value: object) -> None:
    # Unbuffered, or the kernel's verdict would only come on close; and never creating a file.
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_TRUNC)
        try:
            os.write(descriptor, f"{value}\n".encode())
        finally:
            os.close(descriptor)
    except OSError as error:
        denied = error.errno in (errno.EACCES, errno.EPERM)
        advice = "; run as root, or let this user write that file" if denied else ""
        raise HardwareError(f"cannot write {value} to {path}: {error.strerror}{advice}") from None
