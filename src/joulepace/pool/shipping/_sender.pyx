"""Sends each worker what a call of a loop needs, and nothing that the worker has already.

A worker keeps the body, the constants, the user's modules with their global variables, and the
caller's environment from call to call. So before each call, snapshots tell whether any of those
has changed. The arguments go with a worker's first chunk of the call.
"""

cimport cython

from joulepace.worker.protocol._packets cimport ChunkTask
from joulepace.worker._results cimport all_read_only

import os
import sys
import warnings

from joulepace.common.errors import InputError
from joulepace.worker import environment
from joulepace.worker.protocol import messages
from joulepace.worker.protocol._packets import NO_PAYLOAD
from joulepace.worker.protocol.messages import PYTHON
from joulepace.worker.payloads import pickled, safe

# Arguments up to this size stay with a worker until the next call, which spares waking it.
cdef long long MAX_KEPT_BYTES = 1 << 20
cdef Payload EMPTY = NO_PAYLOAD
cdef object getcwdb = os.getcwdb, float_error_state = environment.float_error_state
# The pools of one MPI job share their workers, so calls are numbered in the whole process.
cdef long long calls_begun = 0

MISSING = object()
SAME_NUMBERS_WARNING = (
    "a random generator travels with a loop, so each worker draws the same numbers from a copy, "
    "in every call; make one inside the body, as np.random.default_rng([seed, step, index])"
)


@cython.final
cdef class Snapshot:
    def __init__(self, list entries, list attributes, list lengths, list checks):
        self._entries = entries
        self._attributes = attributes
        self._lengths = lengths
        self._checks = checks

    def extended(self, list attributes, list lengths):
        return Snapshot(
            self._entries, self._attributes + attributes, self._lengths + lengths, self._checks
        )

    cpdef bint is_current(self) except -1:
        # A table is not typed as a dict, since the globals of a function may be a subclass.
        for table, key, value in self._entries:
            if table.get(key, MISSING) is not value:
                return False
        try:
            for owner, name, value in self._attributes:
                if getattr(owner, name) is not value:
                    return False
        except ValueError:
            # A variable of a closure has been deleted.
            return False
        for container, length in self._lengths:
            if len(container) != length:
                return False
        for check in self._checks:
            if not check():
                return False
        return True


@cython.final
cdef class EnvironmentTracker:
    """Packs the caller's environment anew only when it has changed."""

    cdef bint _shares_machine
    cdef object _directory, _paths, _float_errors, _packed

    def __init__(self, bint shares_machine):
        self._shares_machine = shares_machine

    cdef object capture(self):
        """Return the packed environment, as the same object for as long as nothing changes."""
        directory = paths = None
        # Paths mean something only on the caller's own machine.
        if self._shares_machine:
            paths = sys.path
            try:
                directory = getcwdb()
            except OSError:
                # The directory has been deleted, and the workers stay where they are.
                pass
        float_errors = float_error_state()
        if (
            directory != self._directory
            or paths != self._paths
            or float_errors != self._float_errors
        ):
            packed = environment.pack(directory, paths)
            if packed != self._packed:
                self._packed = packed
            self._directory = directory
            self._paths = None if paths is None else list(paths)
            self._float_errors = float_errors
        return self._packed


cdef EnvironmentTracker local_environment = EnvironmentTracker(True)
cdef EnvironmentTracker remote_environment = EnvironmentTracker(False)


@cython.final
cdef class WorkerCache:
    cdef set _constant_keys
    cdef object _environment, _sources
    cdef Payload _globals_payload
    # The last call whose arguments the worker has been sent.
    cdef long long call_id

    def __cinit__(self):
        self._constant_keys = set()
        self._globals_payload = EMPTY

    def drop_constants(self):
        keys = list(self._constant_keys)
        self._constant_keys.clear()
        return keys

    cdef bint drop_constant(self, key) except -1:
        """Forget a constant, and return whether the worker has it."""
        cdef bint has_it = key in self._constant_keys
        self._constant_keys.discard(key)
        return has_it

    cdef bring_up_to_date(self, worker_id, TaskSender sender, send, constants):
        """Send the worker all that the sender's present call needs, but for the arguments."""
        if self._environment is not sender.environment:
            self._environment = sender.environment
            send(worker_id, messages.Environment(), Payload([sender.environment]))
        if self._sources is not sender.sources:
            self._sources = sender.sources
            send(worker_id, messages.UserModules(), Payload(safe.pack(sender.sources)))
        if self._globals_payload is not sender.globals_payload:
            self._globals_payload = sender.globals_payload
            send(worker_id, messages.ModuleGlobals(), sender.globals_payload)
        for key in sender.constant_keys:
            if key not in self._constant_keys:
                self._constant_keys.add(key)
                send(worker_id, messages.StoreConstant(key), constants.payload(key))
        self.call_id = sender.call_id


