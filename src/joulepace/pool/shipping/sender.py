"""Sees that each worker has what a call of one loop needs, and gets it only once."""

import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from joulepace.common.errors import InputError
from joulepace.pool.backends.base import Backend, Worker
from joulepace.pool.scheduling.cutter import Chunk
from joulepace.pool.shipping.change_detector import ChangeDetector, UnwatchableError
from joulepace.pool.shipping.constants import Constants, cannot_travel
from joulepace.worker import _results as rows
from joulepace.worker._packets import NO_PAYLOAD, Payload
from joulepace.worker.chunk_messages import ChunkTask
from joulepace.worker.environment import Watcher
from joulepace.worker.messages import (
    PYTHON,
    DropConstant,
    EndCall,
    Environment,
    Items,
    ModuleGlobals,
    StoreConstant,
    UserModules,
)
from joulepace.worker.payloads import pickled as pickles
from joulepace.worker.payloads import safe as data

# Smaller arguments stay with a worker until the next call, which spares waking it.
KEPT_BYTES = 1 << 20

_SAME_NUMBERS = (
    "a random generator travels with a loop, so each worker draws the same numbers from a copy, "
    "in every call; make one inside the body, as np.random.default_rng([seed, step, index])"
)

_LOCAL_WATCHER, _REMOTE_WATCHER = Watcher(True), Watcher(False)


class _KeptBody:
    """A body that the workers hold as a constant, for as long as it does not change."""

    def __init__(self, body: object, constants: Constants) -> None:
        self.watch = ChangeDetector(body, constants.holds)
        pickler = constants.pickler()
        self.key = constants.keep(pickler.snapshot(body), pickler.has_code)
        self.keys = [*pickler.keys, self.key]
        weakref.finalize(self, constants.drop, self.key)


class TaskSender:
    def __init__(
        self, constants: Constants, body: Callable[..., Any], items: Sequence[Any] | None
    ) -> None:
        """With `items`, each worker gets those of its chunk, after the chunk's start."""
        self.body = body
        self._constants = constants
        self._items = items
        self._kept: _KeptBody | None = None
        # A body that keeps changing, or cannot be watched, is looked at again less and less often.
        self._calls = self._look_at = self._changes = 0
        self._task = NO_PAYLOAD
        # None until a call has got as far as following the body into its modules.
        self._settings: Payload | None = None

    def begin(self, crew: Backend, args: tuple[Any, ...]) -> None:
        constants, kept = self._constants, self._kept
        self._calls += 1
        try:
            if kept is None or not kept.watch.holds():
                kept = self._look_at_body()
            values = args if kept is not None else (self.body, *args)
            frames = constants.packer.pack(values)
            self._is_plain, self._has_code = frames is not None, False
            if frames is None:
                pickler = constants.pickler()
                frames = pickler.pack(list(values))
                self._keys, self._has_code = list(pickler.keys), pickler.has_code
                if pickler.has_generator:
                    warnings.warn(_SAME_NUMBERS, RuntimeWarning, stacklevel=1)
            else:
                self._keys = constants.packer.keys
        except Exception as error:
            raise cannot_travel("the body or an argument", error) from error
        if kept is not None:
            self._keys += kept.keys
        self._task = Payload(frames)
        crew.calls += 1
        watcher = _LOCAL_WATCHER if crew.is_local else _REMOTE_WATCHER
        self._surroundings = watcher.capture()
        if self._settings is None:
            constants.modules.follow(self.body)
        self._settings = constants.modules.capture()
        if constants.watches:
            constants.check_unchanged(self._keys)

    def own_args(self, args: tuple[Any, ...], chunk: Chunk | None) -> tuple[Any, ...]:
        """For the body in the caller: on one chunk beside workers, or on all without."""
        args = rows.all_read_only(args)
        if self._items is None:
            return args
        if chunk is None:
            return (*args, 0, self._items)
        # Copies, or the items that the caller happens to get would be changed, and no others.
        frames = _pack_items(self._items[chunk.start : chunk.stop], PYTHON, "")
        return (*args, chunk.start, pickles.unpack_at_home(list(map(bytearray, frames))))

    def send(self, crew: Backend, worker: int, chunk: Chunk) -> None:
        member, parcel = crew.members.get(worker), NO_PAYLOAD
        if member is None:
            return  # Its loss is among the next events.
        if member.call != crew.calls:
            self._equip(crew, worker, member)
            member.call, parcel = crew.calls, self._task
        if self._items is not None:
            items = self._items[chunk.start : chunk.stop]
            crew.send(worker, Items(), Payload(_pack_items(items, member.python, member.where)))
        body = None if self._kept is None else self._kept.key
        crew.send(worker, ChunkTask(chunk.bounds, chunk.asks_early, body, self._is_plain), parcel)

    def end(self, crew: Backend) -> None:
        task, self._task = self._task, NO_PAYLOAD
        if task.size > KEPT_BYTES:
            for worker, member in list(crew.members.items()):
                if member.call == crew.calls:
                    crew.send(worker, EndCall())
        while self._constants.released:
            key = self._constants.released.popleft()
            for worker, member in list(crew.members.items()):
                if key in member.constants:
                    member.constants.remove(key)
                    crew.send(worker, DropConstant(key))

    def _look_at_body(self) -> _KeptBody | None:
        self._kept = None
        if self._calls >= self._look_at:
            self._changes += 1
            self._look_at = self._calls + self._changes**2
            try:
                self._kept = _KeptBody(self.body, self._constants)
            except UnwatchableError:
                return None
        return self._kept

    def _equip(self, crew: Backend, worker: int, member: Worker) -> None:
        constants = self._constants
        if member.python != PYTHON:
            has_code = self._has_code or not constants.with_code.isdisjoint(self._keys)
            _check_python(member.python, member.where, has_code or constants.modules.has_code)
        if member.surroundings is not self._surroundings:
            member.surroundings = self._surroundings
            crew.send(worker, Environment(), Payload([self._surroundings]))
        sources = constants.modules.sources
        if member.sources is not sources.texts:
            member.sources = sources.texts
            crew.send(worker, UserModules(), Payload(data.pack(sources.texts)))
        if self._settings is not None and member.settings is not self._settings:
            member.settings = self._settings
            crew.send(worker, ModuleGlobals(), self._settings)
        for key in self._keys:
            if key not in member.constants:
                member.constants.add(key)
                crew.send(worker, StoreConstant(key), constants.parcels[key])


def _pack_items(items: Sequence[Any], python: str, where: str) -> list[Any]:
    pickler = pickles.Pickler()
    try:
        frames = pickler.pack(items)
    except Exception as error:
        raise cannot_travel("an item", error) from error
    _check_python(python, where, pickler.has_code)
    return frames


def _check_python(python: str, where: str, has_code: bool) -> None:
    if has_code and python != PYTHON:
        raise InputError(
            f"{where} runs {python} and this program {PYTHON}, so lambdas, closures "
            "and what is defined in __main__ cannot be sent; define the body at the top level of a "
            "module that you import, or use one version of Python"
        )
