"""Keeps the profiles of named loops, which hold what they have learned, between runs."""

import contextlib
import fcntl
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from joulepace.common.errors import JoulepaceError
from joulepace.common.files import check_writable_folder, load_record, save_record
from joulepace.learning.profiles import LoopProfile, ProfileStore, merge
from joulepace.pool.scheduling._observer import CallRecord, LoopObserver

log = logging.getLogger(__name__)

FORMAT = 1
SAVE_EVERY_S = 30.0
MAX_BYTES = 256 << 20
LOCK_WAIT_S = 10.0


@dataclass(frozen=True)
class _Contents:
    loops: dict[str, tuple[LoopProfile, ...]]


class FileProfileStore(ProfileStore):
    """Keeps profiles in a JSON file. Programs may share one, since each keeps the others' loops."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).absolute()
        check_writable_folder(self._path.parent, "state")
        self._loops: dict[str, tuple[LoopProfile, ...]] = {}
        self._version: object = None
        # A damaged file is refused now, and not after the work is done.
        self._load()

    def is_at(self, real_path: Path) -> bool:
        """Tell whether a path, with its links resolved, is that of this store's file."""
        return real_path == Path(os.path.realpath(self._path))

    def read(self, loop: str) -> Sequence[LoopProfile]:
        return self._load().get(loop, ())

    def write(self, learned: Mapping[str, Sequence[LoopProfile]], is_last: bool) -> None:
        with _locked(self._path.parent):
            known = self._load()
            merged = {name: tuple(merge(known.get(name, ()), new)) for name, new in learned.items()}
            save_record(self._path, _Contents(known | merged), FORMAT, MAX_BYTES)

    def _load(self) -> dict[str, tuple[LoopProfile, ...]]:
        """Return the file's profiles. Checking them is slow, so that is done once for each text."""
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return {}
        version = status.st_ino, status.st_size, status.st_mtime_ns
        # An empty file is a new one, as from `mktemp`.
        if not status.st_size:
            return {}
        if version != self._version:
            self._loops = load_record(self._path, _Contents, FORMAT, MAX_BYTES).loops
            self._version = version
        return self._loops


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keep other programs from saving meanwhile. The file is replaced, so its folder is locked."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        deadline_s = time.monotonic() + LOCK_WAIT_S
        # Some network disks have no locks, and another program may hold this one for good.
        with contextlib.suppress(OSError):
            while not _try_to_lock(descriptor) and time.monotonic() < deadline_s:
                time.sleep(0.01)
        yield
    finally:
        os.close(descriptor)


def _try_to_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class ProfileSource(Protocol):
    """Something that learns, and can say what it has learned."""

    def profiles(self) -> list[LoopProfile]: ...


class ProgramLearner(ProfileSource, Protocol):
    """Something that learns about the whole program, and so exists before any loop has a name."""

    def recall(self, saved: Sequence[LoopProfile]) -> None: ...


class ProfileSaver(LoopObserver):
    """Loads the profiles of a pool's named loops, and saves them now and then and at the end."""

    def __init__(self, store: ProfileStore, clock: Callable[[], float]) -> None:
        self._store = store
        self._clock = clock
        self._save_due_s = clock() + SAVE_EVERY_S
        self._loops: dict[str, ProfileSource] = {}
        self._program: tuple[str, ProgramLearner] | None = None

    def load(self, name: str) -> Sequence[LoopProfile]:
        """Return what is known about the loop with this name."""
        # Of two loops with one name, the later carries on from the earlier.
        if name in self._loops:
            self._save()
        return self._store.read(name)

    def track_loop(self, name: str, source: ProfileSource) -> None:
        """Save the profiles of a loop under its name from now on."""
        self._loops[name] = source

    def track_program(self, name: str, learner: ProgramLearner) -> None:
        """Load and save what is learned about the whole program under the first name given."""
        if self._program is None:
            learner.recall(self._store.read(name))
            self._program = name, learner

    def on_call_ended(self, call: CallRecord) -> None:
        now_s = self._clock()
        if now_s >= self._save_due_s:
            self._save_due_s = now_s + SAVE_EVERY_S
            self._save()

    def close(self) -> None:
        """Save for the last time, and close the store."""
        self._save(is_last=True)
        self._store.close()

    def _save(self, is_last: bool = False) -> None:
        sources: list[tuple[str, ProfileSource]] = list(self._loops.items())
        if self._program:
            sources.append(self._program)
        learned: dict[str, list[LoopProfile]] = {}
        for name, source in sources:
            if profiles := source.profiles():
                learned[name] = merge(learned.get(name, ()), profiles)
        if not learned:
            return
        try:
            self._store.write(learned, is_last)
        except (JoulepaceError, OSError) as error:
            # The program's results matter more, so it goes on.
            log.warning("what the loops have learned was not saved: %s", error)
