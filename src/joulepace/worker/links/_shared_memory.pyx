"""The link to a worker on this machine: two ring buffers in shared memory, and a socket pair.

The rings carry the messages. The socket wakes a reader that sleeps, carries the descriptors of
large payloads, and shows when the peer has gone. Nothing has a name, so no other process can reach
the link, and nothing is left behind after SIGKILL.

A record in a ring is a count, that many sizes, and the frames. A count of 0 sends the reader back
to the start. Flags and positions are read and written with sequential consistency, so either the
writer sees that the reader sleeps, or the reader sees the record.

`_shared_memory.pyi` documents the classes.
"""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytearray cimport PyByteArray_FromStringAndSize
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_SetFromErrno
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport uint32_t
from posix.mman cimport MAP_FAILED, MAP_SHARED, PROT_READ, PROT_WRITE, mmap, munmap

from joulepace.worker.protocol._packets cimport ChunkResult, PacketCodec, Payload, Received
from joulepace.common.atomics cimport load, relax, sched_yield, swap
from joulepace.common.clock cimport monotonic_s

import os
import select
import socket
import time
from collections import deque

from joulepace.common.errors import InputError
from joulepace.worker.protocol._packets import NO_PAYLOAD, MemoryFile, fill_gaps
from joulepace.worker.links import descriptors

cdef extern from * nogil:
    """
    /* The reader's cache still holds these lines. Where two cores share no cache, taking each line
       back makes a plain copy seven times as slow as one that goes past the caches. */
    #include <stdint.h>
    #include <string.h>
    #ifdef __SSE2__
    #include <emmintrin.h>
    static void copy_uncached(char *to, const char *from, size_t size) {
        size_t offset = 0;
        if (size >= 2048) {
            offset = -(uintptr_t)to % 64;
            memcpy(to, from, offset);
            for (size_t stop = size - (size - offset) % 64; offset < stop; offset += 16)
                _mm_stream_si128((__m128i *)(to + offset),
                                 _mm_loadu_si128((__m128i *)(from + offset)));
            _mm_sfence();
        }
        memcpy(to + offset, from + offset, size - offset);
    }
    #else
    #define copy_uncached memcpy
    #endif
    """
    void copy_uncached(char* to, const char* source, size_t size)

cdef enum:
    CAPACITY_BYTES = 1 << 21
    # A record of this size always fits an empty ring.
    MAX_RECORD = (CAPACITY_BYTES >> 1) - 8192
    # Up to this size, a copy for each worker is cheaper than new pages that they all share.
    MAX_INLINE_BYTES = MAX_RECORD >> 1
    MAX_INLINE_FRAMES = 1000
    # An empty ring starts over beyond this, so that its pages stay few and in the cache.
    WARM_BYTES = 1 << 15
    CACHE_LINE_BYTES = 64

cdef struct Ring:
    # Each of the three is on a cache line of its own, and only its first word is used.
    uint32_t write_offset[32]
    uint32_t read_offset[32]
    uint32_t reader_sleeps[32]
    char data[CAPACITY_BYTES]

MEMORY_BYTES = 2 * sizeof(Ring)
MAX_RECORD_BYTES = MAX_RECORD
# Waking a process takes far longer than a small chunk, so a wait starts with a spin this long.
SPIN_S = 0.001
# After this long a spin offers its core to others, one of whom may be the process that it awaits.
cdef double SPIN_BEFORE_YIELD_S = 150e-6
cdef Payload EMPTY = NO_PAYLOAD


cdef inline size_t round_up_to_line(size_t size) noexcept nogil:
    return (size + CACHE_LINE_BYTES - 1) // CACHE_LINE_BYTES * CACHE_LINE_BYTES


cdef inline bint has_record(Ring* ring) noexcept nogil:
    return load(ring.write_offset) != ring.read_offset[0]


