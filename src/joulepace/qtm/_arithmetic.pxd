from libc.stdint cimport int32_t, uint32_t

cdef double *doubles(object array, Py_ssize_t count) except? NULL
cdef bint all_below(const int32_t *indices, Py_ssize_t length, uint32_t count) noexcept
