# cython: cdivision=True
"""Who runs which chunk of one call, on any transport. Events and times go in; it does no I/O."""

cimport cython
from libc.math cimport INFINITY, ceil

from joulepace.pool.scheduling.cutter cimport Chunk, Chunker

from collections import Counter

from joulepace.pool.scheduling.techniques import base
from joulepace.common.errors import WorkerError

CALLER = -1

cdef enum:
    # A chunk that has killed this many workers is taken to be the cause.
    MAX_DEATHS = 3
    # So is one that has been on this many that vanished, as when it takes a whole board down.
    MAX_LOSSES = 20
    # Behind a chunk of fewer round trips than this, the next one is queued unasked.
    BRIEF_TRIPS = 4
    # On a longer chunk, the worker asks when this many round trips of it are left.
    TAIL_TRIPS = 2
    # A caller that computes hears requests between so many pieces of its chunk.
    CALLER_PIECES = 4
    # A chunk is copied once it has taken this many times as long as expected.
    OVERDUE = 3

# But no sooner than this.
cdef double OVERDUE_S = 1.0
# The caller's pieces are not worth their calls of the body in a chunk shorter than this.
cdef double CALLER_BRIEF_S = 200e-6
cdef double MIN_TIME_S = base.MIN_TIME_S
cdef object Timing = base.Timing, new_tuple = tuple.__new__


@cython.final
cdef class CostEstimate:
    def __init__(self, double iteration_s=0, double round_trip_s=0, double patience_s=0):
        self.iteration_s, self.round_trip_s, self.patience_s = iteration_s, round_trip_s, patience_s


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class WorkerQueue:
    """What one worker holds: the chunk that it runs, and at most one more."""

    cdef list chunks(self):
        return [chunk for chunk in (self.running, self.queued) if chunk is not None]

    cdef Chunk pop(self):
        chunk, self.running, self.queued = self.running, self.queued, None
        return chunk


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class FinishedChunk:
    """A finished chunk. Most calls never need its `Timing`, which is far dearer to make."""

    cdef object timing(self):
        bounds, times_s = self.chunk.bounds, self.times_s
        pieces = [(bounds[at + 1] - bounds[at], times_s[at]) for at in range(len(times_s))]
        return new_tuple(Timing, (self.seat, pieces, self.overhead_s, self.chunk.start))


