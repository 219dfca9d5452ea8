# cython: boundscheck=False, wraparound=False, cdivision=True
"""The frequency that each of Linux 6.12's governors picks, at its default tuning.

Each returns an index into the table. Arithmetic is in whole numbers, as in the kernel.
"""

from array import array

cdef enum:
    ONDEMAND_UP = 95
    CONSERVATIVE_UP = 80
    CONSERVATIVE_DOWN = 20
    CONSERVATIVE_STEP_PERCENT = 5
    CAPACITY = 1024


cdef int round_up(Table table, int64_t khz) noexcept nogil:
    cdef int index = 0
    while index < table.size - 1 and table.khz[index] < khz:
        index += 1
    return index


cdef int round_down(Table table, int64_t khz) noexcept nogil:
    cdef int index = round_up(table, khz)
    return index - 1 if index and table.khz[index] > khz else index


cdef int ondemand(Table table, int load) noexcept nogil:
    """`load` is the busiest CPU's, in percent."""
    cdef int64_t low = table.khz[0], khz = low + load * (table.khz[table.size - 1] - low) // 100
    cdef int below = round_down(table, khz), above = round_up(table, khz)
    if load > ONDEMAND_UP:
        return table.size - 1
    return above if table.khz[above] - khz < khz - table.khz[below] else below


cdef int conservative(Table table, int load, int now, int64_t *request_khz) noexcept nogil:
    """It keeps an unrounded request between calls."""
    cdef int64_t top = table.khz[table.size - 1], step = top * CONSERVATIVE_STEP_PERCENT // 100
    if load > CONSERVATIVE_UP:
        request_khz[0] = min(request_khz[0] + step, top)
        return round_down(table, request_khz[0])
    if load < CONSERVATIVE_DOWN:
        request_khz[0] = max(request_khz[0] - step, table.khz[0])
        return round_up(table, request_khz[0])
    return now


cdef int schedutil(Table table, int util) noexcept nogil:
    """`util` is the busiest CPU's, out of 1024."""
    return round_up(table, table.khz[table.size - 1] * (util + util // 4) // CAPACITY)


def trace(str name, freqs_khz, inputs):
    """The frequencies that a governor picks for a series of inputs, starting from the slowest."""
    cdef const long long[::1] khz = array("q", freqs_khz)
    cdef Table table = Table(<const int64_t *> &khz[0], khz.shape[0])
    cdef int64_t request_khz = khz[0]
    cdef int index = 0
    picked = []
    for value in inputs:
        if name == "conservative":
            index = conservative(table, value, index, &request_khz)
        else:
            index = ondemand(table, value) if name == "ondemand" else schedutil(table, value)
        picked.append(khz[index])
    return picked
