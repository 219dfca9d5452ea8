from libc.stdint cimport int64_t

cdef struct Table:
    # Ascending.
    const int64_t *khz
    int size

cdef int ondemand(Table table, int load) noexcept nogil
cdef int conservative(Table table, int load, int now, int64_t *request_khz) noexcept nogil
cdef int schedutil(Table table, int util) noexcept nogil
