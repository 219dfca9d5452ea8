"""Where named loops keep their lessons between runs."""

import logging
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from joulepace.common.errors import InputError, JoulepaceError
from joulepace.common.files import load_record, save_record
from joulepace.learning.profiles import LoopProfile, merge
from joulepace.pool.scheduling.autotuner import Autotuner

log = logging.getLogger(__name__)

FORMAT = 1
SAVE_EVERY_S = 30.0
MAX_BYTES = 256 << 20


class ProfileStore(Protocol):
    def read(self, loop: str) -> Sequence[LoopProfile]: ...

    def write(self, learned: Mapping[str, Sequence[LoopProfile]], is_last: bool) -> None: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class _Contents:
    loops: dict[str, tuple[LoopProfile, ...]]


class FileProfileStore:
    """Programs may share one file: each keeps what the others have written."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).absolute()
        if not (self._path.parent.is_dir() and os.access(self._path.parent, os.W_OK)):
            raise InputError(f"state: {self._path.parent} is not a folder that you can write to")
        self._load()

    def read(self, loop: str) -> Sequence[LoopProfile]:
        return self._load().get(loop, ())

    def write(self, learned: Mapping[str, Sequence[LoopProfile]], is_last: bool) -> None:
        loops = self._load()
        loops |= {name: tuple(merge(loops.get(name, ()), new)) for name, new in learned.items()}
        save_record(self._path, _Contents(loops), FORMAT, MAX_BYTES)

    def close(self) -> None:
        """Nothing stays open."""

    def _load(self) -> dict[str, tuple[LoopProfile, ...]]:
        # An empty file is a new one, as from `mktemp`.
        if not (self._path.exists() and self._path.stat().st_size):
            return {}
        return load_record(self._path, _Contents, FORMAT, MAX_BYTES).loops


class Pupil(Protocol):
    recalled: Sequence[LoopProfile]

    def lessons(self) -> list[LoopProfile]: ...


class ProfileSaver:
    """Starts a pool's named loops from a notebook, and writes their lessons back."""

    def __init__(self, notebook: ProfileStore | None) -> None:
        self._notebook = notebook
        self._loops: dict[str, Autotuner] = {}
        self._due_s = time.monotonic() + SAVE_EVERY_S
        self._pilot: tuple[str, Pupil] | None = None

    def enrol_pilot(self, name: str, pilot: Pupil) -> None:
        """What it learns about the whole program is kept under the first name that it is given."""
        if self._notebook and not self._pilot:
            pilot.recalled, self._pilot = self._notebook.read(name), (name, pilot)

    def enrol(self, name: str, scheduler: Autotuner) -> None:
        if not (self._notebook and scheduler.learns):
            return
        # Of two loops with one name, the later carries on from the earlier.
        if name in self._loops:
            self._save()
        scheduler.recalled = self._notebook.read(name)
        self._loops[name] = scheduler

    def on_time(self, now_s: float) -> None:
        if now_s >= self._due_s:
            self._due_s = now_s + SAVE_EVERY_S
            self._save()

    def close(self) -> None:
        if self._notebook:
            self._save(is_last=True)
            self._notebook.close()

    def _save(self, is_last: bool = False) -> None:
        learned = {
            name: lessons for name, each in self._loops.items() if (lessons := each.lessons())
        }
        if self._pilot and (lessons := self._pilot[1].lessons()):
            name = self._pilot[0]
            learned[name] = merge(learned.get(name, ()), lessons)
        if self._notebook and learned:
            try:
                self._notebook.write(learned, is_last)
            except (JoulepaceError, OSError) as error:
                # The program's results matter more.
                log.warning("what the loops have learned was not saved: %s", error)
