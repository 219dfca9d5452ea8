cimport cython

from joulepace.wire.words cimport Reader, Writer


@cython.final
cdef class Parcel:
    cdef readonly list frames, large
    cdef readonly long long size
    cdef object _descriptor


@cython.final
cdef class Packets:
    cdef Writer _writer
    cdef object _accepted
    cdef bint _from_workers

    cpdef bytes pack(self, message, Parcel parcel)
    cpdef tuple unpack(self, packet)
    cdef object _read_message(self, Reader reader)
