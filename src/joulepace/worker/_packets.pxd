cimport cython

from joulepace.worker.words cimport Reader, Writer


@cython.final
cdef class Payload:
    cdef readonly list frames, large
    cdef readonly long long size
    cdef object _descriptor


@cython.final
cdef class PacketCodec:
    cdef Writer _writer
    cdef object _accepted
    cdef bint _from_workers

    cpdef bytes pack(self, message, Payload parcel)
    cpdef tuple unpack(self, packet)
    cdef object _read_message(self, Reader reader)
