# cython: boundscheck=False, wraparound=False, cdivision=True
"""Reads power rails and integrates their energy, all without the GIL."""

import os

from cpython.pythread cimport (
    WAIT_LOCK,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_type_lock,
)
from libc.math cimport NAN, ceil, isnan
from libc.stdlib cimport calloc, free
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec
from posix.unistd cimport close, read

from joulepace.hal.board import SensorFile

cdef extern from "pythread.h" nogil:
    int acquire "PyThread_acquire_lock"(PyThread_type_lock, int)
    void release "PyThread_release_lock"(PyThread_type_lock)

cdef extern from "<fcntl.h>" nogil:
    enum: O_RDONLY, O_CLOEXEC, O_NONBLOCK
    int open_file "open"(const char *, int)

cdef extern from "<poll.h>" nogil:
    enum: POLLIN
    struct pollfd:
        int fd
        short events
    int poll(pollfd *, unsigned long, int)

cdef enum:
    # Room for any 64-bit number and its newline.
    TEXT_BYTES = 32

cdef struct Channel:
    # One of these two is set.
    const char *path
    const float *cell
    double watts_per_unit
    double new_w
    double last_w
    double energy_j
    double covered_s
    double gap_s


cdef double read_number(const char *path) noexcept nogil:
    """An unsigned decimal, or NaN. `strtod` would follow the locale, and take "inf" and hex."""
    cdef char text[TEXT_BYTES]
    cdef Py_ssize_t size, index
    cdef double value = 0, scale = 1
    cdef bint after_point = False, has_digit = False
    # Opened for each sample, so that a sensor that vanishes and returns is followed.
    cdef int descriptor = open_file(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)
    if descriptor < 0:
        return NAN
    size = read(descriptor, text, TEXT_BYTES)
    close(descriptor)
    if size == TEXT_BYTES:
        return NAN
    while size > 0 and text[size - 1] in b" \r\n":
        size -= 1
    for index in range(size):
        if c'0' <= text[index] <= c'9':
            value = 10 * value + (text[index] - c'0')
            has_digit = True
            if after_point:
                scale *= 10
        elif text[index] == c'.' and not after_point:
            after_point = True
        else:
            return NAN
    return value / scale if has_digit else NAN


cdef double monotonic_s() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec + 1e-9 * now.tv_nsec


cdef class Sampler:
    """Integrates by trapezoids. A step adds to the gap instead, and no energy, if a reading at
    either end is missing or the step is longer than `max_step_s`.
    """

    cdef Channel *channels
    cdef int count
    cdef double period_s, max_step_s, max_power_w, last_s
    cdef PyThread_type_lock lock
    # Keeps alive what the channels point into.
    cdef list held

    def __cinit__(self, rails, double period_s, double max_step_s, double max_power_w):
        cdef const float[::1] cell
        cdef bytes path
        self.count = len(rails)
        self.channels = <Channel *> calloc(self.count + 1, sizeof(Channel))
        self.lock = PyThread_allocate_lock()
        if self.channels == NULL or self.lock == NULL:
            raise MemoryError
        self.period_s = period_s
        self.max_step_s = max_step_s
        self.max_power_w = max_power_w
        self.last_s = NAN
        self.held = []
        for index, rail in enumerate(rails):
            self.channels[index].last_w = NAN
            if isinstance(rail.source, SensorFile):
                path = os.fsencode(rail.source.path)
                self.held.append(path)
                self.channels[index].path = path
                self.channels[index].watts_per_unit = rail.source.watts_per_unit
            else:
                cell = rail.source
                self.held.append(cell)
                self.channels[index].cell = &cell[0]

    def __dealloc__(self):
        free(self.channels)
        if self.lock != NULL:
            PyThread_free_lock(self.lock)

    cdef void take(self, double now_s) noexcept nogil:
        cdef double step_s = now_s - self.last_s, power_w
        cdef Channel *channel
        cdef int index
        cdef bint any_power = False
        # The reads are outside the lock, so that a stuck I2C bus cannot stall `totals`.
        for index in range(self.count):
            channel = &self.channels[index]
            if channel.path != NULL:
                power_w = read_number(channel.path) * channel.watts_per_unit
            else:
                power_w = channel.cell[0]
            channel.new_w = power_w if 0 <= power_w <= self.max_power_w else NAN
            any_power |= channel.new_w > 0
        for index in range(self.count):
            channel = &self.channels[index]
            # A running board never draws nothing: all zeros mean sensors that do not work.
            power_w = channel.new_w if any_power else NAN
            acquire(self.lock, WAIT_LOCK)
            if step_s > 0:
                if step_s > self.max_step_s or isnan(power_w) or isnan(channel.last_w):
                    channel.gap_s += step_s
                else:
                    channel.energy_j += 0.5 * (channel.last_w + power_w) * step_s
                    channel.covered_s += step_s
            channel.last_w = power_w
            release(self.lock)
        self.last_s = now_s

    def sample(self, double now_s):
        """Take one sample, on the caller's clock."""
        with nogil:
            self.take(now_s)

    def run(self, int stop_fd):
        """Sample every period, on the monotonic clock, until `stop_fd` is readable."""
        cdef pollfd stop
        cdef double now_s, due_s = monotonic_s()
        stop.fd = stop_fd
        stop.events = POLLIN
        with nogil:
            while True:
                now_s = monotonic_s()
                if now_s >= due_s:
                    self.take(now_s)
                    now_s = monotonic_s()
                    due_s = max(due_s + self.period_s, now_s)
                if poll(&stop, 1, <int> ceil(1000 * (due_s - now_s))) > 0:
                    break

    def totals(self):
        """For each rail: joules, seconds covered, seconds of gap, and the last watts or NaN."""
        cdef Channel copy
        cdef int index
        result = []
        for index in range(self.count):
            with nogil:
                acquire(self.lock, WAIT_LOCK)
                copy = self.channels[index]
                release(self.lock)
            result.append((copy.energy_j, copy.covered_s, copy.gap_s, copy.last_w))
        return result
