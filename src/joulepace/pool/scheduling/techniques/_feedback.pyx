# cython: cdivision=True
"""The techniques that only `auto` uses, which cut by time rather than by count.

A time-stepping loop costs about what it did a step ago, index by index. Sizing chunks from that is
Bull's feedback-guided scheduling (1998), here with unlike workers and a reserve for surprises.

`_feedback.pyi` documents the classes.
"""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.math cimport llround, pow, sqrt

from joulepace.pool.scheduling.techniques._sizers cimport SizeRequest, Sizer, ceil_div, probe_size

cdef enum:
    CELLS_PER_WORKER = 32

# A timer can read zero, and the formulas divide by times.
cdef double MIN_TIME_S = 1e-12
# A cost moves this far towards each new timing. More would chase noise.
cdef double COST_GAIN = 0.3
# So do speeds. Overrating a worker costs more than underrating it, so they fall faster.
cdef double FIRST_GAIN = 0.8, FALLING_GAIN = 0.6, RISING_GAIN = 0.25
# No cell counts as free, or it could never be found to have become costly.
cdef double MIN_COST = 1e-3
# A handling time that is too high is mostly a stall, so the estimate rises only by this factor.
cdef double MAX_HANDLING_GROWTH = 1.1

cdef struct TimedPiece:
    Py_ssize_t rank
    double seconds
    # These are shares of the work according to the map: before this piece, and in it.
    double before, expected

cdef struct WorkerSpeed:
    double speed
    # These are the worker's shares of one call's work: by the map, and as they were timed.
    double expected, found


cdef void* allocate(size_t size) except NULL:
    cdef void* memory = PyMem_Malloc(size)
    if not memory:
        raise MemoryError
    return memory


cdef inline double clip(double value, double low, double high) noexcept nogil:
    return min(max(value, low), high)


