"""The packets in which every transport carries the chunk protocol, and its three hot messages.

A packet is a sequence of little-endian 64-bit words and blocks of bytes: a code, the message's
fields, and then each frame of the payload as a block. A large frame appears only as its negated
size, and its bytes follow in whatever way suits the transport. The format is not msgpack, which
would make a Python object of each number, at a higher cost than a small chunk has.

`_packets.pyi` documents the classes.
"""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_SetFromErrno
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy
from posix.unistd cimport close

from joulepace.wire.codec import Message, MessageError, decode, encode
from joulepace.worker.protocol.messages import DropConstant, Ready, StoreConstant
from joulepace.worker.protocol import frames as frames_module

cdef extern from "<endian.h>":
    uint64_t htole64(uint64_t value)
    uint64_t le64toh(uint64_t value)

cdef extern from "<sys/syscall.h>":
    """
    #include <unistd.h>
    /* By system call, since a Python built for an old C library has no os.memfd_create.
       The flag 1 is MFD_CLOEXEC. */
    static int create_memfd(void) { return syscall(__NR_memfd_create, "joulepace", 1); }
    """
    int create_memfd()

cdef enum:
    # ENCODED stands for every other message, which follows as a block of msgpack.
    TASK, RESULT, REQUEST, ENCODED, STORE, DROP, BATCH

ALIGNMENT = 64
cdef Py_ssize_t OWN_FRAME_BYTES = frames_module.OWN_FRAME_BYTES
cdef double MAX_PIECE_S = 1e12


@cython.final
cdef class WordWriter:
    """Builds a sequence of words and blocks. It keeps its memory from one use to the next."""

    def __dealloc__(self):
        PyMem_Free(self._data)

    cdef void clear(self) noexcept:
        self._size = 0

    cdef int write_int(self, int64_t value) except -1:
        cdef uint64_t word = htole64(<uint64_t>value)
        return self._append(&word, 8)

    cdef int write_float(self, double value) except -1:
        cdef int64_t bits = 0
        memcpy(&bits, &value, 8)
        return self.write_int(bits)

    cdef int write_block(self, object content) except -1:
        """Write the size of `content`, and then its bytes."""
        cdef Py_buffer view
        PyObject_GetBuffer(content, &view, PyBUF_SIMPLE)
        try:
            self.write_int(view.len)
            return self._append(view.buf, view.len)
        finally:
            PyBuffer_Release(&view)

    cdef bytes to_bytes(self):
        return PyBytes_FromStringAndSize(self._data, self._size)

    cdef int _append(self, const void* source, Py_ssize_t size) except -1:
        cdef void* grown
        if self._size + size > self._capacity:
            grown = PyMem_Realloc(self._data, 2 * (self._size + size))
            if not grown:
                raise MemoryError
            self._data = <char*>grown
            self._capacity = 2 * (self._size + size)
        memcpy(self._data + self._size, source, size)
        self._size += size
        return 0


@cython.final
@cython.freelist(4)
cdef class WordReader:
    """Reads what a `WordWriter` wrote. It raises `ValueError` rather than read past the end."""

    def __cinit__(self, content):
        PyObject_GetBuffer(content, &self._view, PyBUF_SIMPLE)

    def __dealloc__(self):
        PyBuffer_Release(&self._view)

    cdef bint at_end(self) noexcept:
        return self._offset == self._view.len

    cdef int64_t read_int(self) except? -1:
        cdef uint64_t word = 0
        memcpy(&word, self._advance(8), 8)
        return <int64_t>le64toh(word)

    cdef double read_float(self) except? -1:
        cdef int64_t bits = self.read_int()
        cdef double value = 0
        memcpy(&value, &bits, 8)
        return value

    cdef bytes read_bytes(self, int64_t size):
        return PyBytes_FromStringAndSize(self._advance(size), size)

    cdef const char* _advance(self, int64_t size) except NULL:
        if not 0 <= size <= self._view.len - self._offset:
            raise ValueError("it is cut short")
        self._offset += size
        return <char*>self._view.buf + self._offset - size


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class ChunkTask:
    kind = "work"

    def __cinit__(self, tuple bounds not None, bint asks_early, program_key, bint is_fast):
        self.bounds = bounds
        self.asks_early = asks_early
        self.program_key = program_key
        self.is_fast = is_fast


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class ChunkResult:
    kind = "result"

    def __cinit__(self, list times_s not None, bint is_fast):
        self.times_s = times_s
        self.is_fast = is_fast


