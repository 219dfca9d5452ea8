# Writes a frequency to a policy's cpufreq files, without the GIL, and never after a deadline.

from libc.errno cimport EIO, errno
from libc.stdio cimport snprintf
from libc.stdlib cimport atoi
from posix.unistd cimport close, ftruncate, write

from joulepace.agent._polling cimport (
    O_CLOEXEC, O_NONBLOCK, O_WRONLY, TEXT_BYTES, File, close_file, monotonic_s, open_file,
    read_text,
)

cdef struct SpeedFiles:
    # These are the two limits, or `scaling_setspeed` and NULL.
    const char *low_path
    const char *high_path
    double deadline_s
    # These describe the last write that failed.
    const char *failed_path
    int error


cdef inline bint write_khz(SpeedFiles *files, const char *path, int khz) noexcept nogil:
    cdef char text[TEXT_BYTES]
    cdef int size = snprintf(text, TEXT_BYTES, b"%d\n", khz)
    cdef int descriptor = open_file(path, O_WRONLY | O_CLOEXEC | O_NONBLOCK)
    cdef int error = errno if descriptor < 0 else 0
    cdef Py_ssize_t written
    if descriptor >= 0:
        # The clock is read last, since the process may have been stopped for any time.
        if monotonic_s() >= files.deadline_s:
            close(descriptor)
            return False
        written = write(descriptor, text, size)
        if written != size:
            error = errno if written < 0 else EIO
        # An ordinary file is cut afterwards, so that no reader finds it empty. Sysfs ignores it.
        elif ftruncate(descriptor, size) != 0:
            pass
        close(descriptor)
    if error:
        files.failed_path = path
        files.error = error
    return not error


cdef inline bint write_minimum(SpeedFiles *files, int khz) noexcept nogil:
    """Write the lower limit. Older kernels refuse one above a thermal cap, and get the cap."""
    cdef File file
    cdef char text[TEXT_BYTES]
    if write_khz(files, files.low_path, khz):
        return True
    file.path = files.high_path
    file.is_open = False
    text[max(read_text(&file, text, TEXT_BYTES - 1, 0), 0)] = 0
    close_file(&file)
    return 0 < atoi(text) < khz and write_khz(files, files.low_path, atoi(text))


cdef inline bint write_speed(SpeedFiles *files, int before_khz, int khz) noexcept nogil:
    """Set a frequency, and return whether that worked. `before_khz` is zero if it is unknown."""
    cdef bint is_done
    if files.high_path == NULL:
        is_done = write_khz(files, files.low_path, khz)
    elif khz > before_khz and write_khz(files, files.high_path, khz):
        # The limits move in the order that keeps them from crossing.
        is_done = write_minimum(files, khz)
    else:
        is_done = write_minimum(files, khz) and write_khz(files, files.high_path, khz)
    if is_done:
        files.error = 0
    return is_done