@cython.final
cdef class Survey(Sizer):
    cdef long long size_for(self, SizeRequest request) noexcept nogil:
        cdef long long doublings = min(request.issued // request.workers, 4)
        cdef long long size = min(ceil_div(probe_size(request), 16) << doublings, probe_size(request))
        return min(size, ceil_div(request.remaining, 2 * request.workers))


@cython.final
cdef class CostMap:
    cdef readonly long long updates
    cdef readonly double iteration_s, handling_s
    cdef Py_ssize_t _cells, _workers
    # This has the share of the work that lies before each edge of a cell.
    cdef double* _before
    cdef WorkerSpeed* _speeds

    def __cinit__(self, long long n, Py_ssize_t workers):
        cdef Py_ssize_t edge, rank
        self._cells = min(n, CELLS_PER_WORKER * workers)
        self._workers = workers
        self._before = <double*>allocate((self._cells + 1) * sizeof(double))
        self._speeds = <WorkerSpeed*>allocate(workers * sizeof(WorkerSpeed))
        for edge in range(self._cells + 1):
            self._before[edge] = edge / <double>self._cells
        for rank in range(workers):
            self._speeds[rank].speed = 1

    def __dealloc__(self):
        PyMem_Free(self._before)
        PyMem_Free(self._speeds)

    cpdef double speed(self, Py_ssize_t rank) noexcept nogil:
        return self._speeds[rank % self._workers].speed

    def rescale(self, ratios):
        cdef Py_ssize_t rank
        cdef double mean = 0
        for rank in range(self._workers):
            self._speeds[rank].speed *= <double>ratios[rank]
            mean += self._speeds[rank].speed / self._workers
        for rank in range(self._workers):
            self._speeds[rank].speed /= mean
        self.iteration_s /= mean

    cpdef double work_before(self, double position) noexcept nogil:
        cdef double in_cells = clip(position, 0, 1) * self._cells
        cdef Py_ssize_t cell = min(<Py_ssize_t>in_cells, self._cells - 1)
        cdef double cell_work = self._before[cell + 1] - self._before[cell]
        return self._before[cell] + (in_cells - cell) * cell_work

    cdef double position_of(self, double work) noexcept nogil:
        """Return the position before which this share of the work lies."""
        cdef Py_ssize_t low = 0, high = self._cells, middle
        while high - low > 1:
            middle = (low + high) // 2
            if self._before[middle] <= work:
                low = middle
            else:
                high = middle
        cdef double within = (work - self._before[low]) / (self._before[high] - self._before[low])
        return (low + within) / self._cells

    def learn(self, double n, timings):
        cdef list rows = []
        cdef double seconds
        cdef Py_ssize_t index, count
        for rank, own_pieces, _, start in timings:
            for size, seconds in own_pieces:
                rows.append((start, size, rank, seconds))
                start += size
        rows.sort()
        count = len(rows)
        cdef TimedPiece* pieces = <TimedPiece*>allocate(count * sizeof(TimedPiece))
        cdef TimedPiece* piece
        try:
            for index in range(count):
                start, size, rank, seconds = rows[index]
                piece = pieces + index
                piece.rank = rank % self._workers
                piece.seconds = seconds + MIN_TIME_S
                piece.before = self.work_before(start / n)
                piece.expected = max(self.work_before((start + size) / n) - piece.before, 1e-300)
            self._learn_speeds(pieces, count)
            self.iteration_s = self._learn_costs(pieces, count) / n
        finally:
            PyMem_Free(pieces)
        self.updates += 1

    def learn_handling(self, double handling_s):
        if self.handling_s:
            handling_s = min(handling_s, MAX_HANDLING_GROWTH * self.handling_s)
        self.handling_s = handling_s

    cdef double _work_s(self, TimedPiece* pieces, Py_ssize_t count) noexcept:
        """Return the time that the pieces would take on one worker of speed 1."""
        cdef double total_s = 0
        cdef Py_ssize_t index
        for index in range(count):
            total_s += pieces[index].seconds * self._speeds[pieces[index].rank].speed
        return total_s

    cdef void _learn_speeds(self, TimedPiece* pieces, Py_ssize_t count) noexcept:
        cdef double work_s = self._work_s(pieces, count), total = 0, ratio, gain
        cdef WorkerSpeed* worker
        cdef Py_ssize_t rank, index
        for rank in range(self._workers):
            # A worker that did next to nothing has shown next to nothing.
            self._speeds[rank].expected = self._speeds[rank].found = 0.1 / self._workers
        for index in range(count):
            worker = self._speeds + pieces[index].rank
            worker.expected += pieces[index].expected
            worker.found += pieces[index].seconds * worker.speed / work_s
        for rank in range(self._workers):
            worker = self._speeds + rank
            ratio = clip(worker.expected / worker.found, 0.25, 4)
            gain = FALLING_GAIN if ratio < 1 else RISING_GAIN
            gain = max(gain, FIRST_GAIN / (1 + self.updates))
            worker.speed = clip(worker.speed * pow(ratio, gain), 0.02, 50)
            total += worker.speed
        for rank in range(self._workers):
            self._speeds[rank].speed *= self._workers / total

    cdef double _learn_costs(self, TimedPiece* pieces, Py_ssize_t count) noexcept:
        """Scale the cells of each piece towards its time, and return the seconds of all work."""
        cdef double work_s = self._work_s(pieces, count)
        cdef double gain = max(COST_GAIN, 1.0 / (1 + self.updates))
        cdef double old_edge, found, believed, edge, passed = 0, last_edge = 0, total = 0
        cdef Py_ssize_t cell, index = 0
        for cell in range(1, self._cells + 1):
            old_edge = self._before[cell]
            while True:
                found = pieces[index].seconds * self._speeds[pieces[index].rank].speed / work_s
                believed = pieces[index].expected + gain * (found - pieces[index].expected)
                if index == count - 1 or old_edge <= pieces[index + 1].before:
                    break
                index += 1
                passed += believed
            edge = passed + believed * min(
                (old_edge - pieces[index].before) / pieces[index].expected, 1
            )
            total += max(edge - last_edge, MIN_COST / self._cells)
            self._before[cell] = total
            last_edge = edge
        for cell in range(1, self._cells + 1):
            self._before[cell] /= total
        return work_s


@cython.final
cdef class Paced(Sizer):
    cdef CostMap _costs
    # This is the share of the remaining work that one batch gets.
    cdef double _batch_share
    # These are shares of the whole work: a chunk of this batch, the smallest, and all so far.
    cdef double _chunk_work, _min_work, _issued_work
    # The chunk with this number takes all that remains.
    cdef long long _last_chunk

    def __init__(self, CostMap costs not None, double share):
        self._costs = costs
        self._batch_share = share

    cdef long long size_for(self, SizeRequest request) noexcept nogil:
        if request.issued % request.workers == 0:
            self._open_batch(request)
        if request.issued == self._last_chunk:
            return request.remaining
        cdef double speed = self._costs.speed(request.rank)
        # It is summed from the batch's start, so that rounding does not add up.
        self._issued_work += max(self._chunk_work, self._min_work) * speed
        if 1 - self._issued_work < self._min_work / 2:
            return request.remaining
        cdef long long stop = llround(self._costs.position_of(self._issued_work) * request.n)
        return max(stop - (request.n - request.remaining), 0)

    cdef void _open_batch(self, SizeRequest request) noexcept nogil:
        cdef long long workers = request.workers
        cdef double work_left = 1 - self._costs.work_before(1 - request.remaining / <double>request.n)
        cdef double work_s = max(self._costs.iteration_s * request.n, MIN_TIME_S)
        cdef double handling = self._costs.handling_s / work_s
        # Shorter chunks would queue at the dispatcher, or cost more than they balance. With k
        # chunks a call takes about k x handling + 1 / k, so a small loop goes to fewer workers.
        self._min_work = min(max(0.7 * workers, 5) * handling, sqrt(handling))
        cdef bint is_last = self._batch_share == 1 or work_left / workers < self._min_work
        self._chunk_work = (1 if is_last else self._batch_share) * work_left / workers
        self._last_chunk = request.issued + workers - 1 if self._batch_share == 1 else -1
        self._issued_work = 1 - work_left
