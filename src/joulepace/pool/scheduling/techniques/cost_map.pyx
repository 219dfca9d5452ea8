# cython: cdivision=True
"""Where in the index range a loop spends its time, and how fast each worker is."""

from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.math cimport llround, pow, sqrt

from joulepace.pool.scheduling.techniques._sizers cimport Asked, Sizer

from joulepace.pool.scheduling.techniques import base

cdef enum:
    CELLS_PER_WORKER = 32

cdef double MIN_TIME_S = base.MIN_TIME_S
# How much of a timing's surprise is believed. More would chase noise.
cdef double GAIN = 0.3
# The same for speeds. Overrating a worker costs more than underrating it, so they fall faster.
cdef double FIRST_GAIN = 0.8, FALLING_GAIN = 0.6, RISING_GAIN = 0.25
# No cell counts as free, or it could never be found to have become costly.
cdef double LEAST_COST = 1e-3

cdef struct Stretch:
    Py_ssize_t seat
    double seconds
    # Shares of the work, as the map has it: before this stretch, and in it.
    double before, expected

cdef struct Seat:
    double speed, expected, found


cdef void* allocated(size_t size) except NULL:
    cdef void* memory = PyMem_Malloc(size)
    if not memory:
        raise MemoryError
    return memory


cdef inline double clipped(double value, double low, double high) noexcept:
    return min(max(value, low), high)


cdef class CostMap:
    cdef readonly long long updates
    cdef readonly double iteration_s
    cdef public double handling_s
    cdef Py_ssize_t _cells, _workers
    # The share of the work that lies before each edge of a cell.
    cdef double* _before
    cdef Seat* _seats

    def __cinit__(self, long long n, Py_ssize_t workers):
        cdef Py_ssize_t at
        self._cells, self._workers = min(n, CELLS_PER_WORKER * workers), workers
        self._before = <double*>allocated((self._cells + 1) * sizeof(double))
        self._seats = <Seat*>allocated(workers * sizeof(Seat))
        for at in range(self._cells + 1):
            self._before[at] = at / <double>self._cells
        for at in range(workers):
            self._seats[at].speed = 1

    def __dealloc__(self):
        PyMem_Free(self._before)
        PyMem_Free(self._seats)

    def speed(self, Py_ssize_t seat):
        return self._seats[seat % self._workers].speed

    def rescale(self, ratios):
        cdef Py_ssize_t at
        cdef double mean = 0
        for at in range(self._workers):
            self._seats[at].speed *= <double>ratios[at]
            mean += self._seats[at].speed / self._workers
        for at in range(self._workers):
            self._seats[at].speed /= mean
        self.iteration_s /= mean

    cpdef double work_before(self, double place):
        cdef double at = clipped(place, 0, 1) * self._cells
        cdef Py_ssize_t cell = min(<Py_ssize_t>at, self._cells - 1)
        return self._before[cell] + (at - cell) * (self._before[cell + 1] - self._before[cell])

    cdef double _place_of(self, double work):
        cdef Py_ssize_t low = 0, high = self._cells, middle
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self._before[middle] <= work else (low, middle)
        cdef double within = (work - self._before[low]) / (self._before[high] - self._before[low])
        return (low + within) / self._cells

    def learn(self, double n, timings):
        cdef list rows = []
        cdef double seconds
        cdef Py_ssize_t at, count = 0
        for worker, pieces, _, start in timings:
            for size, seconds in pieces:
                rows.append((start, size, worker, seconds))
                start += size
        rows.sort()
        cdef Stretch* stretches = <Stretch*>allocated(len(rows) * sizeof(Stretch))
        cdef Stretch* each
        try:
            for start, size, worker, seconds in rows:
                each, count = stretches + count, count + 1
                each.seat, each.seconds = worker % self._workers, seconds + MIN_TIME_S
                each.before = self.work_before(start / n)
                each.expected = max(self.work_before((start + size) / n) - each.before, 1e-300)
            self._learn_speeds(stretches, count)
            self.iteration_s = self._learn_costs(stretches, count) / n
        finally:
            PyMem_Free(stretches)
        self.updates += 1

    cdef double _work_s(self, Stretch* stretches, Py_ssize_t count):
        cdef double total_s = 0
        cdef Py_ssize_t at
        for at in range(count):
            total_s += stretches[at].seconds * self._seats[stretches[at].seat].speed
        return total_s

    cdef void _learn_speeds(self, Stretch* stretches, Py_ssize_t count):
        cdef double work_s = self._work_s(stretches, count), total = 0, surprise, gain
        cdef Seat* seat
        cdef Py_ssize_t at
        for at in range(self._workers):
            # A worker that did next to nothing has shown next to nothing.
            self._seats[at].expected = self._seats[at].found = 0.1 / self._workers
        for at in range(count):
            seat = self._seats + stretches[at].seat
            seat.expected += stretches[at].expected
            seat.found += stretches[at].seconds * seat.speed / work_s
        for at in range(self._workers):
            seat = self._seats + at
            surprise = clipped(seat.expected / seat.found, 0.25, 4)
            gain = FALLING_GAIN if surprise < 1 else RISING_GAIN
            gain = max(gain, FIRST_GAIN / (1 + self.updates))
            seat.speed *= pow(surprise, gain)
            seat.speed = clipped(seat.speed, 0.02, 50)
            total += seat.speed
        for at in range(self._workers):
            self._seats[at].speed *= self._workers / total

    cdef double _learn_costs(self, Stretch* stretches, Py_ssize_t count):
        """Scale the cells of each stretch towards its time. Returns the seconds of all work."""
        cdef double work_s = self._work_s(stretches, count)
        cdef double gain = max(GAIN, 1.0 / (1 + self.updates))
        cdef double old, found, believed, edge, passed = 0, last_edge = 0, total = 0
        cdef Py_ssize_t cell, at = 0
        for cell in range(1, self._cells + 1):
            old = self._before[cell]
            while True:
                found = stretches[at].seconds * self._seats[stretches[at].seat].speed / work_s
                believed = stretches[at].expected + gain * (found - stretches[at].expected)
                if at == count - 1 or old <= stretches[at + 1].before:
                    break
                at, passed = at + 1, passed + believed
            edge = passed + believed * min((old - stretches[at].before) / stretches[at].expected, 1)
            total += max(edge - last_edge, LEAST_COST / self._cells)
            self._before[cell], last_edge = total, edge
        for cell in range(1, self._cells + 1):
            self._before[cell] /= total
        return work_s