@cython.final
cdef class RingPair:
    cdef Ring* _memory
    cdef Ring* _outgoing
    cdef Ring* incoming

    def __cinit__(self, int descriptor, bint is_creator):
        cdef void* memory = mmap(
            NULL, 2 * sizeof(Ring), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0
        )
        if memory == MAP_FAILED:
            PyErr_SetFromErrno(OSError)
        self._memory = <Ring*>memory
        self._outgoing = &self._memory[1 if is_creator else 0]
        self.incoming = &self._memory[0 if is_creator else 1]

    def __dealloc__(self):
        if self._memory:
            munmap(self._memory, 2 * sizeof(Ring))

    cpdef bint put(self, list frames) except -1:
        cdef Ring* ring = self._outgoing
        cdef size_t index, count = len(frames), size = 4 * (count + 1)
        for frame in frames:
            size += len(frame)
        size = round_up_to_line(size)
        cdef size_t start = ring.write_offset[0], read_offset = load(ring.read_offset)
        cdef bint is_worth_rewinding = start == read_offset and start > WARM_BYTES and size < start
        if start < read_offset:
            if start + size >= read_offset:
                return False
        elif start + size >= CAPACITY_BYTES or is_worth_rewinding:
            if size >= read_offset:
                return False
            (<uint32_t*>(ring.data + start))[0] = 0
            start = 0
        cdef uint32_t* header = <uint32_t*>(ring.data + start)
        cdef char* target = <char*>(header + count + 1)
        cdef Py_buffer view
        header[0] = count
        for index in range(count):
            frame = frames[index]
            header[index + 1] = len(frame)
            PyObject_GetBuffer(frame, &view, PyBUF_SIMPLE)
            copy_uncached(target, <char*>view.buf, header[index + 1])
            PyBuffer_Release(&view)
            target += header[index + 1]
        swap(ring.write_offset, start + size)
        return True

    cpdef list take(self):
        cdef Ring* ring = self.incoming
        cdef size_t index, start = ring.read_offset[0]
        if not has_record(ring):
            return None
        if not (<uint32_t*>(ring.data + start))[0]:
            start = 0
        cdef uint32_t* header = <uint32_t*>(ring.data + start)
        cdef char* source = <char*>(header + header[0] + 1)
        frames = [PyBytes_FromStringAndSize(source, header[1])]
        source += header[1]
        for index in range(2, <size_t>header[0] + 1):
            frames.append(PyByteArray_FromStringAndSize(source, header[index]))
            source += header[index]
        swap(ring.read_offset, round_up_to_line(source - ring.data))
        return frames

    cdef bint must_wake_reader(self) noexcept:
        """Tell whether the reader sleeps. That is true only once for each of its sleeps."""
        cdef uint32_t* flag = self._outgoing.reader_sleeps
        return load(flag) != 0 and swap(flag, 0) != 0


@cython.final
cdef class Channel:
    cdef readonly object socket
    cdef readonly bint has_backlog
    cdef RingPair rings
    cdef PacketCodec _codec
    # Each entry is a record that found no room, or a payload whose descriptor is to be sent.
    cdef object _backlog
    cdef object _received_descriptors

    def __init__(self, connection, RingPair rings, accepted):
        connection.setblocking(False)
        self.socket = connection
        self.rings = rings
        self._codec = PacketCodec(accepted)
        self._backlog = deque()
        self._received_descriptors = deque()

    @staticmethod
    def create(accepted):
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        return Channel.create_on(ours, accepted), theirs

    @staticmethod
    def create_on(connection, accepted):
        memory = MemoryFile()
        os.ftruncate(memory.descriptor, MEMORY_BYTES)
        socket.send_fds(connection, [b"m"], [memory.descriptor])
        return Channel(connection, RingPair(memory.descriptor, True), accepted)

    @staticmethod
    def join(connection, accepted):
        received = socket.recv_fds(connection, 1, 1)[1]
        if not received:
            raise EOFError
        descriptor = received[0]
        try:
            return Channel(connection, RingPair(descriptor, False), accepted)
        finally:
            os.close(descriptor)

    cpdef bint send(self, message, Payload payload) except -1:
        cdef list record
        cdef bint needs_descriptor = False
        if payload.size > MAX_INLINE_BYTES or len(payload.frames) > MAX_INLINE_FRAMES:
            record = [self._codec.pack(message, payload)]
            needs_descriptor = len(payload.large_frames) > 0
        else:
            record = [self._codec.pack(message, EMPTY)]
            record.extend(payload.frames)
        if len(record[0]) > MAX_INLINE_BYTES:
            raise InputError("a chunk has too many pieces or arguments; pass them in one list")
        if needs_descriptor or self.has_backlog or not self.rings.put(record):
            if needs_descriptor:
                self._backlog.append(payload)
            self._backlog.append(record)
            self.flush()
        else:
            self._wake_reader()
        return not self.has_backlog

    cpdef flush(self):
        self.has_backlog = True
        while self._backlog and self._try_to_send(self._backlog[0]):
            self._backlog.popleft()
        self.has_backlog = len(self._backlog) > 0
        self._wake_reader()

    cpdef tuple take(self):
        cdef list frames, large_sizes, record = self.rings.take()
        if record is None:
            return None
        message, frames, large_sizes = self._codec.unpack(record.pop(0))
        if not large_sizes:
            return message, frames or record
        while not self._received_descriptors:
            self.read_socket()
        # The arrays of a pickled result go on to the user, who may keep thousands of them.
        may_map = type(message) is not ChunkResult or message.is_fast
        descriptor = self._received_descriptors.popleft()
        return message, fill_gaps(frames, descriptors.read_frames(descriptor, large_sizes, may_map))

    cpdef read_socket(self):
        self._received_descriptors.extend(descriptors.receive(self.socket))

    def close(self):
        self.socket.close()
        while self._received_descriptors:
            os.close(self._received_descriptors.pop())

    cdef bint _try_to_send(self, entry) except -1:
        if type(entry) is Payload:
            return descriptors.try_to_send(self.socket, entry.descriptor())
        return self.rings.put(entry)

    cdef _wake_reader(self):
        if self.rings.must_wake_reader():
            descriptors.wake(self.socket)


