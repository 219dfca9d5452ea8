# cython: cdivision=True
"""The published techniques, compiled so that threads can ask them without the interpreter.

docs/schedules.md has the formulas, and `_sizers.pyi` documents the classes.
"""

from cpython.mem cimport PyMem_Free, PyMem_Malloc, PyMem_Realloc
from libc.math cimport ceil, floor, log, log2, pow, sqrt
from libc.string cimport memset

import operator
import statistics

from joulepace.common.errors import InputError
from joulepace.pool.scheduling.techniques import base

cdef enum:
    # A body takes a range, so single iterations cannot be timed. A few pieces of a chunk can.
    TIMED_PIECES = 4
    # The overhead of a chunk is the median over this many of the latest.
    KEPT_OVERHEADS = 255

cdef double MIN_TIME_S = base.MIN_TIME_S
cdef object Timing = base.Timing, Turn = base.Turn
# A named tuple's own constructor is a Python function, and three times as slow.
cdef object new_tuple = tuple.__new__

# These sums give the mean and the variance of one iteration's time. The mean of n independent
# iterations has 1/n of their variance, so each piece is weighted by its size.
cdef struct IterationTimes:
    double pieces, iterations, total_s, squares_s2

# In these sums, the k-th sample has the weight k.
cdef struct WeightedSums:
    double samples, iterations, seconds

cdef struct WorkerTimes:
    IterationTimes in_call
    WeightedSums weighted
    double batch_speed


cdef void add_pieces(
    IterationTimes* times, const TimedChunk* chunk, bint with_overhead
) noexcept nogil:
    cdef double size, seconds, overhead_s = chunk.overhead_s if with_overhead else 0
    cdef long long piece
    for piece in range(chunk.pieces):
        size = chunk.bounds[piece + 1] - chunk.bounds[piece]
        seconds = chunk.times_s[piece]
        seconds += size * (overhead_s / (chunk.bounds[chunk.pieces] - chunk.bounds[0]))
        times.pieces += 1
        times.iterations += size
        times.total_s += seconds
        times.squares_s2 += seconds * seconds / size


cdef double mean_s(const IterationTimes* times) noexcept nogil:
    return max(times.total_s / times.iterations, MIN_TIME_S)


cdef double variance_s2(const IterationTimes* times) noexcept nogil:
    if times.pieces < 2:
        return 0
    cdef double deviations_s2 = times.squares_s2 - times.total_s * times.total_s / times.iterations
    return max(0.0, deviations_s2 / (times.pieces - 1))


cdef void add_sample(WeightedSums* sums, double iterations, double seconds) noexcept nogil:
    sums.samples += 1
    sums.iterations += sums.samples * iterations
    sums.seconds += sums.samples * seconds


cdef long long bounded(double size, SizeRequest request) noexcept nogil:
    """Turn a formula's value into a size, although it may be negative or too large for C."""
    if not size > 0:
        return 0
    return <long long>size if size < request.n else request.n


cdef class Sizer:
    def __cinit__(self):
        self.pieces = 1

    def size(self, turn):
        n, workers, rank, remaining, issued = turn
        return self.size_for(SizeRequest(n, workers, rank, remaining, issued))

    def start(self, Py_ssize_t workers):
        self.begin(workers)

    cpdef record(self, timing):
        rank, pieces, overhead_s, start = timing
        cdef Py_ssize_t piece, count = len(pieces)
        cdef double* times_s = <double*>PyMem_Malloc((2 * count + 1) * sizeof(double))
        if not times_s:
            raise MemoryError
        cdef long long* bounds = <long long*>(times_s + count)
        cdef TimedChunk chunk = TimedChunk(rank, count, bounds, times_s, overhead_s)
        try:
            bounds[0] = start
            for piece in range(count):
                size, times_s[piece] = pieces[piece]
                bounds[piece + 1] = bounds[piece] + size
            self.learn_from(&chunk)
        finally:
            PyMem_Free(times_s)

    cdef begin(self, Py_ssize_t workers):
        pass

    cdef long long size_for(self, SizeRequest request) noexcept nogil:
        return request.remaining

    cdef int learn_from(self, const TimedChunk* chunk) noexcept nogil:
        return 0

    cdef take_error(self):
        pass


