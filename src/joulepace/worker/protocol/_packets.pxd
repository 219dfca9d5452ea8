cimport cython
from libc.stdint cimport int64_t


@cython.final
cdef class WordWriter:
    cdef char* _data
    cdef Py_ssize_t _size, _capacity

    cdef void clear(self) noexcept
    cdef int write_int(self, int64_t value) except -1
    cdef int write_float(self, double value) except -1
    cdef int write_block(self, object content) except -1
    cdef bytes to_bytes(self)
    cdef int _append(self, const void* source, Py_ssize_t size) except -1


@cython.final
cdef class WordReader:
    cdef Py_buffer _view
    cdef Py_ssize_t _offset

    cdef bint at_end(self) noexcept
    cdef int64_t read_int(self) except? -1
    cdef double read_float(self) except? -1
    cdef bytes read_bytes(self, int64_t size)
    cdef const char* _advance(self, int64_t size) except NULL


@cython.final
cdef class ChunkTask:
    cdef readonly tuple bounds
    cdef readonly object program_key
    cdef readonly bint asks_early, is_fast


@cython.final
cdef class ChunkResult:
    cdef readonly list times_s
    cdef readonly bint is_fast


@cython.final
cdef class ChunkRequest:
    pass


@cython.final
cdef class Batch:
    cdef readonly list entries, dropped_keys


@cython.final
cdef class Received:
    cdef readonly object worker, message, frames


@cython.final
cdef class Payload:
    cdef readonly list frames, large_frames
    cdef readonly long long size
    cdef object _memory_file, _files
    cdef object __weakref__


@cython.final
cdef class PacketCodec:
    cdef WordWriter _writer
    cdef object _accepted
    cdef bint _reads_workers

    cpdef bytes pack(self, message, Payload payload)
    cpdef tuple unpack(self, packet)
    cdef _write_message(self, message)
    cdef object _read_message(self, WordReader reader, bint may_be_batch)
    cdef Batch _read_batch(self, WordReader reader)
