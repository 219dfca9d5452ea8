"""Sends each worker what a call of a loop needs, and nothing that the worker has already.

A worker keeps the caller's settings, the user's modules, and a store with constants, large arrays
and programs. So before each call, snapshots tell whether any of those has changed. The arguments
go with a worker's first chunk of the call. `_sender.pyi` documents the classes.
"""

cimport cython
from cpython.dict cimport PyDict_Next
from cpython.list cimport PyList_GET_ITEM
from cpython.object cimport Py_EQ, PyObject, PyObject_RichCompareBool
from libc.string cimport memcmp, strcmp
from posix.unistd cimport getcwd

from joulepace.worker.protocol._packets cimport ChunkTask
from joulepace.worker.bodies._results cimport all_read_only

from joulepace.common.errors import InputError
from joulepace.worker.bodies.items import ItemSlice
from joulepace.worker.protocol import messages
from joulepace.worker.protocol._packets import NO_PAYLOAD
from joulepace.worker.protocol.messages import PYTHON
from joulepace.worker.payloads import safe
from joulepace.worker.state import variables

cdef extern from "<locale.h>":
    "extern char **environ;"
    char** environ
    int LC_ALL
    char* setlocale(int category, const char* name)

cdef enum:
    MAX_PATH_BYTES = 4096

# Arguments up to this size stay with a worker until the next call, which spares waking it.
cdef long long MAX_KEPT_BYTES = 1 << 20
cdef Payload EMPTY = NO_PAYLOAD, NO_SHARED_CONTENTS = Payload(safe.pack([]))
cdef object MISSING = variables.MISSING, item_slice_type = ItemSlice
# The pools of one MPI job share their workers, so calls are numbered in the whole process.
cdef long long calls_begun = 0


@cython.final
cdef class Snapshot:
    def __cinit__(self):
        self._entries = []
        self._attributes = []
        self._containers = []
        self._values = []
        self._kept = []

    def expect_entry(self, table, key, value):
        self._entries.append((table, key, value))

    def expect_attribute(self, owner, name, value):
        self._attributes.append((owner, name, value))

    def expect_same_items(self, container):
        if type(container) is dict:
            self._containers.append((container, list(container), list(container.values())))
        else:
            self._containers.append((container, None, list(container)))

    def expect(self, read, value):
        self._values.append((read, value))

    def expect_same_process_state(self):
        self._process_state = ProcessState()

    def keep(self, value):
        self._kept.append(value)

    def absorb(self, Snapshot other):
        self._entries += other._entries
        self._attributes += other._attributes
        self._containers += other._containers
        self._values += other._values
        self._kept += other._kept

    cpdef bint is_current(self) except -1:
        cdef tuple expected
        if self._process_state is not None and not self._process_state.is_current():
            return False
        for expected in self._entries:
            table = expected[0]
            if type(table) is dict:
                found = (<dict>table).get(expected[1], MISSING)
            else:
                found = table.get(expected[1], MISSING)
            if found is not expected[2]:
                return False
        for expected in self._containers:
            if not has_items(expected[0], <list>expected[1], <list>expected[2]):
                return False
        try:
            for expected in self._attributes:
                if getattr(expected[0], expected[1], MISSING) is not expected[2]:
                    return False
            for expected in self._values:
                if not PyObject_RichCompareBool(expected[0](), expected[1], Py_EQ):
                    return False
        except ValueError:
            # A variable of a closure has been deleted.
            return False
        return True


cdef const char* working_directory(char* buffer) noexcept:
    """Return the working directory, or an empty text if it has been deleted."""
    if getcwd(buffer, MAX_PATH_BYTES) == NULL:
        buffer[0] = 0
    return buffer


cdef size_t environ_bytes() noexcept:
    """Return the size of the C library's list of pointers to the environment's entries."""
    cdef size_t count = 0
    while environ != NULL and environ[count] != NULL:
        count += 1
    return count * sizeof(char*)