cdef class UserSizer(Sizer):
    """Asks a user's `Technique`, and takes the GIL to do that."""

    cdef object _technique, _error

    cdef begin(self, Py_ssize_t workers):
        self._technique.start()
        self.pieces = self._technique.pieces

    cpdef record(self, timing):
        self._technique.record(timing)

    cdef long long size_for(self, SizeRequest request) noexcept nogil:
        return self._ask(request)

    cdef int learn_from(self, const TimedChunk* chunk) noexcept nogil:
        return self._tell(chunk)

    cdef take_error(self):
        error, self._error = self._error, None
        return error

    cdef long long _ask(self, SizeRequest request) noexcept with gil:
        fields = request.n, request.workers, request.rank, request.remaining, request.issued
        try:
            size = self._technique.size(new_tuple(Turn, fields))
            if not hasattr(size, "__index__"):
                raise InputError(
                    f"{type(self._technique).__name__}.size returned {size!r}; "
                    "it must be a whole number"
                )
            # It is clamped as a Python int, which may be too large for C.
            return min(max(operator.index(size), <object>0), fields[3])
        except BaseException as error:
            self._error = error
            return -1

    cdef int _tell(self, const TimedChunk* chunk) noexcept with gil:
        cdef Py_ssize_t piece
        try:
            pieces = [
                (chunk.bounds[piece + 1] - chunk.bounds[piece], chunk.times_s[piece])
                for piece in range(chunk.pieces)
            ]
            self.record(new_tuple(Timing, (chunk.rank, pieces, chunk.overhead_s, chunk.bounds[0])))
            return 0
        except BaseException as error:
            self._error = error
            return -1


cdef Sizer as_sizer(technique):
    if isinstance(technique, Sizer):
        return technique
    cdef UserSizer sizer = UserSizer.__new__(UserSizer)
    sizer._technique = technique
    sizer.tiled = technique.tiled
    sizer.uses_timings = True
    return sizer


# These techniques use no timings.

cdef class Static(Sizer):
    cdef long long size_for(self, SizeRequest request) noexcept nogil:
        cdef long long size = request.n // request.workers
        return size + 1 if request.issued < request.n % request.workers else size


cdef class Ss(Sizer):
    cdef long long size_for(self, SizeRequest request) noexcept nogil:
        return 1


cdef class Gss(Sizer):
    cdef long long size_for(self, SizeRequest request) noexcept nogil:
        return ceil_div(request.remaining, request.workers)


cdef class Mfsc(Sizer):
    cdef long long size_for(self, SizeRequest request) noexcept nogil:
        cdef double share = ceil_div(request.n, request.workers)
        return bounded(floor(0.55 + share / log2(share)), request) if share > 1 else 1


cdef struct Trapezoid:
    long long first, count, decrement


