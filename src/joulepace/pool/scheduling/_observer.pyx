"""The one interface through which statistics, saved learning and energy follow a loop.

It is compiled, with the two observers that every loop has, because a small call takes only a few
microseconds. Other observers subclass `LoopObserver` in Python. `_observer.pyi` documents all.
"""

cimport cython

CALLER_LABEL = "caller"


cdef class FinishedChunks:
    cpdef long long count(self) except -1:
        raise NotImplementedError

    cpdef double imbalance(self) except -1:
        raise NotImplementedError


@cython.final
@cython.freelist(2)
cdef class CallRecord:
    def __init__(self, technique, n, labels, seconds, chunks=1, finished_chunks=None, imbalance=0):
        self.technique = technique
        self.n = n
        self.labels = labels
        self.seconds = self.spent_s = seconds
        self.chunks = chunks
        self.imbalance = imbalance
        self.finished_chunks = finished_chunks

    def busy_s(self):
        if self.finished_chunks is None:
            return {CALLER_LABEL: self.seconds}
        busy_s = dict.fromkeys(self.labels, 0.0)
        for timing in self.finished_chunks.timings:
            busy_s[self.labels[timing.worker]] += timing.computing_s
        return busy_s


cdef CallRecord new_record(technique, long long n, labels, double seconds, long long chunks):
    """Make a record without passing its numbers through Python objects."""
    cdef CallRecord call = CallRecord.__new__(CallRecord)
    call.technique = technique
    call.n = n
    call.labels = labels
    call.seconds = call.spent_s = seconds
    call.chunks = chunks
    return call


cdef class LoopObserver:
    cpdef on_call_began(self, double now_s):
        pass

    cpdef on_call_ended(self, CallRecord call):
        pass

    cpdef on_call_failed(self):
        pass


@cython.final
cdef class CallCounter(LoopObserver):
    cdef readonly long long calls, chunks, iterations, last_technique_calls
    cdef readonly double seconds, cost_s, imbalance_sum
    cdef readonly object last_technique
    # The technique in use is counted apart, so that most calls touch no dictionary.
    cdef dict _earlier_calls
    cdef object _on_sample
    cdef long long _next_sample

    def __init__(self, on_sample):
        self._on_sample = on_sample
        self._earlier_calls = {}

    cpdef on_call_ended(self, CallRecord call):
        if call.technique is not self.last_technique:
            self._earlier_calls = self.calls_by_technique()
            self.last_technique = call.technique
            self.last_technique_calls = self._earlier_calls.get(call.technique, 0)
        self.last_technique_calls += 1
        self.calls += 1
        self.chunks += call.chunks
        self.iterations += call.n
        self.seconds += call.spent_s
        self.cost_s += len(call.labels) * call.spent_s
        self.imbalance_sum += call.imbalance
        cdef bint is_power_of_two = self.last_technique_calls & (self.last_technique_calls - 1) == 0
        if is_power_of_two or self.calls >= self._next_sample:
            self._next_sample = self._on_sample(call)

    def calls_by_technique(self):
        counts = dict(self._earlier_calls)
        if self.last_technique is not None:
            counts[self.last_technique] = self.last_technique_calls
        return counts


@cython.final
cdef class CallTimer(LoopObserver):
    # Each method holds the GIL throughout, so another thread never sees a call counted twice.
    cdef double _ended_calls_s, _began_s
    cdef bint _is_in_call

    cpdef on_call_began(self, double now_s):
        self._began_s = now_s
        self._is_in_call = True

    cpdef on_call_ended(self, CallRecord call):
        self._is_in_call = False
        self._ended_calls_s += call.spent_s

    cpdef on_call_failed(self):
        self._is_in_call = False

    def active_s(self, double now_s):
        if self._is_in_call:
            return self._ended_calls_s + now_s - self._began_s
        return self._ended_calls_s