cdef class Pacer(Sizer):
    cdef CostMap _costs
    # All as shares of the work: of what remains for a batch, of the whole for the others.
    cdef double _share, _each, _least, _reach
    cdef long long _last

    def __init__(self, CostMap costs not None, double share):
        self._costs, self._share = costs, share

    cdef long long size_for(self, Asked asked) noexcept:
        cdef CostMap costs = self._costs
        cdef long long n = asked.n, workers = asked.workers, seat = asked.seat
        cdef long long remaining = asked.remaining, issued = asked.issued
        if issued % workers == 0:
            self._open_batch(n, workers, issued, 1 - costs.work_before(1 - remaining / <double>n))
        if issued == self._last:
            return remaining
        # From the batch's start, so that rounding does not add up.
        self._reach += max(self._each, self._least) * costs._seats[seat % costs._workers].speed
        if 1 - self._reach < self._least / 2:
            return remaining
        return llround(costs._place_of(self._reach) * n) - (n - remaining)

    cdef void _open_batch(self, long long n, long long workers, long long issued, double left):
        cdef double handling = self._costs.handling_s / max(self._costs.iteration_s * n, MIN_TIME_S)
        # Shorter chunks would queue at the dispatcher, or cost more than they balance. With k
        # chunks a call takes about k x handling + 1 / k, so a small loop goes to fewer workers.
        self._least = min(max(0.7 * workers, 5) * handling, sqrt(handling))
        cdef bint is_last = self._share == 1 or left / workers < self._least
        self._each = (1 if is_last else self._share) * left / workers
        self._last = issued + workers - 1 if self._share == 1 else -1
        self._reach = 1 - left
