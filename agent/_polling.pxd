# What the agent's compiled threads share: kernel files that stay open, the clock, locks and waits.

from cpython.pythread cimport PyThread_type_lock
from posix.stat cimport fstat, struct_stat
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec
from posix.unistd cimport close, pread

cdef extern from "pythread.h" nogil:
    int acquire "PyThread_acquire_lock"(PyThread_type_lock, int)
    void release "PyThread_release_lock"(PyThread_type_lock)

cdef extern from "<fcntl.h>" nogil:
    enum: O_RDONLY, O_WRONLY, O_CLOEXEC, O_NONBLOCK
    int open_file "open"(const char *, int)

cdef extern from "<poll.h>" nogil:
    enum: POLLIN
    struct pollfd:
        int fd
        short events
    int poll(pollfd *, unsigned long, int)

cdef enum:
    # This is room for any 64-bit number and its newline.
    TEXT_BYTES = 32
    # A file stays open for this long, since opening costs several reads. One that is removed or
    # replaced is noticed at once, and one whose folder has moved after this time.
    KEEP_OPEN_MS = 250

# A file that is kept open between reads.
cdef struct File:
    const char *path
    bint is_open
    int descriptor
    double opened_s


cdef inline void close_file(File *file) noexcept nogil:
    if file.is_open:
        close(file.descriptor)
        file.is_open = False


cdef inline Py_ssize_t read_text(File *file, char *text, size_t room, double now_s) noexcept nogil:
    """Read the file from its start into `text`, and return the length, or -1 on failure."""
    cdef struct_stat status
    cdef Py_ssize_t size
    if file.is_open and not (
        0 <= 1000 * (now_s - file.opened_s) < <int> KEEP_OPEN_MS
        and fstat(file.descriptor, &status) == 0
        and status.st_nlink > 0
    ):
        close_file(file)
    if not file.is_open:
        file.descriptor = open_file(file.path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)
        if file.descriptor < 0:
            return -1
        file.is_open = True
        file.opened_s = now_s
    # At offset 0, sysfs asks the driver afresh. A removed attribute keeps its link, and fails here.
    size = pread(file.descriptor, text, room, 0)
    if size < 0:
        close_file(file)
    return size


cdef inline double monotonic_s() noexcept nogil:
    """Return the monotonic time, here so that the agent needs no other compiled module."""
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec + 1e-9 * now.tv_nsec
