cimport cython

from joulepace.pool.scheduling._chunker cimport Chunk
from joulepace.worker.protocol._packets cimport Payload
from joulepace.worker.payloads._fast cimport FastPacker


@cython.final
cdef class Snapshot:
    cdef list _entries, _attributes, _lengths, _checks

    cpdef bint is_current(self) except -1


@cython.final
cdef class TaskSender:
    cdef readonly object body
    cdef object _items, _constants, _module_globals
    cdef object _send, _released_keys
    cdef dict _workers, _constant_snapshots
    cdef bint _shares_machine
    # This is None until the first call has found the variables that the body can reach.
    cdef Snapshot _globals_snapshot
    cdef FastPacker _packer
    # The body as the workers store it, with its snapshot and the keys that it needs, or else None.
    cdef object _stored_body, _body_key
    cdef Snapshot _body_snapshot
    cdef list _body_keys
    cdef long long _calls, _next_store_call, _store_attempts
    # These describe the present call.
    cdef long long call_id
    cdef Payload _arguments, globals_payload
    cdef bint _is_fast, _has_code
    cdef list constant_keys
    cdef object environment, sources

    cdef begin_call(self, tuple args)
    cdef tuple caller_args(self, tuple args, Chunk chunk)
    cdef send_chunk(self, worker_id, Chunk chunk)
    cdef end_call(self)
    cdef _store_body(self)
    cdef list _pack_arguments(self, tuple values)
    cdef _check_python(self, worker)
