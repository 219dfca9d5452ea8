"""What a worker does with each message of the chunk protocol, whatever carries it."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from joulepace.worker import _results as rows
from joulepace.worker import clock
from joulepace.worker import environment as surroundings
from joulepace.worker import remote_errors as failures
from joulepace.worker import user_modules as sources
from joulepace.worker._packets import NO_PAYLOAD, Payload
from joulepace.worker.chunk_messages import ChunkRequest, ChunkResult, ChunkTask
from joulepace.worker.messages import (
    DropConstant,
    EndCall,
    Environment,
    Failure,
    Items,
    LoopMessage,
    ModuleGlobals,
    Ready,
    Reset,
    StoreConstant,
    UserModules,
)
from joulepace.worker.payloads import _fast as plain
from joulepace.worker.payloads import pickled as pickles
from joulepace.worker.payloads import safe as data
from joulepace.worker.payloads.frames import Frames

# Its module, its name and its value.
_Variable = tuple[str, str, object]


def _set_variables(variables: list[_Variable]) -> list[_Variable]:
    """Returns those of modules that no body has needed here yet."""
    for module, name, value in variables:
        if module in sys.modules:
            setattr(sys.modules[module], name, value)
    return [each for each in variables if each[0] not in sys.modules]


class _Constants(dict[int, object]):
    """Each is unpacked when first used, so that a failure has a chunk to be reported for."""

    def __init__(self) -> None:
        self.unopened: dict[int, Frames] = {}

    def __missing__(self, key: int) -> object:
        self[key] = rows.read_only(pickles.unpack(self.unopened[key], self))
        del self.unopened[key]
        return self[key]


class ChunkHandler:
    def __init__(
        self,
        send: Callable[[LoopMessage, Payload], object],
        is_local: bool,
        run_body: Callable[..., Any] | None = None,
    ) -> None:
        """If given, `run_body(body, start, stop, *args)` stands for each call of a body."""
        self._run_body = run_body
        self.is_ended = False
        self._send = send
        self._is_local = is_local
        self._finder = sources.Finder()
        self._packer = plain.Packer()
        self._constants = _Constants()
        self._surroundings: Frames = ()
        self._settings: Frames = ()
        self._unset: list[_Variable] = []
        self._items: Frames = ()
        self._task: tuple[Any, tuple[Any, ...]] | None = None

    def on_message(self, message: LoopMessage, frames: Frames) -> None:
        if isinstance(message, ChunkTask):
            self._answer(message, frames)
        elif isinstance(message, Items):
            self._items = frames
        elif isinstance(message, Environment):
            self._surroundings = frames
        elif isinstance(message, ModuleGlobals):
            self._settings = frames
        elif isinstance(message, StoreConstant):
            self._constants.unopened[message.key] = frames
        elif isinstance(message, DropConstant):
            self._constants.pop(message.key, None)
            self._constants.unopened.pop(message.key, None)
        elif isinstance(message, UserModules):
            self._finder.offer(data.unpack(frames))
        elif isinstance(message, EndCall):
            self._task, self.is_ended = None, message.final
        elif isinstance(message, Reset):
            self._task, self._constants = None, _Constants()
            self._send(Ready(), NO_PAYLOAD)

    def _answer(self, work: ChunkTask, frames: Frames) -> None:
        answer: LoopMessage
        try:
            if frames:
                self._brief(work, frames)
            answer, frames = self._compute(work)
        except BaseException as error:
            answer, frames = Failure(), failures.describe(error, self._is_local)
        self._items = ()
        # What the body printed must not be lost if this worker is killed later.
        try:  # noqa: SIM105
            sys.stdout.flush()
        except (OSError, ValueError, AttributeError):
            pass
        self._send(answer, Payload(frames))

    def _brief(self, work: ChunkTask, frames: Frames) -> None:
        self._task = None
        if self._surroundings:
            surroundings.adopt(self._surroundings[0])
            self._surroundings = ()
        if work.is_plain:
            values = plain.unpack(frames, self._constants)
        else:
            values = pickles.unpack(frames, self._constants)
        body = values.pop(0) if work.body is None else self._constants[work.body]
        if self._settings:
            self._unset = pickles.unpack(list(map(bytearray, self._settings)))
            self._settings = ()
        if self._unset:
            self._unset = _set_variables(self._unset)
        if self._run_body:
            body = partial(self._run_body, body)
        self._task = body, rows.all_read_only(values)

    def _compute(self, work: ChunkTask) -> tuple[ChunkResult, Frames]:
        assert self._task, "an earlier chunk of this call has failed"
        body, args = self._task
        start = work.bounds[0]
        if self._items:
            args = (*args, start, pickles.unpack(self._items))
        parts, times_s = [], []
        for at in range(1, len(work.bounds)):
            stop, is_last = work.bounds[at], at == len(work.bounds) - 1
            if is_last and work.asks_early:
                self._send(ChunkRequest(), NO_PAYLOAD)
            started_s = clock.now_s()
            # The last piece leaves before the body can overwrite it, if this is the same machine.
            parts.append(rows.compute(body, start, stop, args, is_last and self._is_local))
            times_s.append(clock.now_s() - started_s)
            start = stop
        if frames := self._packer.pack(parts):
            return ChunkResult(times_s, True), frames
        return ChunkResult(times_s, False), (pickles if self._is_local else data).pack(parts)