@cython.final
cdef class TaskSender:
    def __init__(self, backend, constants, module_globals, body, items):
        self.body = body
        self._items = items
        self._send = backend.send
        self._workers = backend.workers
        self._shares_machine = backend.shares_machine
        self._constants = constants
        self._packer = constants.packer
        self._constant_snapshots = constants.snapshots
        self._released_keys = constants.released_keys
        self._module_globals = module_globals
        self._arguments = EMPTY

    cdef begin_call(self, tuple args):
        """Pack a call's arguments, and find out what else has changed since the last call."""
        global calls_begun
        self._calls += 1
        try:
            if self._stored_body is None or not self._body_snapshot.is_current():
                self._store_body()
            if self._stored_body is None:
                frames = self._pack_arguments((self.body,) + args)
            else:
                frames = self._pack_arguments(args)
                self.constant_keys += self._body_keys
        except Exception as error:
            raise pickled.unsendable("the body or an argument", error) from error
        self._arguments = Payload.__new__(Payload, frames)
        calls_begun += 1
        self.call_id = calls_begun
        if self._shares_machine:
            self.environment = local_environment.capture()
        else:
            self.environment = remote_environment.capture()
        if self._globals_snapshot is None:
            self._module_globals.follow(self.body)
        if self._globals_snapshot is None or not self._globals_snapshot.is_current():
            captured = self._module_globals.capture()
            self.sources, self.globals_payload, self._globals_snapshot = captured
        if self._constant_snapshots:
            self._constants.check_unchanged(self.constant_keys)

    cdef tuple caller_args(self, tuple args, Chunk chunk):
        """Return the body's arguments in the caller: for one chunk, or for all if that is None."""
        args = all_read_only(args)
        if self._items is None:
            return args
        if chunk is None:
            return args + (0, self._items)
        # The items are copied, or else those that the caller happens to get could be changed.
        frames = pack_items(self._items[chunk.start : chunk.stop], PYTHON, "")
        return args + (chunk.start, pickled.unpack_in_caller(list(map(bytearray, frames))))

    cdef send_chunk(self, worker_id, Chunk chunk):
        cdef Payload payload = EMPTY
        worker = self._workers.get(worker_id)
        if worker is None:
            # Its loss is among the next events.
            return
        cdef WorkerCache cache = worker.cache
        if cache.call_id != self.call_id:
            if not self._shares_machine:
                self._check_python(worker)
            cache.bring_up_to_date(worker_id, self, self._send, self._constants)
            payload = self._arguments
        if self._items is not None:
            items = self._items[chunk.start : chunk.stop]
            frames = pack_items(items, worker.python, worker.description)
            self._send(worker_id, messages.Items(), Payload(frames))
        task = ChunkTask.__new__(
            ChunkTask, chunk.bounds, chunk.asks_early, self._body_key, self._is_fast
        )
        self._send(worker_id, task, payload)

    cdef end_call(self):
        """Have the workers free large arguments, and the constants that the program has dropped."""
        cdef bint were_large = self._arguments.size > MAX_KEPT_BYTES
        self._arguments = EMPTY
        if were_large:
            for worker_id, worker in list(self._workers.items()):
                if (<WorkerCache>worker.cache).call_id == self.call_id:
                    self._send(worker_id, messages.EndCall(), EMPTY)
        if self._released_keys:
            for key in self._constants.take_released_keys():
                for worker_id, worker in list(self._workers.items()):
                    if (<WorkerCache>worker.cache).drop_constant(key):
                        self._send(worker_id, messages.DropConstant(key), EMPTY)

    cdef _store_body(self):
        """Make the body a constant if its changes can be seen, or else leave it to each call."""
        self._stored_body = self._body_key = None
        # A body that keeps changing, or that has no snapshot, is tried less and less often.
        if self._calls < self._next_store_call:
            return
        self._store_attempts += 1
        self._next_store_call = self._calls + self._store_attempts * self._store_attempts
        stored = self._constants.store_body(self.body)
        if stored is not None:
            self._body_key = stored.key
            self._body_keys = stored.needed_keys
            self._body_snapshot = stored.snapshot
            self._stored_body = stored

    cdef list _pack_arguments(self, tuple values):
        cdef list frames = self._packer.pack(values)
        self._is_fast = frames is not None
        if self._is_fast:
            self.constant_keys = self._packer.constant_keys
            self._has_code = False
            return frames
        pickler = self._constants.pickler()
        frames = pickler.pack(list(values))
        self.constant_keys = list(pickler.constant_keys)
        self._has_code = pickler.has_code
        if pickler.has_generator:
            warnings.warn(SAME_NUMBERS_WARNING, RuntimeWarning, stacklevel=2)
        return frames

    cdef _check_python(self, worker):
        if worker.python != PYTHON and (
            self._has_code
            or self._constants.any_has_code(self.constant_keys)
            or self._module_globals.has_code
        ):
            raise other_python_error(worker.python, worker.description)


cdef list pack_items(items, python, description):
    pickler = pickled.Pickler()
    try:
        frames = pickler.pack(items)
    except Exception as error:
        raise pickled.unsendable("an item", error) from error
    if pickler.has_code and python != PYTHON:
        raise other_python_error(python, description)
    return frames


cdef object other_python_error(python, description):
    return InputError(
        f"{description} runs {python} and this program {PYTHON}, so lambdas, closures "
        "and what is defined in __main__ cannot be sent; define the body at the top level of a "
        "module that you import, or use one version of Python"
    )
