# Reads the number of runnable tasks and each CPU's ticks from `/proc/stat`, without the GIL.

from libc.stdlib cimport realloc
from libc.string cimport memchr, strncmp, strrchr
from posix.unistd cimport pread

from joulepace.agent._polling cimport File, read_text

cdef extern from "<string.h>" nogil:
    void *memmem(const void *, size_t, const void *, size_t)

cdef enum:
    UNKNOWN = -1
    FIRST_ROOM_BYTES = 1 << 13
    MAX_ROOM_BYTES = 1 << 22
    # This is the most that a report may carry.
    MAX_TASKS = 1000000

cdef struct ProcStat:
    File file
    # The text ends with a zero byte.
    char *text
    Py_ssize_t size, room
    # The last count that had no newline after it, and so may have been half written.
    double unfinished

cdef struct CpuLine:
    double cpu, busy_ticks, total_ticks


cdef inline void read_stat(ProcStat *stat, double now_s) noexcept nogil:
    """Read the whole file. The text is empty if that fails."""
    cdef Py_ssize_t room
    cdef char *larger
    while True:
        if stat.room:
            stat.size = max(read_text(&stat.file, stat.text, stat.room - 1, now_s), 0)
            stat.text[stat.size] = 0
            if stat.size < stat.room - 1 or stat.room >= MAX_ROOM_BYTES:
                return
        room = max(2 * stat.room, <Py_ssize_t> FIRST_ROOM_BYTES)
        larger = <char *> realloc(stat.text, room)
        if larger == NULL:
            return
        stat.text = larger
        stat.room = room


cdef inline double take_number(const char **text) noexcept nogil:
    """Pass spaces and a whole number, and return that number or `UNKNOWN`."""
    cdef const char *at = text[0]
    cdef double value = 0
    while at[0] == c' ':
        at += 1
    text[0] = at
    if not c'0' <= at[0] <= c'9':
        return UNKNOWN
    while c'0' <= at[0] <= c'9':
        value = 10 * value + (at[0] - c'0')
        at += 1
    text[0] = at
    return value


cdef inline int procs_running(ProcStat *stat) noexcept nogil:
    """Return the count in the text that was read, or `UNKNOWN`."""
    if not stat.size:
        return UNKNOWN
    cdef const char *at = <const char *> memmem(stat.text, stat.size, b"procs_running ", 14)
    if at == NULL:
        return UNKNOWN
    at += 14
    cdef double count = take_number(&at), unfinished = stat.unfinished
    while at[0] == c' ':
        at += 1
    stat.unfinished = count if at[0] == 0 else <double> UNKNOWN
    if count <= <int> MAX_TASKS and (at[0] == c'\n' or (at[0] == 0 and count == unfinished)):
        return <int> count
    return UNKNOWN


cdef inline int loadavg_running(File *file, double now_s) noexcept nogil:
    """Return the same count from `/proc/loadavg`, as in "0.1 0.2 0.3 2/345 6789", or `UNKNOWN`."""
    cdef char text[128]
    cdef Py_ssize_t size = max(read_text(file, text, sizeof(text) - 1, now_s), 0)
    cdef const char *at = <const char *> memchr(text, c'/', size)
    if at == NULL:
        return UNKNOWN
    while at > &text[0] and at[-1] != c' ':
        at -= 1
    return <int> min(take_number(&at), <double> MAX_TASKS)


cdef inline bint is_runnable(int descriptor) noexcept nogil:
    """Tell from a thread's open `stat` file, as in "12 (name) R 1", whether it runs or waits to."""
    cdef char text[64]
    cdef Py_ssize_t size = max(pread(descriptor, text, sizeof(text) - 1, 0), 0)
    text[size] = 0
    # The name may hold brackets too.
    cdef const char *at = strrchr(text, c')')
    return at != NULL and at[1] == c' ' and at[2] == c'R'


cdef inline bint next_cpu(ProcStat *stat, Py_ssize_t *offset, CpuLine *line) noexcept nogil:
    """Parse the next whole line of one CPU from `offset` on, and return whether there was one."""
    cdef const char *at
    cdef const char *end
    cdef double ticks
    cdef int columns
    while offset[0] < stat.size:
        at = stat.text + offset[0]
        end = <const char *> memchr(at, c'\n', stat.size - offset[0])
        if end == NULL:
            break
        offset[0] = end + 1 - stat.text
        if strncmp(at, b"cpu", 3) != 0 or not c'0' <= at[3] <= c'9':
            continue
        at += 3
        line.cpu = take_number(&at)
        line.busy_ticks = line.total_ticks = columns = 0
        # Columns past the eighth repeat guest time. The fourth and fifth are idle and waiting.
        while columns < 8:
            ticks = take_number(&at)
            if ticks < 0:
                break
            line.total_ticks += ticks
            if columns != 3 and columns != 4:
                line.busy_ticks += ticks
            columns += 1
        if columns >= 4:
            return True
    return False