cdef Trapezoid trapezoid(SizeRequest request) noexcept nogil:
    """Return the first size of TSS, the number of its sizes, and the decrement between them."""
    cdef Trapezoid shape
    shape.first = ceil_div(request.n, 2 * request.workers)
    shape.count = max(2, (request.n - 1 + request.n) // (shape.first + 1) + 1)
    shape.decrement = (shape.first - 1) // (shape.count - 1)
    return shape


cdef class Tss(Sizer):
    cdef long long size_for(self, SizeRequest request) noexcept nogil:
        cdef Trapezoid shape = trapezoid(request)
        if request.issued > shape.count and shape.decrement > shape.first // request.issued:
            return 0
        return max(shape.first - request.issued * shape.decrement, 0)


cdef class Tfss(Sizer):
    cdef long long size_for(self, SizeRequest request) noexcept nogil:
        cdef Trapezoid shape = trapezoid(request)
        cdef long long steps = request.issued // request.workers * request.workers
        if steps and shape.decrement > shape.first // steps:
            steps = shape.count - 1
        cdef long long largest = shape.first - steps * shape.decrement
        return max(largest - ceil_div(shape.decrement * (request.workers - 1), 2), 0)


cdef class Fac2(Sizer):
    cdef long long _chunk_size

    cdef long long size_for(self, SizeRequest request) noexcept nogil:
        if request.issued % request.workers == 0:
            self._chunk_size = ceil_div(request.remaining, 2 * request.workers)
        return self._chunk_size


cdef class Fractiling(Sizer):
    def __init__(self):
        self.tiled = True

    cdef long long size_for(self, SizeRequest request) noexcept nogil:
        return ceil_div(request.remaining, 2)


# These need the statistics of a loop's times beforehand.

cdef class Statistical(Sizer):
    cdef readonly object time_statistics
    cdef double _mu, _sigma, _h
    cdef IterationTimes _times
    cdef double _overheads_s[KEPT_OVERHEADS]
    cdef long long _chunks

    def __init__(self, given=None):
        self.uses_timings = given is None
        self.pieces = TIMED_PIECES if given is None else 1
        self.time_statistics = given

    cdef begin(self, Py_ssize_t workers):
        if self._chunks:
            # A mean would be too high, as each worker's first chunk also carries the arguments.
            overheads_s = [self._overheads_s[at] for at in range(min(self._chunks, KEPT_OVERHEADS))]
            self.time_statistics = base.TimeStatistics(
                mean_s(&self._times), sqrt(variance_s2(&self._times)), statistics.median(overheads_s)
            )
        if self.time_statistics is not None:
            self._mu, self._sigma, self._h = self.time_statistics
        self._times = IterationTimes(0, 0, 0, 0)
        self._chunks = 0

    cdef long long size_for(self, SizeRequest request) noexcept nogil:
        return bounded(self.formula(request), request) if self._mu else probe_size(request)

    cdef int learn_from(self, const TimedChunk* chunk) noexcept nogil:
        if self.uses_timings:
            add_pieces(&self._times, chunk, False)
            self._overheads_s[self._chunks % KEPT_OVERHEADS] = chunk.overhead_s
            self._chunks += 1
        return 0

    cdef double formula(self, SizeRequest request) noexcept nogil:
        return request.remaining


cdef class Fsc(Statistical):
    cdef double formula(self, SizeRequest request) noexcept nogil:
        cdef double share = ceil_div(request.n, request.workers)
        cdef double spread = self._sigma * request.workers * sqrt(log(request.workers))
        if not spread:
            return share
        cdef double size = ceil(pow(sqrt(2) * request.n * self._h / spread, 2.0 / 3))
        # On an even loop, the measured deviation is so small that one worker would get everything.
        return min(size, share) if self.uses_timings else size


cdef class Fac(Statistical):
    cdef double _chunk_size

    cdef double formula(self, SizeRequest request) noexcept nogil:
        # The letters are those of the formula in docs/schedules.md.
        cdef double b, x, least = 2 if request.issued else 1
        if request.issued % request.workers == 0:
            b = request.workers * self._sigma / (2 * self._mu * sqrt(request.remaining))
            x = least + b * b + b * sqrt(b * b + 2 * least)
            self._chunk_size = ceil(request.remaining / (x * request.workers))
        return self._chunk_size


cdef class Tap(Statistical):
    cdef double _alpha

    def __init__(self, given=None, double alpha=1):
        Statistical.__init__(self, given)
        self._alpha = alpha

    cdef double formula(self, SizeRequest request) noexcept nogil:
        cdef double v = self._alpha * self._sigma / self._mu
        cdef double share = request.remaining / <double>request.workers
        return ceil(share + v * v / 2 - v * sqrt(2 * share + v * v / 4))


# These learn the speed of each worker.

cdef class PerWorker(Sizer):
    """Keeps the times of each rank. Those `in_call` are cleared as a call begins."""

    cdef WorkerTimes* _workers
    cdef Py_ssize_t _count

    def __cinit__(self):
        self.uses_timings = True

    def __dealloc__(self):
        PyMem_Free(self._workers)

    cdef begin(self, Py_ssize_t workers):
        cdef Py_ssize_t rank
        cdef void* grown
        if workers != self._count:
            grown = PyMem_Realloc(self._workers, workers * sizeof(WorkerTimes))
            if not grown:
                raise MemoryError
            self._workers = <WorkerTimes*>memset(grown, 0, workers * sizeof(WorkerTimes))
            self._count = workers
        for rank in range(workers):
            self._workers[rank].in_call = IterationTimes(0, 0, 0, 0)


cdef class Weighted(PerWorker):
    """Shares each batch, which gets half of what remains, in proportion to the workers' speeds."""

    # If this is true, the sizes are computed anew at every request.
    cdef bint _is_unbatched
    # These hold for the present batch. The speed is 0 while a worker has no sample.
    cdef double _mean_speed, _mean_size

    cdef long long size_for(self, SizeRequest request) noexcept nogil:
        if self._is_unbatched or request.issued % request.workers == 0:
            self._open_batch(request)
        if not self._mean_speed:
            return self.size_without_speeds(request)
        cdef double weight = self._workers[request.rank].batch_speed / self._mean_speed
        return bounded(ceil(weight * self._mean_size), request)

    cdef long long size_without_speeds(self, SizeRequest request) noexcept nogil:
        return probe_size(request)

    cdef void _open_batch(self, SizeRequest request) noexcept nogil:
        cdef WorkerTimes* worker
        cdef Py_ssize_t rank
        cdef double total = 0
        self._mean_size = ceil_div(request.remaining, 2 * request.workers)
        self._mean_speed = 0
        for rank in range(self._count):
            worker = self._workers + rank
            if not worker.weighted.samples:
                return
            worker.batch_speed = worker.weighted.iterations / max(worker.weighted.seconds, MIN_TIME_S)
            total += worker.batch_speed
        self._mean_speed = total / self._count


cdef class Awf(Weighted):
    def rescale(self, ratios):
        cdef Py_ssize_t rank
        self._add_last_call()
        for rank in range(self._count):
            self._workers[rank].weighted.seconds /= <double>ratios[rank]

    cdef begin(self, Py_ssize_t workers):
        self._add_last_call()
        Weighted.begin(self, workers)

    cdef long long size_without_speeds(self, SizeRequest request) noexcept nogil:
        return bounded(self._mean_size, request)

    cdef int learn_from(self, const TimedChunk* chunk) noexcept nogil:
        add_pieces(&self._workers[chunk.rank].in_call, chunk, False)
        return 0

    cdef _add_last_call(self):
        cdef WorkerTimes* worker
        cdef Py_ssize_t rank
        for rank in range(self._count):
            worker = self._workers + rank
            if worker.in_call.pieces:
                add_sample(&worker.weighted, worker.in_call.iterations, worker.in_call.total_s)
            worker.in_call = IterationTimes(0, 0, 0, 0)


cdef class Wf(Awf):
    cdef object _given_speeds

    def __init__(self, speeds=None):
        self._given_speeds = speeds

    cdef begin(self, Py_ssize_t workers):
        cdef Py_ssize_t rank
        cdef bint is_new = workers != self._count
        Awf.begin(self, workers)
        if is_new and self._given_speeds:
            for rank in range(workers):
                self._workers[rank].weighted = WeightedSums(1, self._given_speeds[rank], 1)
        self.uses_timings = False
        for rank in range(workers):
            self.uses_timings |= not self._workers[rank].weighted.samples

    cdef int learn_from(self, const TimedChunk* chunk) noexcept nogil:
        return Awf.learn_from(self, chunk) if self.uses_timings else 0


cdef class AwfInCall(Weighted):
    cdef bint _counts_overhead

    def __init__(self, bint is_batched, bint counts_overhead):
        self._is_unbatched = not is_batched
        self._counts_overhead = counts_overhead

    cdef begin(self, Py_ssize_t workers):
        cdef Py_ssize_t rank
        Weighted.begin(self, workers)
        for rank in range(workers):
            self._workers[rank].weighted = WeightedSums(0, 0, 0)

    cdef int learn_from(self, const TimedChunk* chunk) noexcept nogil:
        cdef IterationTimes times = [0, 0, 0, 0]
        add_pieces(&times, chunk, False)
        if self._counts_overhead:
            times.total_s += chunk.overhead_s
        add_sample(&self._workers[chunk.rank].weighted, times.iterations, times.total_s)
        return 0


cdef class Af(PerWorker):
    cdef bint _counts_overhead

    def __init__(self, bint counts_overhead=False):
        self.pieces = TIMED_PIECES
        self._counts_overhead = counts_overhead

    cdef long long size_for(self, SizeRequest request) noexcept nogil:
        # These are D and T x R in the formula of docs/schedules.md.
        cdef double d = 0, tr, speed = 0
        cdef const IterationTimes* times
        cdef Py_ssize_t rank
        for rank in range(self._count):
            times = &self._workers[rank].in_call
            if not times.pieces:
                return probe_size(request)
            d += variance_s2(times) / mean_s(times)
            speed += 1 / mean_s(times)
        tr = request.remaining / speed
        times = &self._workers[request.rank].in_call
        return bounded(floor((d + 2 * tr - sqrt(d * d + 4 * d * tr)) / (2 * mean_s(times))), request)

    cdef int learn_from(self, const TimedChunk* chunk) noexcept nogil:
        add_pieces(&self._workers[chunk.rank].in_call, chunk, self._counts_overhead)
        return 0
