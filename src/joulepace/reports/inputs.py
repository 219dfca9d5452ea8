"""Tells by its content what a SOURCE is, and reads it."""

import json
import re
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from joulepace.common.errors import InputError
from joulepace.common.files import read_text
from joulepace.common.schema import FieldError, parse
from joulepace.pool import history as recorder
from joulepace.pool import profile_store as notebook
from joulepace.qtm import result
from joulepace.qtm.space import require_memory
from joulepace.reports import formats
from joulepace.reports.packet_samples import thin
from joulepace.reports.state_file import State, summarise_state

MAX_JSON_BYTES = 64 << 20
# No figure of ours comes near it, and a plot's arithmetic would overflow not far above.
MAX_FIGURE = 1e30

_KINDS: dict[str, Any] = {
    "simulate": formats.Simulation,
    "testbed": formats.Testbed,
    "demo": formats.Demo,
    "qtm": formats.Qtm,
}
_EXPECTED = (
    "give a controller's or a pool's `state` file, the --json output of simulate, testbed, demo "
    "or qtm, a file from qtm --out, or one from pool.save_stats()"
)

Content = (
    State
    | formats.Simulation
    | formats.Testbed
    | formats.Demo
    | formats.Wave
    | formats.Loops
    | formats.Lessons
)


@dataclass(frozen=True)
class Source:
    name: str
    kind: str
    content: Content


def read_source(path: Path, name: str) -> Source:
    head = b""
    # A pipe can be read only once, and only JSON comes that way.
    if path.is_file():
        try:
            with path.open("rb") as file:
                head = file.read(16)
        except OSError as error:
            raise InputError(f"{path}: cannot be read: {error.strerror}") from None
    if head == b"SQLite format 3\0":
        return Source(name, "controller-state", summarise_state(path))
    if head.startswith(b"PK"):
        return Source(name, "qtm-out", _read_arrays(path))
    if b"\0\0" in head:
        raise InputError(f"{path}: nothing that a report is made from; {_EXPECTED}")
    return from_json(read_text(path, MAX_JSON_BYTES), name)


def from_json(text: str, name: str) -> Source:
    if not text.strip():
        raise InputError(f"{name}: empty; {_EXPECTED}")
    try:
        data = json.loads(text, parse_float=_real, parse_int=_whole)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name}: {_why_not_json(text, error)}") from None
    if not (isinstance(data, dict) and "format" in data):
        raise InputError(f"{name}: nothing that a report is made from; {_EXPECTED}")
    cls: Any
    kind = data.get("kind")
    if kind is None and isinstance(data.get("loops"), dict):
        kind, cls, version = "pool-state", formats.Lessons, notebook.FORMAT
    elif kind == "loops":
        cls, version = formats.Loops, recorder.FORMAT
    else:
        cls, version = _KINDS.get(str(kind)), formats.FORMAT
    _check_version(name, data["format"], version)
    if not cls:
        raise InputError(f"{name}: nothing that a report is made from; {_EXPECTED}")
    try:
        source = Source(name, str(kind), parse(cls, data, ignore_unknown=True))
    except FieldError as error:
        raise InputError(f"{name}: damaged: {error}") from None
    if isinstance(source.content, formats.Loops | formats.Lessons) and not source.content.loops:
        raise InputError(f"{name}: holds no loop; run one before the file is saved")
    return source


def _real(text: str) -> float:
    if abs(value := float(text)) > MAX_FIGURE:
        raise ValueError(f"{text[:30]} is too large")
    return value


def _whole(text: str) -> int:
    _real(text)
    return int(text)


def _why_not_json(text: str, error: Exception) -> str:
    if text.lstrip().startswith("{"):
        return f"damaged or cut short ({error}); save the output again, one run to a file"
    if re.search(r'^\{\n  "format"', text, re.MULTILINE):
        return "has other text before its JSON; save standard output alone, without 2>&1"
    if re.search(r"^\[\[service\]\]|^(listen|state) *=", text, re.MULTILINE):
        return "a controller's configuration; give the file that its `state` names (state.db)"
    return f"nothing that a report is made from; {_EXPECTED}"


def _check_version(name: object, found: object, version: int) -> None:
    if not isinstance(found, int | float) or not found >= 1:
        raise InputError(f"{name}: damaged, or not written by joulepace; {_EXPECTED}")
    if found != version:
        raise InputError(
            f"{name}: has format {found:g} and this joulepace reads {version}; upgrade joulepace"
        )


def _read_arrays(path: Path) -> formats.Wave:
    try:
        with np.load(path) as saved, np.errstate(all="ignore"):
            unpacked_bytes = sum(each.file_size for each in saved.zip.infolist())
            require_memory(f"{path}", unpacked_bytes, "make the report on a larger one")
            if "format" not in saved:
                raise InputError(f"{path}: not from joulepace qtm --out; {_EXPECTED}")
            _check_version(path, saved["format"].item(), result.FORMAT)
            if "case" in saved:
                raise InputError(f"{path}: a checkpoint; run its case with --out, and give that")
            return _wave({name: np.asarray(saved[name], dtype=float) for name in saved})
    except InputError as error:
        if not isinstance(error, FieldError):
            raise
        problem: object = error
    except KeyError as error:
        problem = f"it has no {error}"
    except (
        *(ValueError, TypeError, EOFError, OSError, MemoryError, RuntimeError),
        *(zipfile.BadZipFile, zlib.error),
    ) as error:
        problem = error
    raise InputError(f"{path}: damaged or cut short ({problem}); save the run again")


def _wave(arrays: dict[str, Any]) -> formats.Wave:
    x, density, probability = arrays["x"], arrays["density"], arrays["probability"]
    paths, times = arrays.get("trajectories"), arrays.get("trajectory_times")
    fits = x.size and x.shape[1:] in ((), (2,)) and density.shape == probability.shape == (len(x),)
    if paths is not None:
        fits = fits and len(paths) and paths.shape == (*arrays["trajectory_times"].shape, *x.shape)
    if not fits:
        raise ValueError("the shapes of its arrays do not fit")
    packet = thin(arrays["time"].item(), x, density, paths, times)
    figures = result.packet_statistics(x, probability, None)
    told = {"particles": len(x), "steps": arrays["steps"].item(), **figures, "packet": vars(packet)}
    return parse(formats.Wave, told)