@cython.final
cdef class Dispatcher:
    def __cinit__(self, Chunker cutter not None, workers, CostEstimate outlook not None, double now_s):
        self.cutter, self._outlook, self.done = cutter, outlook, not cutter.remaining
        self._asking, self._orphans, self._outcomes = [], [], []
        self._hands, self._left_with = {}, {}
        for worker in workers:
            self._seat(worker, self._seats)
            self._seats += 1
        self._caller = self._hands.get(CALLER)
        self._started_s, self._least_trip_s, self._look_s = now_s, INFINITY, now_s + OVERDUE_S

    @property
    def timings(self):
        return [(<FinishedChunk>each).timing() for each in self._outcomes]

    def spans(self):
        cdef FinishedChunk each
        return [
            (each.seat, each.ended_s, sum(each.times_s), each.chunk.size) for each in self._outcomes
        ]

    cpdef double imbalance(self) except -1:
        cdef WorkerQueue hand
        cdef double total_s = 0, latest_s = 0
        for hand in self._hands.values():
            total_s, latest_s = total_s + hand.finished_s, max(latest_s, hand.finished_s)
        return 1 - total_s / len(self._hands) / latest_s if latest_s else 0.0

    @property
    def busiest_s(self):
        cdef WorkerQueue hand
        cdef double most_s = 0
        for hand in self._hands.values():
            most_s = max(most_s, hand.computing_s)
        return most_s

    cpdef dict running(self):
        cdef WorkerQueue hand
        found = {}
        for worker, hand in self._hands.items():
            if hand.running is not None:
                found[worker] = hand.running
        return found

    cpdef Chunk running_on(self, worker):
        cdef WorkerQueue hand = self._hands.get(worker)
        return None if hand is None else hand.running

    cpdef list assign(self, double now_s):
        cdef list orders = []
        if self._orphans:
            self._adopt_orphans(orders, now_s)
        while self._asking and self.cutter.remaining:
            self._serve_round(orders, now_s)
        if self._asking and now_s >= self._look_s:
            self._look_s = now_s + OVERDUE_S / 10
            self._copy_overdue(orders, now_s)
        return orders

    def on_request(self, worker):
        cdef WorkerQueue hand = self._hands[worker]
        if hand.queued is None:
            self._enqueue(hand)

    cpdef bint on_result(self, worker, times_s, double now_s) except -1:
        cdef WorkerQueue hand = self._hands[worker]
        cdef CostEstimate outlook = self._outlook
        cdef Chunk chunk = hand.pop()
        cdef double each_s, computing_s = 0, took_s = now_s - hand.since_s
        if chunk is None or len(times_s) != len(chunk.bounds) - 1:
            raise WorkerError(f"a worker's answer does not fit iterations {chunk}")
        for each_s in times_s:
            computing_s += each_s
        cdef double overhead_s = max(0.0, took_s - computing_s)
        if hand is self._caller:
            pass
        elif self._caller is not None and self._caller.running is not None:
            # It has lain unread while the caller computed.
            overhead_s = min(overhead_s, outlook.round_trip_s or CALLER_BRIEF_S / BRIEF_TRIPS)
            now_s = min(now_s, hand.since_s + computing_s + overhead_s)
        elif hand.waited:
            outlook.round_trip_s = self._least_trip_s = min(self._least_trip_s, overhead_s)
        hand.since_s, hand.waited, hand.finished_s = now_s, False, now_s - self._started_s
        hand.computing_s += computing_s
        if hand.running is None or self._is_brief(hand.running):
            self._enqueue(hand)
        if chunk.is_finished:
            return False
        if chunk.copier is not None and chunk.holder == worker:
            outlook.patience_s = max(outlook.patience_s, 2 * took_s)
        chunk.is_finished = True
        self.finished += chunk.size
        self.done = self.finished == self.cutter._n
        self.computing_s += computing_s
        outlook.iteration_s = max(self.computing_s / self.finished, MIN_TIME_S)
        cdef FinishedChunk outcome = FinishedChunk.__new__(FinishedChunk)
        outcome.chunk, outcome.seat, outcome.times_s = chunk, hand.seat, times_s
        # Asking early hides a chunk's cost from the worker, but the dispatcher still pays it.
        outcome.overhead_s = max(overhead_s, outlook.round_trip_s)
        outcome.ended_s = hand.finished_s
        self._outcomes.append(outcome)
        if self.cutter.sizer is None:
            self.cutter.technique.record(outcome.timing())
        return True

    def on_failure(self, worker):
        (<WorkerQueue>self._hands[worker]).pop()

    def on_joined(self, worker):
        if worker in self._hands:
            return
        taken = Counter([(<WorkerQueue>hand).seat for hand in self._hands.values()])
        self._seat(worker, min(range(self._seats), key=taken.__getitem__))

    def on_lost(self, worker):
        cdef Chunk chunk
        cdef WorkerQueue hand = self._hands.pop(worker, None)
        if hand is None:
            return
        self._dequeue(hand)
        for chunk in hand.chunks():
            if chunk.is_finished:
                continue
            if chunk.holder == worker:
                chunk.holder = chunk.copier
            chunk.copier = None
            if chunk.holder is None:
                self._orphans.append(chunk)
            if chunk is hand.running:
                self._left_with[worker] = chunk
                chunk.losses += 1
                if chunk.losses >= MAX_LOSSES:
                    raise fatal(f"{MAX_LOSSES} workers vanished on iterations {chunk}")

    def on_died(self, worker, how):
        self.on_lost(worker)
        cdef Chunk chunk = self._left_with.pop(worker, None)
        if chunk is not None and not chunk.is_finished:
            chunk.deaths += 1
            if chunk.deaths >= MAX_DEATHS:
                raise fatal(f"{MAX_DEATHS} workers died on iterations {chunk}, the last {how}")

    cdef _seat(self, worker, Py_ssize_t seat):
        cdef WorkerQueue hand = WorkerQueue.__new__(WorkerQueue)
        hand.worker, hand.seat = worker, seat
        self._hands[worker] = hand
        self._enqueue(hand)

    cdef _enqueue(self, WorkerQueue hand):
        if not hand.is_asking:
            hand.is_asking = True
            self._asking.append(hand)

    cdef _dequeue(self, WorkerQueue hand):
        if hand.is_asking:
            hand.is_asking = False
            self._asking.remove(hand)

    cdef _adopt_orphans(self, list orders, double now_s):
        # Never the caller, since the chunk may be what killed its worker.
        for hand in [each for each in self._asking if each is not self._caller]:
            if self._orphans:
                self._dequeue(hand)
                orders.append(self._give(hand, self._orphans.pop(0), now_s))

    cdef _serve_round(self, list orders, double now_s):
        """Nobody gets a second chunk before all who wait have their first."""
        cdef Chunk chunk
        cdef WorkerQueue hand
        cdef list waiting = self._asking, chunks = []
        cdef Py_ssize_t at
        for hand in waiting:
            if self.cutter.remaining:
                chunks.append(self.cutter.cut(hand.seat))
        self._asking = waiting[len(chunks) :]
        for at in range(len(chunks)):
            hand, chunk = waiting[at], chunks[at]
            hand.is_asking = False
            if not self.cutter.remaining:
                pass
            elif hand is self._caller:
                if len(chunk.bounds) == 2 and not self._is_brief(chunk):
                    chunk = self.cutter.in_pieces(chunk.start, chunk.size, CALLER_PIECES)
            elif not self._is_brief(chunk):
                chunk = self._asking_early(chunk)
            elif hand.running is None:
                self._enqueue(hand)
            orders.append(self._give(hand, chunk, now_s))

    cdef Chunk _asking_early(self, Chunk chunk):
        cdef CostEstimate outlook = self._outlook
        cdef double tail = 0
        if outlook.iteration_s:
            tail = TAIL_TRIPS * outlook.round_trip_s / outlook.iteration_s
        elif self._caller is None:
            return chunk
        if self._caller is not None:
            tail = max(tail, chunk.size / <double>CALLER_PIECES)
        return self.cutter.with_tail(chunk, <long long>ceil(tail))

    cdef bint _is_brief(self, Chunk chunk) noexcept:
        cdef CostEstimate outlook = self._outlook
        cdef double brief_s = BRIEF_TRIPS * outlook.round_trip_s
        if chunk.asks_early or not outlook.iteration_s:
            return False
        if self._caller is not None:
            brief_s = max(brief_s, CALLER_BRIEF_S)
        return chunk.size * outlook.iteration_s < brief_s

    cdef tuple _give(self, WorkerQueue hand, Chunk chunk, double now_s):
        if hand.running is None:
            hand.running, hand.since_s, hand.waited = chunk, now_s, True
        else:
            hand.queued = chunk
        if chunk.holder is None:
            chunk.holder = hand.worker
        else:
            chunk.copier = hand.worker
        return hand.worker, chunk

    cdef _copy_overdue(self, list orders, double now_s):
        cdef CostEstimate outlook = self._outlook
        cdef WorkerQueue hand
        cdef Chunk chunk
        cdef double due_s
        overdue = []
        for hand in self._hands.values():
            if hand.running is None or hand is self._caller:
                continue
            due_s = OVERDUE * hand.running.size * outlook.iteration_s
            if now_s - hand.since_s > max(OVERDUE_S, outlook.patience_s, due_s):
                for chunk in hand.chunks():
                    if chunk.copier is None and not chunk.is_finished:
                        overdue.append(chunk)
        # Those heard from last are the least likely to have been cut off too. The caller takes no
        # copy, since it could not drop one that came second.
        idle = []
        for hand in reversed(self._asking):
            if hand is not self._caller and hand.running is None:
                idle.append(hand)
        self.wants_spare = len(overdue) > len(idle) and self._caller in self._asking
        for hand, chunk in zip(idle, overdue):
            self._dequeue(hand)
            orders.append(self._give(hand, chunk, now_s))


cdef object fatal(str what):
    return WorkerError(f"{what}; call the body on that range yourself to see why")
