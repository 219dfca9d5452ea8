"""What a worker does with each message of the chunk protocol, whichever transport carries it."""

cimport cython

from joulepace.worker.protocol._packets cimport ChunkRequest, ChunkResult, ChunkTask, Payload
from joulepace.worker.bodies._results cimport call_body, freeze_unpacked
from joulepace.common.clock cimport monotonic_s
from joulepace.worker.payloads._fast cimport FastPacker, unpack as unpack_fast

import sys
from functools import partial

from joulepace.worker.payloads import remote_errors
from joulepace.worker.bodies.items import ItemSlice
from joulepace.worker.protocol import messages
from joulepace.worker.protocol._packets import NO_PAYLOAD
from joulepace.worker.protocol.reusable_files import ReusableFiles
from joulepace.worker.payloads import pickled, safe
from joulepace.worker.worker_state import WorkerState


@cython.final
cdef class ChunkHandler:
    cdef readonly bint is_closed
    cdef bint _is_local, _may_pickle, _unlocks_arguments, _state_has_work
    cdef object _send, _run_body, _state, _forwarder, _store, _files
    cdef dict _installed
    cdef FastPacker _packer
    # These belong to the present call. The arguments are None between calls.
    cdef object _program_key, _body, _items
    cdef tuple _args

    def __init__(self, send, bint is_local, run_body=None):
        self._send = send
        self._is_local = self._may_pickle = is_local
        self._run_body = run_body
        self._packer = FastPacker()
        self._files = ReusableFiles()
        self._state = WorkerState(send, is_local)
        self._forwarder = self._state.forwarder
        self._forwarder.install()
        self._take_store()

    def on_message(self, message, frames):
        if type(message) is ChunkTask:
            self._run_chunk(<ChunkTask>message, frames)
        else:
            self._on_other_message(message, frames)

    cdef _take_store(self):
        self._store = self._state.store
        self._installed = self._store.installed

    cdef _on_other_message(self, message, frames):
        kind = type(message)
        if kind is messages.StoreConstant:
            self._store.add(message.key, frames)
        elif kind is messages.DropConstant:
            self._state.drop(message.key)
        elif kind is messages.Items:
            self._items = frames
        elif kind is messages.EndCall:
            self._body = self._args = None
            self.is_closed = message.final
        elif kind is messages.Reset:
            self._body = self._args = None
            self._state.reset()
            self._take_store()
            self._send(messages.Ready(), NO_PAYLOAD)
        else:
            self._state.on_message(message, frames)
            self._state_has_work = self._state.has_work

    cdef _run_chunk(self, ChunkTask task, frames):
        try:
            self._prepare(task, frames)
            answer, frames = self._compute(task)
        except BaseException as error:
            answer = messages.Failure()
            frames = remote_errors.pack(error, self._may_pickle)
        self._items = None
        # What the body printed must not be lost if this worker is killed later.
        try:
            sys.stdout.flush()
        except (OSError, ValueError, AttributeError):
            pass
        if self._forwarder.has_work:
            self._forwarder.end_chunk()
        if self._state_has_work:
            self._state.after_chunk()
            self._state_has_work = self._state.has_work
        self._send(answer, Payload.__new__(Payload, frames, self._files))

    cdef _prepare(self, ChunkTask task, frames):
        """Put the chunk's program in place, and unpack the arguments if it begins a call."""
        cdef list values
        key = task.program_key
        if frames:
            self._args = None
        if self._state_has_work:
            self._state.catch_up(key)
        body = self._installed.get(key)
        if body is None:
            body = self._store.install(key)
        self._body = body if self._run_body is None else partial(self._run_body, body)
        if key != self._program_key:
            program = self._store[key]
            self._program_key = key
            self._may_pickle = program.allows_pickle
            self._unlocks_arguments = program.unlocks_arguments
        if frames:
            if self._unlocks_arguments:
                frames = [bytearray(frame) if type(frame) is bytes else frame for frame in frames]
            values = (
                unpack_fast(frames, self._store)
                if task.is_fast
                else pickled.unpack(frames, self._store)
            )
            self._args = tuple(values) if self._unlocks_arguments else freeze_unpacked(values)
        if self._args is None:
            raise AssertionError("an earlier chunk of this call has failed")
        if self._state_has_work:
            self._state.before_chunk(key, body, self._args)

    cdef tuple _compute(self, ChunkTask task):
        cdef tuple args = self._args
        cdef list parts = [], times_s = [], frames
        cdef Py_ssize_t piece, last_piece = len(task.bounds) - 2
        cdef double started_s
        cdef bint may_share
        if self._items:
            items = pickled.unpack(self._items, self._store)
            args += (ItemSlice(task.bounds[0], items, self._may_pickle),)
        for piece in range(last_piece + 1):
            if piece == last_piece and task.asks_early:
                self._send(ChunkRequest.__new__(ChunkRequest), NO_PAYLOAD)
            # Through shared memory, the last piece has left before the body can overwrite it.
            may_share = piece == last_piece and self._is_local
            started_s = monotonic_s()
            parts.append(
                call_body(self._body, task.bounds[piece], task.bounds[piece + 1], args, may_share)
            )
            times_s.append(monotonic_s() - started_s)
        frames = self._packer.pack(parts)
        if frames is not None:
            return ChunkResult.__new__(ChunkResult, times_s, True), frames
        frames = pickled.pack(parts) if self._may_pickle else safe.pack(parts)
        return ChunkResult.__new__(ChunkResult, times_s, False), frames
