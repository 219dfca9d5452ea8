cimport cython

from joulepace.worker.protocol._packets cimport WordWriter


@cython.final
cdef class FastPacker:
    cdef readonly list constant_keys, shared
    cdef object _find_shared
    cdef WordWriter _writer
    cdef dict _keys_by_id

    cpdef list pack(self, values)
    cdef bint _write_value(self, object value, list frames, int depth) except -1
    cdef bint _write_array(self, int code, object array, list frames) except -1


cpdef list unpack(frames, constants=*)
cpdef object mapping_of(array)
