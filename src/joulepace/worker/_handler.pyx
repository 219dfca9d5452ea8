"""What a worker does with each message of the chunk protocol, whichever transport carries it."""

cimport cython

from joulepace.worker.protocol._packets cimport ChunkRequest, ChunkResult, ChunkTask, Payload
from joulepace.worker._results cimport call_body, freeze_unpacked, read_only
from joulepace.common.clock cimport monotonic_s
from joulepace.worker.payloads._fast cimport FastPacker, unpack as unpack_fast

import sys
from functools import partial

from joulepace.worker import environment, remote_errors, user_modules
from joulepace.worker.protocol import messages
from joulepace.worker.protocol._packets import NO_PAYLOAD
from joulepace.worker.payloads import pickled, safe


cdef class ConstantCache(dict):
    """Holds a worker's constants by key.

    Each is unpickled at its first use, so that a failure has a chunk to be reported for.
    """

    cdef dict _packed

    def __cinit__(self):
        self._packed = {}

    def __missing__(self, key):
        value = self[key] = read_only(pickled.unpack(self._packed[key], self))
        del self._packed[key]
        return value

    cdef store(self, key, frames):
        self._packed[key] = frames

    cdef drop(self, key):
        self.pop(key, None)
        self._packed.pop(key, None)


@cython.final
cdef class ChunkHandler:
    cdef readonly bint is_closed
    cdef bint _is_local
    cdef object _send, _run_body, _finder
    cdef FastPacker _packer
    cdef ConstantCache _constants
    # The payloads that wait for the next chunk, so that a failure in them can be reported for it.
    cdef object _environment, _globals, _items
    # The global variables of modules that no body has imported here yet.
    cdef list _unset_globals
    # These belong to the present call. The body is None between calls.
    cdef object _body
    cdef tuple _args

    def __init__(self, send, bint is_local, run_body=None):
        self._send = send
        self._is_local = is_local
        self._run_body = run_body
        self._finder = user_modules.UserModuleFinder()
        self._packer = FastPacker()
        self._constants = ConstantCache()

    def on_message(self, message, frames):
        if type(message) is ChunkTask:
            self._run_chunk(<ChunkTask>message, frames)
        else:
            self._on_other_message(message, frames)

    cdef _on_other_message(self, message, frames):
        if isinstance(message, messages.Items):
            self._items = frames
        elif isinstance(message, messages.Environment):
            self._environment = frames
        elif isinstance(message, messages.ModuleGlobals):
            self._globals = frames
        elif isinstance(message, messages.StoreConstant):
            self._constants.store(message.key, frames)
        elif isinstance(message, messages.DropConstant):
            self._constants.drop(message.key)
        elif isinstance(message, messages.UserModules):
            self._finder.install(safe.unpack(frames))
        elif isinstance(message, messages.EndCall):
            self._body = self._args = None
            self.is_closed = message.final
        elif isinstance(message, messages.Reset):
            self._body = self._args = None
            self._constants = ConstantCache()
            self._send(messages.Ready(), NO_PAYLOAD)

    cdef _run_chunk(self, ChunkTask task, frames):
        try:
            if frames:
                self._begin_call(task, frames)
            answer, frames = self._compute(task)
        except BaseException as error:
            answer = messages.Failure()
            frames = remote_errors.pack(error, self._is_local)
        self._items = None
        # What the body printed must not be lost if this worker is killed later.
        try:
            sys.stdout.flush()
        except (OSError, ValueError, AttributeError):
            pass
        self._send(answer, Payload.__new__(Payload, frames))

    cdef _begin_call(self, ChunkTask task, frames):
        cdef list values
        self._body = self._args = None
        if self._environment:
            environment.apply(self._environment[0])
            self._environment = None
        if task.is_fast:
            values = unpack_fast(frames, self._constants)
        else:
            values = pickled.unpack(frames, self._constants)
        body = values.pop(0) if task.body_key is None else self._constants[task.body_key]
        # Only now, because unpickling the body may have imported the modules.
        if self._globals:
            self._unset_globals = pickled.unpack(list(map(bytearray, self._globals)))
            self._globals = None
        if self._unset_globals:
            self._unset_globals = user_modules.set_globals(self._unset_globals)
        self._args = freeze_unpacked(values)
        self._body = body if self._run_body is None else partial(self._run_body, body)

    cdef tuple _compute(self, ChunkTask task):
        cdef tuple args = self._args
        cdef list parts = [], times_s = [], frames
        cdef Py_ssize_t piece, last_piece = len(task.bounds) - 2
        cdef double started_s
        cdef bint may_share
        if self._body is None:
            raise AssertionError("an earlier chunk of this call has failed")
        if self._items:
            args += (task.bounds[0], pickled.unpack(self._items))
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
        frames = pickled.pack(parts) if self._is_local else safe.pack(parts)
        return ChunkResult.__new__(ChunkResult, times_s, False), frames