@cython.final
cdef class ProcessState:
    """Records what the C library keeps, since asking Python for it takes a tenth of a brief call."""

    def __cinit__(self):
        cdef char buffer[MAX_PATH_BYTES]
        self._directory = working_directory(buffer)
        self._locale = setlocale(LC_ALL, NULL)
        # glibc never frees an entry, so another value is at another address.
        self._environ = (<char*>environ)[: environ_bytes()]

    cdef bint is_current(self) noexcept:
        cdef char buffer[MAX_PATH_BYTES]
        cdef size_t size = len(self._environ)
        return (
            environ_bytes() == size
            and memcmp(environ, <char*>self._environ, size) == 0
            and strcmp(setlocale(LC_ALL, NULL), self._locale) == 0
            and strcmp(working_directory(buffer), self._directory) == 0
        )


cdef bint has_items(container, list keys, list values) except -1:
    """Tell whether a list, or a dict with these keys, still holds these very objects."""
    cdef Py_ssize_t index, position = 0
    cdef PyObject* key
    cdef PyObject* value
    if len(container) != len(values):
        return False
    for index in range(len(values)):
        if keys is None:
            value = PyList_GET_ITEM(container, index)
        elif not PyDict_Next(container, &position, &key, &value):
            return False
        elif key != PyList_GET_ITEM(keys, index):
            return False
        if value != PyList_GET_ITEM(values, index):
            return False
    return True


@cython.final
@cython.no_gc_clear
cdef class KeyReleaser:
    # This is in C, because a finalizer in Python would swallow a Ctrl-C that landed in it.
    cdef object _key, _released_keys

    def __cinit__(self, key, released_keys):
        self._key = key
        self._released_keys = released_keys

    def __dealloc__(self):
        if self._released_keys is not None:
            self._released_keys.append(self._key)


@cython.final
cdef class WorkerCache:
    cdef set _stored_keys
    cdef object _sources
    cdef Payload _settings, _shared_contents
    # This is the key of the initializer that the worker was last told to run.
    cdef readonly object initializer_key
    # The last call whose arguments the worker has been sent.
    cdef long long _call_id

    def __cinit__(self):
        self._stored_keys = set()
        self._shared_contents = NO_SHARED_CONTENTS

    def drop_constants(self):
        keys = list(self._stored_keys)
        self._stored_keys.clear()
        return keys


@cython.final
@cython.freelist(2)
cdef class Shipment:
    def freeze(self):
        self._arguments = Payload([bytes(frame) for frame in self._arguments.frames])
        for stored in [*self._needs, *self.program.needs]:
            stored.freeze()


