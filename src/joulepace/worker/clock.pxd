cpdef double now_s() noexcept nogil
