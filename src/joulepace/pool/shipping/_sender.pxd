cimport cython

from joulepace.pool.scheduling._chunker cimport Chunk
from joulepace.worker.protocol._packets cimport Payload
from joulepace.worker.payloads._fast cimport FastPacker


@cython.final
cdef class ProcessState:
    cdef bytes _directory, _locale, _environ

    cdef bint is_current(self) noexcept


@cython.final
cdef class Snapshot:
    cdef list _entries, _attributes, _containers, _values, _kept
    cdef ProcessState _process_state

    cpdef bint is_current(self) except -1


@cython.final
cdef class Shipment:
    cdef readonly object program, shared_writes
    cdef readonly bint has_writable, has_locked
    cdef public bint is_audited
    cdef readonly list audited_workers
    cdef Payload _arguments, _settings
    cdef bint _is_fast, _has_code
    cdef object _program_key, _needs, _sources, _items
    # In two levels, these nodes have been sent the arguments.
    cdef set _nodes
    cdef long long _call_id


@cython.final
cdef class TaskSender:
    cdef readonly object body, tracker
    cdef readonly bint is_unlocked, allows_pickle
    cdef object _shipper, _packer, _send, _flush, _released_keys, _settings_tracker, _modules
    cdef dict _workers, _node_members, _constants
    cdef bint _shares_machine
    cdef FastPacker _fast_packer
    # Each of these is as it was last captured. It is current for as long as its snapshot is.
    cdef object _program, _program_key
    cdef bint _program_is_plain
    cdef Payload _settings
    cdef Snapshot _program_snapshot, _settings_snapshot

    cpdef Shipment prepare(self, tuple args)
    cpdef send_chunk(self, worker_id, Chunk chunk, Shipment shipment)
    cpdef end_call(self, Shipment shipment)
    cdef tuple caller_args(self, tuple args, Chunk chunk)
    cdef _capture_program(self)
    cdef _add_pickle(self, Shipment shipment, pickler)
    cdef _add_mappings(self, Shipment shipment, dict mappings)
    cdef _bring_up_to_date(self, worker_id, worker, Shipment shipment)
    cdef _send_stored(self, worker_id, worker, stored)
    cdef _send_to_node(self, node_id, Chunk chunk, Shipment shipment)
    cdef _send_items(self, worker_id, worker, Chunk chunk, Shipment shipment)