@cython.final
cdef class ChannelPoller:
    # The list keeps the rings mapped.
    cdef list _channels, _senders
    cdef Ring** _rings
    cdef int _count

    def __cinit__(self, channels, senders):
        cdef Channel channel
        self._channels = list(channels)
        self._senders = list(senders)
        self._rings = <Ring**>PyMem_Malloc(len(self._channels) * sizeof(Ring*))
        if not self._rings:
            raise MemoryError
        for channel in self._channels:
            self._rings[self._count] = channel.rings.incoming
            self._count += 1

    def __dealloc__(self):
        PyMem_Free(self._rings)

    def receive(self, double spin_s):
        cdef list received = []
        cdef Channel channel
        cdef tuple item
        cdef int index
        self.spin(spin_s)
        for index in range(self._count):
            channel = self._channels[index]
            while has_record(self._rings[index]):
                item = channel.take()
                received.append(Received.__new__(Received, self._senders[index], item[0], item[1]))
        return received

    cpdef bint set_sleeping(self, bint is_sleeping) except -1:
        cdef int index
        for index in range(self._count):
            swap(self._rings[index].reader_sleeps, is_sleeping)
        return not self._has_any_record()

    cdef void spin(self, double spin_s) noexcept:
        """Wait without sleeping until a ring has a record, for at most `spin_s`."""
        cdef double started_s, spun_s = 0
        if spin_s <= 0 or self._has_any_record():
            return
        with nogil:
            started_s = monotonic_s()
            while spun_s < spin_s and not self._has_any_record():
                if spun_s < SPIN_BEFORE_YIELD_S:
                    relax()
                else:
                    sched_yield()
                spun_s = monotonic_s() - started_s

    cdef bint _has_any_record(self) noexcept nogil:
        cdef int index
        for index in range(self._count):
            if has_record(self._rings[index]):
                return True
        return False


@cython.final
cdef class WorkerChannel:
    cdef Channel _channel
    cdef ChannelPoller _poller
    cdef double _spin_s
    cdef object _socket_poll

    def __init__(self, Channel channel, double spin_s):
        self._channel = channel
        self._spin_s = spin_s
        self._poller = ChannelPoller([channel], [None])
        self._socket_poll = select.poll()
        self._socket_poll.register(channel.socket, select.POLLIN)

    def send(self, message, Payload payload=EMPTY):
        self._channel.send(message, payload)
        while self._channel.has_backlog:
            time.sleep(SPIN_S)
            self._channel.flush()

    def receive(self):
        self._poller.spin(self._spin_s)
        received = self._channel.take()
        while received is None:
            if self._poller.set_sleeping(True):
                self._socket_poll.poll()
                self._channel.read_socket()
            self._poller.set_sleeping(False)
            received = self._channel.take()
        return received
