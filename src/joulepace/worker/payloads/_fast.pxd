cimport cython

from joulepace.worker.words cimport Writer


@cython.final
cdef class Packer:
    cdef readonly list keys
    cdef Writer _writer
    cdef dict _keys_by_id

    cpdef list pack(self, values)
    cdef bint _describe(self, object value, list frames, int depth) except -1
    cdef bint _array(self, int code, object array, list frames) except -1


cpdef list unpack(frames, constants=*)