@cython.final
cdef class ChunkRequest:
    kind = "request"


@cython.final
cdef class Batch:
    kind = "batch"

    def __cinit__(self, list entries not None, list dropped_keys not None):
        self.entries = entries
        self.dropped_keys = dropped_keys


LoopMessage = (
    Message | <object>ChunkTask | <object>ChunkResult | <object>ChunkRequest | <object>Batch
)


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Received:
    def __cinit__(self, worker, message, frames):
        self.worker = worker
        self.message = message
        self.frames = frames


@cython.final
cdef class MemoryFile:
    # It is closed in C, because a finalizer in Python would swallow a Ctrl-C that landed in it.
    cdef readonly int descriptor

    def __cinit__(self, int descriptor=-1):
        self.descriptor = create_memfd() if descriptor < 0 else descriptor
        if self.descriptor < 0:
            PyErr_SetFromErrno(OSError)

    def __dealloc__(self):
        if self.descriptor >= 0:
            close(self.descriptor)


cdef inline bint is_large(Py_ssize_t size, long long size_so_far) noexcept:
    # Many small frames must not make a large packet either.
    return size >= OWN_FRAME_BYTES or (size_so_far > 4 * OWN_FRAME_BYTES and size > 0)


@cython.final
@cython.no_gc
cdef class Payload:
    def __cinit__(self, frames=(), files=None):
        self._files = files
        self.frames = frames if type(frames) is list else list(frames)
        self.large_frames = []
        for frame in self.frames:
            self.size += len(frame)
            if is_large(len(frame), self.size):
                self.large_frames.append(frame)

    def descriptor(self):
        if self._memory_file is None:
            memory_file = MemoryFile() if self._files is None else self._files.take(self.size)
            with open(memory_file.descriptor, "wb", closefd=False) as file:
                for frame in self.large_frames:
                    file.write(bytes(-file.tell() % ALIGNMENT))
                    file.write(frame)
                file.truncate()
            self._memory_file = memory_file
        return self._memory_file.descriptor


NO_PAYLOAD = Payload()