@cython.final
cdef class TaskSender:
    def __init__(self, backend, shipper, settings_tracker, packer):
        self.body = packer.body
        self.tracker = packer.tracker
        self.allows_pickle = shipper.allows_pickle
        self._packer = packer
        self._shipper = shipper
        self._settings_tracker = settings_tracker
        self._send = backend.send
        self._flush = backend.flush
        self._workers = backend.workers
        self._node_members = backend.node_members
        self._shares_machine = backend.shares_machine
        self._modules = shipper.modules
        self._constants = shipper.constants.by_key
        self._released_keys = shipper.released_keys
        self._fast_packer = FastPacker(
            shipper.constants.keys_by_id, shipper.context.mappings.find_shared
        )

    def unlock_arguments(self):
        self.is_unlocked = True
        self._packer.unlock_arguments()
        self._program_snapshot = None

    def forget_followed(self):
        if self.tracker.forget_followed():
            self._program_snapshot = None

    cpdef Shipment prepare(self, tuple args):
        global calls_begun
        cdef Shipment shipment = Shipment.__new__(Shipment)
        if args and type(args[-1]) is item_slice_type:
            shipment._items = args[-1].items
            args = args[:-1]
        if self._settings_snapshot is None or not self._settings_snapshot.is_current():
            self._settings, self._settings_snapshot = self._settings_tracker.capture()
        if self._program_snapshot is None or not self._program_snapshot.is_current():
            self._capture_program()
        shipment._needs = ()
        cdef list frames = self._fast_packer.pack(args)
        shipment._is_fast = frames is not None
        if frames is None:
            frames, pickler = self._packer.pack_arguments(args, self._program)
            while self._packer.has_new_code:
                # An argument may be one of the variables that its own code has led to.
                self._capture_program()
                frames, pickler = self._packer.pack_arguments(args, self._program)
            self._add_pickle(shipment, pickler)
        elif self._fast_packer.constant_keys:
            shipment._needs = [self._constants[key] for key in self._fast_packer.constant_keys]
            self._packer.use_constants(shipment._needs)
            if self._packer.has_new_code:
                self._capture_program()
        if shipment._is_fast and self._fast_packer.shared is not None:
            shipment._needs = [*shipment._needs, *self._fast_packer.shared]
            shipment.has_writable = True
        shipment.program = self._program
        shipment._program_key = self._program_key
        if not self._program_is_plain:
            self._packer.check_constants(self._program.constants)
            shipment.has_writable |= self._program.has_writable
            self._add_mappings(shipment, self._program.mappings)
        shipment._arguments = Payload.__new__(Payload, frames)
        shipment._settings = self._settings
        shipment._sources = self._modules.sources
        calls_begun += 1
        shipment._call_id = calls_begun
        return shipment

    cdef _capture_program(self):
        self._program_snapshot = None
        self._program = self._packer.capture()
        self._program_key = self._program.key
        self._program_is_plain = not (self._program.constants or self._program.mappings)
        self._program_snapshot = self.tracker.snapshot

    cdef _add_pickle(self, Shipment shipment, pickler):
        """Make what a pickle needs part of a shipment."""
        shipment._needs = [*shipment._needs, *pickler.needs]
        shipment._has_code |= pickler.has_code
        shipment.has_writable |= pickler.has_writable
        shipment.has_locked |= pickler.has_locked
        self._add_mappings(shipment, pickler.mappings)

    cdef _add_mappings(self, Shipment shipment, dict mappings):
        if mappings and not self._shares_machine:
            if shipment.shared_writes is None:
                shipment.shared_writes = self._packer.new_shared_writes()
            shipment.shared_writes.add(mappings)

    cdef tuple caller_args(self, tuple args, Chunk chunk):
        """Return the body's arguments in the caller: for one chunk, or for all if that is None."""
        if chunk is not None and args and type(args[-1]) is item_slice_type:
            # The items are copied, or else those that the caller happens to get could be changed.
            items = self._packer.copy_items(args[-1].items, chunk.start, chunk.stop, self._program)
            args = args[:-1] + (item_slice_type(chunk.start, items),)
        return args if self.is_unlocked else all_read_only(args)

    cpdef send_chunk(self, worker_id, Chunk chunk, Shipment shipment):
        cdef Payload payload = EMPTY
        worker = self._workers.get(worker_id)
        if worker is None:
            # Unless it is a node, its loss is among the next events.
            if worker_id in self._node_members:
                self._send_to_node(worker_id, chunk, shipment)
            return
        cdef WorkerCache cache = worker.cache
        if shipment._items is not None:
            self._send_items(worker_id, worker, chunk, shipment)
        elif cache._call_id != shipment._call_id:
            self._bring_up_to_date(worker_id, worker, shipment)
        if cache._call_id != shipment._call_id:
            cache._call_id = shipment._call_id
            payload = shipment._arguments
            if shipment.is_audited:
                shipment.audited_workers = (shipment.audited_workers or []) + [worker_id]
                self._send(worker_id, messages.BeginAudit(), EMPTY)
        task = ChunkTask.__new__(
            ChunkTask, chunk.bounds, chunk.asks_early, shipment._program_key, shipment._is_fast
        )
        self._send(worker_id, task, payload)

    cdef _send_to_node(self, node_id, Chunk chunk, Shipment shipment):
        cdef Payload payload = EMPTY
        if shipment._nodes is None:
            shipment._nodes = set()
        if node_id not in shipment._nodes:
            shipment._nodes.add(node_id)
            payload = shipment._arguments
            members = self._node_members[node_id]
            for worker_id in members:
                worker = self._workers.get(worker_id)
                if worker is not None:
                    self._bring_up_to_date(worker_id, worker, shipment)
            if shipment.is_audited:
                shipment.audited_workers = (shipment.audited_workers or []) + members[:1]
                self._send(members[0], messages.BeginAudit(), EMPTY)
        task = ChunkTask.__new__(
            ChunkTask, chunk.bounds, False, shipment._program_key, shipment._is_fast
        )
        self._send(node_id, task, payload)

    def initialize(self, worker_id):
        cdef Shipment shipment = self.prepare(())
        self._bring_up_to_date(worker_id, self._workers[worker_id], shipment)

    cdef _send_items(self, worker_id, worker, Chunk chunk, Shipment shipment):
        frames, pickler = self._packer.pack_items(
            shipment._items, chunk.start, chunk.stop, shipment.program
        )
        self._add_pickle(shipment, pickler)
        if self._packer.has_new_code:
            # The arguments and these items may name objects in the program that they were packed for.
            shipment._needs.append(shipment.program)
            self._capture_program()
            shipment.program = self._program
            shipment._program_key = self._program_key
            shipment._sources = self._modules.sources
            shipment.has_writable |= self._program.has_writable
            self._add_mappings(shipment, self._program.mappings)
        self._bring_up_to_date(worker_id, worker, shipment)
        self._send(worker_id, messages.Items(), Payload(frames))

    cdef _bring_up_to_date(self, worker_id, worker, Shipment shipment):
        """Send a worker all that a shipment needs, but for the arguments."""
        cdef WorkerCache cache = worker.cache
        cdef Payload contents = NO_SHARED_CONTENTS
        if shipment._has_code and worker.python != PYTHON:
            raise other_python_error(worker)
        if cache._settings is not shipment._settings:
            cache._settings = shipment._settings
            self._send(worker_id, messages.Settings(), shipment._settings)
        if cache._sources is not shipment._sources:
            cache._sources = shipment._sources
            self._send(worker_id, messages.UserModules(), Payload(safe.pack(shipment._sources)))
        initializer = self._shipper.initializer
        if initializer is not None and cache.initializer_key != initializer.key:
            self._send_stored(worker_id, worker, initializer)
            cache.initializer_key = initializer.key
            self._send(worker_id, messages.Initialize(initializer.key), EMPTY)
        if shipment._program_key not in cache._stored_keys:
            self._send_stored(worker_id, worker, shipment.program)
        for stored in shipment._needs:
            self._send_stored(worker_id, worker, stored)
        if shipment.shared_writes is not None:
            contents = shipment.shared_writes.contents
            for stored in shipment.shared_writes.originals.values():
                self._send_stored(worker_id, worker, stored)
        if cache._shared_contents is not contents:
            cache._shared_contents = contents
            self._send(worker_id, messages.SharedContents(), contents)

    cdef _send_stored(self, worker_id, worker, stored):
        cdef WorkerCache cache = worker.cache
        key = stored.key
        if key in cache._stored_keys:
            return
        if stored.has_code and worker.python != PYTHON:
            raise other_python_error(worker)
        for needed in stored.needs:
            self._send_stored(worker_id, worker, needed)
        cache._stored_keys.add(key)
        self._send(worker_id, messages.StoreConstant(key), stored.payload)

    cpdef end_call(self, Shipment shipment):
        cdef WorkerCache cache
        if shipment._needs and not shipment._is_fast:
            self._packer.end_call(shipment._needs)
        if shipment._arguments.size > MAX_KEPT_BYTES:
            for worker_id, worker in list(self._workers.items()):
                if shipment._nodes or (<WorkerCache>worker.cache)._call_id == shipment._call_id:
                    self._send(worker_id, messages.EndCall(), EMPTY)
        while self._released_keys:
            key = self._released_keys.popleft()
            for worker_id, worker in list(self._workers.items()):
                cache = worker.cache
                if key in cache._stored_keys:
                    cache._stored_keys.remove(key)
                    self._send(worker_id, messages.DropConstant(key), EMPTY)
        if not self._shares_machine:
            self._flush()


cdef object other_python_error(worker):
    return InputError(
        f"{worker.description} runs {worker.python} and this program {PYTHON}, so lambdas, closures "
        "and what is defined in __main__ cannot be sent; define the body at the top level of a "
        "module that you import, or use one version of Python"
    )
