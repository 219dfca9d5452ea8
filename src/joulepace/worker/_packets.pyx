"""A message of the chunk protocol and its payload, as every transport carries them.

A packet is in `words`: a code, the message's fields, and then each frame as a block. A large frame
is only its negated size there, and its bytes follow in whatever way suits the transport.
"""

cimport cython
from libc.stdint cimport int64_t
from posix.unistd cimport close

from joulepace.worker.chunk_messages cimport ChunkRequest, ChunkResult, ChunkTask
from joulepace.worker.words cimport Reader, Writer

import os

from joulepace.worker.payloads import frames as framing
from joulepace.wire.codec import MessageError, decode, encode
from joulepace.worker.messages import Ready

cdef enum:
    # The last stands for every other message, which is a block in the usual encoding.
    WORK, RESULT, REQUEST, ENCODED
cdef enum:
    NO_BODY = -1

ALIGNMENT = 64
cdef Py_ssize_t OWN_FRAME_BYTES = framing.OWN_FRAME_BYTES
cdef double LONGEST_S = 1e12


cdef inline bint is_large(Py_ssize_t size, long long size_so_far) noexcept:
    # Many small frames must not make a large packet either.
    return size >= OWN_FRAME_BYTES or (size_so_far > 4 * OWN_FRAME_BYTES and size > 0)


cdef class Descriptor:
    """Closed when dropped. A finalizer in Python would swallow a Ctrl-C that landed in it."""

    cdef readonly int number

    def __cinit__(self, int number):
        self.number = number

    def __dealloc__(self):
        close(self.number)


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class Payload:
    def __cinit__(self, frames=()):
        self.frames, self.large = frames if type(frames) is list else list(frames), []
        for frame in self.frames:
            self.size += len(frame)
            if is_large(len(frame), self.size):
                self.large.append(frame)

    def descriptor(self):
        if self._descriptor is None:
            descriptor = Descriptor(os.memfd_create("joulepace"))
            with open(descriptor.number, "wb", closefd=False) as file:
                for frame in self.large:
                    file.write(bytes(-file.tell() % ALIGNMENT))
                    file.write(frame)
            self._descriptor = descriptor
        return self._descriptor.number


NO_PAYLOAD = Payload()


@cython.final
cdef class PacketCodec:
    def __init__(self, accepted):
        self._accepted, self._from_workers, self._writer = accepted, Ready in accepted, Writer()

    cpdef bytes pack(self, message, Payload parcel):
        cdef Writer writer = self._writer
        cdef long long size = 0
        writer.start()
        if type(message) is ChunkTask:
            write_work(writer, <ChunkTask>message)
        elif type(message) is ChunkResult:
            write_result(writer, <ChunkResult>message)
        elif type(message) is ChunkRequest:
            writer.whole(REQUEST)
        else:
            writer.whole(ENCODED)
            writer.block(encode(message))
        for frame in parcel.frames:
            size += len(frame)
            if is_large(len(frame), size):
                writer.whole(-len(frame))
            else:
                writer.block(frame)
        return writer.written()

    cpdef tuple unpack(self, packet):
        cdef Reader reader = Reader.__new__(Reader, packet)
        cdef list listed = [], sizes = []
        cdef int64_t size
        try:
            message = self._read_message(reader)
            while not reader.is_over():
                size = reader.whole()
                if size < 0:
                    sizes.append(-<object>size)
                listed.append(None if size < 0 else reader.block(size))
        except ValueError as error:
            raise MessageError(f"not a packet ({error})") from None
        return message, listed, sizes

    cdef object _read_message(self, Reader reader):
        cdef int64_t code = reader.whole()
        if code == ENCODED:
            return decode(reader.block(reader.whole()), self._accepted)
        if code == WORK and not self._from_workers:
            return read_work(reader)
        if code == RESULT and self._from_workers:
            return read_result(reader)
        if code == REQUEST and self._from_workers:
            return ChunkRequest.__new__(ChunkRequest)
        raise ValueError("its code is unknown")


cdef write_work(Writer writer, ChunkTask work):
    writer.whole(WORK)
    writer.whole(work.asks_early)
    writer.whole(NO_BODY if work.body is None else <int64_t>work.body)
    writer.whole(work.is_plain)
    writer.whole(len(work.bounds))
    for bound in work.bounds:
        writer.whole(bound)


cdef ChunkTask read_work(Reader reader):
    cdef bint asks_early = reader.whole() != 0
    cdef int64_t at, key = reader.whole()
    cdef bint is_plain = reader.whole() != 0
    cdef int64_t count = reader.whole()
    bounds = tuple([reader.whole() for at in range(count)])
    return ChunkTask.__new__(ChunkTask, bounds, asks_early, None if key == NO_BODY else key, is_plain)


cdef write_result(Writer writer, ChunkResult result):
    writer.whole(RESULT)
    writer.whole(result.is_plain)
    writer.whole(len(result.times_s))
    for time_s in result.times_s:
        writer.real(time_s)


cdef ChunkResult read_result(Reader reader):
    cdef bint is_plain = reader.whole() != 0
    cdef int64_t at, count = reader.whole()
    cdef list times_s = []
    cdef double time_s
    for at in range(count):
        time_s = reader.real()
        if not 0 <= time_s < LONGEST_S:
            raise ValueError("a time is out of range")
        times_s.append(time_s)
    return ChunkResult.__new__(ChunkResult, times_s, is_plain)


def fill(listed, large):
    rest = iter(large)
    return [next(rest) if each is None else each for each in listed]