@cython.final
cdef class PacketCodec:
    def __init__(self, accepted):
        self._accepted = accepted
        self._reads_workers = Ready in accepted
        self._writer = WordWriter()

    cpdef bytes pack(self, message, Payload payload):
        cdef WordWriter writer = self._writer
        cdef long long size = 0
        writer.clear()
        self._write_message(message)
        for frame in payload.frames:
            size += len(frame)
            if is_large(len(frame), size):
                writer.write_int(-len(frame))
            else:
                writer.write_block(frame)
        return writer.to_bytes()

    cpdef tuple unpack(self, packet):
        cdef WordReader reader = WordReader.__new__(WordReader, packet)
        cdef list frames = [], large_sizes = []
        cdef int64_t size
        try:
            message = self._read_message(reader, True)
            while not reader.at_end():
                size = reader.read_int()
                if size < 0:
                    large_sizes.append(-<object>size)
                    frames.append(None)
                else:
                    frames.append(reader.read_bytes(size))
        except ValueError as error:
            raise MessageError(f"not a packet ({error})") from None
        return message, frames, large_sizes

    cdef _write_message(self, message):
        cdef WordWriter writer = self._writer
        if type(message) is ChunkTask:
            write_task(writer, <ChunkTask>message)
        elif type(message) is ChunkResult:
            write_result(writer, <ChunkResult>message)
        elif type(message) is ChunkRequest:
            writer.write_int(REQUEST)
        elif type(message) is StoreConstant or type(message) is DropConstant:
            # These go in every call of a loop whose variables keep changing.
            writer.write_int(STORE if type(message) is StoreConstant else DROP)
            writer.write_int(message.key)
        elif type(message) is Batch:
            writer.write_int(BATCH)
            writer.write_int(len((<Batch>message).dropped_keys))
            writer.write_int(len((<Batch>message).entries))
            for key in (<Batch>message).dropped_keys:
                writer.write_int(key)
            for lane, inner, key, frame_count in (<Batch>message).entries:
                writer.write_int(lane)
                self._write_message(inner)
                writer.write_int(key)
                writer.write_int(frame_count)
        else:
            writer.write_int(ENCODED)
            writer.write_block(encode(message))

    cdef Batch _read_batch(self, WordReader reader):
        cdef int64_t _, key_count = reader.read_int(), entry_count = reader.read_int()
        cdef list entries = [], dropped_keys = [reader.read_int() for _ in range(key_count)]
        for _ in range(entry_count):
            lane = reader.read_int()
            message = self._read_message(reader, False)
            key = reader.read_int()
            frame_count = reader.read_int()
            if frame_count < 0:
                raise ValueError("a count is negative")
            entries.append((lane, message, key, frame_count))
        return Batch.__new__(Batch, entries, dropped_keys)

    cdef object _read_message(self, WordReader reader, bint may_be_batch):
        cdef int64_t code = reader.read_int()
        if code == BATCH and may_be_batch:
            return self._read_batch(reader)
        if code == ENCODED:
            return decode(reader.read_bytes(reader.read_int()), self._accepted)
        if code == TASK and not self._reads_workers:
            return read_task(reader)
        if code in (STORE, DROP) and not self._reads_workers:
            return (StoreConstant if code == STORE else DropConstant)(reader.read_int())
        if code == RESULT and self._reads_workers:
            return read_result(reader)
        if code == REQUEST and self._reads_workers:
            return ChunkRequest.__new__(ChunkRequest)
        raise ValueError("its code is unknown")


cdef write_task(WordWriter writer, ChunkTask task):
    writer.write_int(TASK)
    writer.write_int(task.asks_early)
    writer.write_int(task.program_key)
    writer.write_int(task.is_fast)
    writer.write_int(len(task.bounds))
    for bound in task.bounds:
        writer.write_int(bound)


cdef ChunkTask read_task(WordReader reader):
    cdef bint asks_early = reader.read_int() != 0
    cdef int64_t key = reader.read_int()
    cdef bint is_fast = reader.read_int() != 0
    cdef int64_t _, count = reader.read_int()
    bounds = tuple([reader.read_int() for _ in range(count)])
    return ChunkTask.__new__(ChunkTask, bounds, asks_early, key, is_fast)


cdef write_result(WordWriter writer, ChunkResult result):
    writer.write_int(RESULT)
    writer.write_int(result.is_fast)
    writer.write_int(len(result.times_s))
    for time_s in result.times_s:
        writer.write_float(time_s)


cdef ChunkResult read_result(WordReader reader):
    cdef bint is_fast = reader.read_int() != 0
    cdef int64_t _, count = reader.read_int()
    cdef list times_s = []
    cdef double time_s
    for _ in range(count):
        time_s = reader.read_float()
        if not 0 <= time_s < MAX_PIECE_S:
            raise ValueError("a time is out of range")
        times_s.append(time_s)
    return ChunkResult.__new__(ChunkResult, times_s, is_fast)


def fill_gaps(frames, large_frames):
    remaining = iter(large_frames)
    return [next(remaining) if frame is None else frame for frame in frames]
