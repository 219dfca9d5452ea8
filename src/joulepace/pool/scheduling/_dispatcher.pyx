# cython: cdivision=True
"""Decides which worker runs each chunk of one call of a loop. It does no I/O.

The `Dispatcher` takes events and times and returns assignments, so the same object serves every
back end and the simulator. It gets its chunks from a `Chunker`.

A worker is in one of four states:

    waiting    It has no chunk. It gets one at the next `assign`, if any is left.
    running    It has one chunk. Its result makes it wait again.
    asking     It is running, and wants the next chunk early to hide the round trip: it has sent a
               request, or its chunk is brief. It gets one at the next `assign`.
    full       It is running, with one chunk queued behind. Its result starts that one.

A chunk is in one of four states:

    held       One worker runs it, or has it queued.
    copied     It is overdue, so an idle worker runs it too. The first result counts.
    orphaned   Its worker was lost. It goes to the next waiting worker, but never to the caller.
    finished   Its result has come. The call is done when every iteration is finished.

`_dispatcher.pyi` documents the methods.
"""

cimport cython
from libc.math cimport INFINITY, ceil

from collections import Counter

from joulepace.common.errors import WorkerError
from joulepace.pool.scheduling.techniques import base

CALLER = -1


class DeadlyChunkError(WorkerError):
    """A chunk has ended every worker that ran it."""


cdef enum:
    # A chunk that has killed this many workers is taken to be the cause.
    MAX_DEATHS = 3
    # So is one that has been on this many that vanished, as when it takes a whole board down.
    MAX_LOSSES = 20
    # Behind a chunk that takes fewer round trips than this, the next one is queued unasked.
    BRIEF_ROUND_TRIPS = 4
    # On a longer chunk, the worker asks when this many round trips of it are left.
    TAIL_ROUND_TRIPS = 2
    # A caller that computes answers the workers between this many pieces of its chunk.
    CALLER_PIECES = 4
    # A chunk is copied once it has taken this many times as long as expected.
    OVERDUE_FACTOR = 3

# No chunk is copied sooner than this.
cdef double MIN_OVERDUE_S = 1.0
# In a chunk shorter than this, the caller's pieces are not worth their extra calls of the body.
cdef double CALLER_BRIEF_S = 200e-6
cdef double MIN_TIME_S = base.MIN_TIME_S
cdef object Timing = base.Timing
# A named tuple's own constructor is a Python function, and three times as slow.
cdef object new_tuple = tuple.__new__


@cython.final
cdef class CostEstimate:
    def __init__(self, double iteration_s=0, double round_trip_s=0, double patience_s=0):
        self.update(iteration_s, round_trip_s, patience_s)

    cdef void update(self, double iteration_s, double round_trip_s, double patience_s) noexcept:
        self.iteration_s = iteration_s
        self.round_trip_s = round_trip_s
        self.patience_s = patience_s


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class WorkerQueue:
    """The dispatcher's record of one worker: the chunk that it runs, and at most one more."""

    cdef list chunks(self):
        return [chunk for chunk in (self.running, self.queued) if chunk is not None]

    cdef Chunk pop(self):
        chunk = self.running
        self.running = self.queued
        self.queued = None
        return chunk


@cython.final
@cython.no_gc
@cython.freelist(8)
cdef class FinishedChunk:
    """The record of a finished chunk. Most calls never need its `Timing`, which costs far more."""

    cdef object timing(self):
        cdef tuple bounds = self.chunk.bounds
        cdef Py_ssize_t piece
        pieces = [
            (bounds[piece + 1] - bounds[piece], self.times_s[piece])
            for piece in range(len(self.times_s))
        ]
        return new_tuple(Timing, (self.rank, pieces, self.overhead_s, self.chunk.start))


@cython.final
cdef class Dispatcher(FinishedChunks):
    def __cinit__(
        self, Chunker chunker not None, workers, CostEstimate estimate not None, double now_s
    ):
        self.chunker = chunker
        self.done = chunker.remaining == 0
        self._estimate = estimate
        self._waiting = []
        self._orphans = []
        self._finished_chunks = []
        self._queues = {}
        self._lost_with = {}
        for worker in workers:
            self._add_worker(worker, self._rank_count)
            self._rank_count += 1
        self._caller = self._queues.get(CALLER)
        self._started_s = now_s
        self._min_round_trip_s = INFINITY
        self._overdue_check_s = now_s + MIN_OVERDUE_S

    @property
    def timings(self):
        return [(<FinishedChunk>finished).timing() for finished in self._finished_chunks]

    def spans(self):
        cdef FinishedChunk finished
        return [
            (finished.rank, finished.ended_s, sum(finished.times_s), finished.chunk.size)
            for finished in self._finished_chunks
        ]

    cpdef long long count(self) except -1:
        return self.chunker.issued

    cpdef double imbalance(self) except -1:
        cdef WorkerQueue queue
        cdef double total_s = 0, latest_s = 0
        for queue in self._queues.values():
            total_s += queue.finished_s
            latest_s = max(latest_s, queue.finished_s)
        return 1 - total_s / len(self._queues) / latest_s if latest_s else 0.0

    def max_computing_s(self):
        return max([(<WorkerQueue>queue).computing_s for queue in self._queues.values()])

    cpdef dict running(self):
        cdef WorkerQueue queue
        chunks = {}
        for worker, queue in self._queues.items():
            if queue.running is not None:
                chunks[worker] = queue.running
        return chunks

    cpdef Chunk running_on(self, worker):
        cdef WorkerQueue queue = self._queues.get(worker)
        return None if queue is None else queue.running

    cpdef list assign(self, double now_s):
        cdef list assignments = []
        if self._orphans:
            self._reassign_orphans(assignments, now_s)
        while self._waiting and self.chunker.remaining:
            self._serve_round(assignments, now_s)
        if self._waiting and now_s >= self._overdue_check_s and not self._forbids_copies:
            self._overdue_check_s = now_s + MIN_OVERDUE_S / 10
            self._copy_overdue(assignments, now_s)
        return assignments

    def forbid_copies(self, bint even_if_lost):
        self._forbids_copies = True
        self._forbids_losses = even_if_lost

    def serve_nodes(self):
        self._serves_nodes = self._forbids_copies = True

    def count_in_blocks(self, block_size, n):
        self._block_size = block_size
        self._user_n = n

    def describe(self, Chunk chunk):
        if self._block_size is None:
            return str(chunk)
        return f"[{chunk.start * self._block_size}, {min(chunk.stop * self._block_size, self._user_n)})"

    def on_request(self, worker):
        cdef WorkerQueue queue = self._queues[worker]
        if queue.queued is None:
            self._start_waiting(queue)

    cpdef bint on_result(self, worker, times_s, double now_s) except -1:
        cdef WorkerQueue queue = self._queues[worker]
        cdef CostEstimate estimate = self._estimate
        cdef Chunk chunk = queue.pop()
        cdef double piece_s, computing_s = 0, took_s = now_s - queue.running_since_s
        cdef double round_trip_s = estimate.round_trip_s, patience_s = estimate.patience_s
        if chunk is None or len(times_s) != len(chunk.bounds) - 1:
            raise WorkerError(f"a worker's answer does not fit iterations {chunk}")
        for piece_s in times_s:
            computing_s += piece_s
        cdef double overhead_s = max(0.0, took_s - computing_s)
        if queue is not self._caller:
            if self._caller is not None and self._caller.running is not None:
                # The result lay unread while the caller computed, which is no cost of the link.
                overhead_s = min(overhead_s, round_trip_s or CALLER_BRIEF_S / BRIEF_ROUND_TRIPS)
                now_s = min(now_s, queue.running_since_s + computing_s + overhead_s)
            elif queue.was_idle:
                round_trip_s = self._min_round_trip_s = min(self._min_round_trip_s, overhead_s)
        estimate.update(estimate.iteration_s, round_trip_s, patience_s)
        queue.running_since_s = now_s
        queue.was_idle = False
        queue.finished_s = now_s - self._started_s
        queue.computing_s += computing_s
        if queue.running is None or self._is_brief(queue.running):
            self._start_waiting(queue)
        if chunk.is_finished:
            return False
        # It has beaten its copy, so it was slow rather than stuck.
        if chunk.copy_holder is not None and chunk.holder == worker:
            patience_s = max(patience_s, 2 * took_s)
        chunk.is_finished = True
        self.finished += chunk.size
        self.done = self.finished == self.chunker.n
        self.computing_s += computing_s
        estimate.update(max(self.computing_s / self.finished, MIN_TIME_S), round_trip_s, patience_s)
        cdef FinishedChunk finished = FinishedChunk.__new__(FinishedChunk)
        finished.chunk = chunk
        finished.rank = queue.rank
        finished.times_s = times_s
        # Asking early hides a chunk's cost from the worker, but the dispatcher still pays it.
        finished.overhead_s = max(overhead_s, round_trip_s)
        finished.ended_s = queue.finished_s
        self._finished_chunks.append(finished)
        if self.chunker.sizer.uses_timings:
            self.chunker.sizer.record(finished.timing())
        return True

    def on_failure(self, worker):
        (<WorkerQueue>self._queues[worker]).pop()

    def on_joined(self, worker):
        if worker in self._queues:
            return
        holders = Counter([(<WorkerQueue>queue).rank for queue in self._queues.values()])
        self._add_worker(worker, min(range(self._rank_count), key=holders.__getitem__))

    def on_lost(self, worker, bint is_clean=False):
        cdef Chunk chunk
        cdef WorkerQueue queue = self._queues.pop(worker, None)
        if queue is None:
            return
        self._stop_waiting(queue)
        for chunk in queue.chunks():
            if chunk.is_finished:
                continue
            if self._forbids_losses and not is_clean:
                raise WorkerError(
                    f"a worker was lost on iterations {self.describe(chunk)}, which cannot run "
                    "again, since they may have written part of their results; restore the shared "
                    "arrays before you call the loop again"
                )
            if chunk.holder == worker:
                chunk.holder = chunk.copy_holder
            chunk.copy_holder = None
            if chunk.holder is None:
                self._orphans.append(chunk)
            if chunk is queue.running and not is_clean:
                self._lost_with[worker] = chunk
                chunk.losses += 1
                if chunk.losses >= MAX_LOSSES:
                    iterations = self.describe(chunk)
                    raise blame_chunk(f"{MAX_LOSSES} workers vanished on iterations {iterations}")

    def on_died(self, worker, how):
        self.on_lost(worker)
        cdef Chunk chunk = self._lost_with.pop(worker, None)
        if chunk is not None and not chunk.is_finished:
            chunk.deaths += 1
            if chunk.deaths >= MAX_DEATHS:
                raise blame_chunk(
                    f"{MAX_DEATHS} workers died on iterations {self.describe(chunk)}, the last {how}"
                )

    cdef _add_worker(self, worker, Py_ssize_t rank):
        cdef WorkerQueue queue = WorkerQueue.__new__(WorkerQueue)
        queue.worker = worker
        queue.rank = rank
        self._queues[worker] = queue
        self._start_waiting(queue)

    cdef _start_waiting(self, WorkerQueue queue):
        if not queue.is_waiting:
            queue.is_waiting = True
            self._waiting.append(queue)

    cdef _stop_waiting(self, WorkerQueue queue):
        if queue.is_waiting:
            queue.is_waiting = False
            self._waiting.remove(queue)

    cdef _reassign_orphans(self, list assignments, double now_s):
        for queue in list(self._waiting):
            # The caller gets none, since the chunk may be what killed its worker.
            if self._orphans and queue is not self._caller:
                self._stop_waiting(queue)
                assignments.append(self._give(queue, self._orphans.pop(0), now_s))

    cdef _serve_round(self, list assignments, double now_s):
        """Give one chunk to each waiting worker, so that none has two before all have one."""
        cdef Chunk chunk
        cdef WorkerQueue queue
        cdef list waiting = self._waiting, chunks = []
        cdef Py_ssize_t index
        for queue in waiting:
            if self.chunker.remaining:
                chunks.append(self.chunker.cut(queue.rank))
        self._waiting = waiting[len(chunks) :]
        for index in range(len(chunks)):
            queue = waiting[index]
            chunk = chunks[index]
            queue.is_waiting = False
            # While iterations remain, each worker is prepared for getting its next chunk in time.
            if self.chunker.remaining and not self._serves_nodes:
                if queue is self._caller:
                    if len(chunk.bounds) == 2 and not self._is_brief(chunk):
                        chunk = self.chunker.in_pieces(chunk.start, chunk.size, CALLER_PIECES)
                elif not self._is_brief(chunk):
                    chunk = self._asking_early(chunk)
                elif queue.running is None:
                    self._start_waiting(queue)
            assignments.append(self._give(queue, chunk, now_s))

    cdef Chunk _asking_early(self, Chunk chunk):
        cdef CostEstimate estimate = self._estimate
        cdef double tail = 0
        if estimate.iteration_s:
            tail = TAIL_ROUND_TRIPS * estimate.round_trip_s / estimate.iteration_s
        elif self._caller is None:
            return chunk
        # A caller that computes answers only between its pieces.
        if self._caller is not None:
            tail = max(tail, chunk.size / <double>CALLER_PIECES)
        return self.chunker.with_tail(chunk, <long long>ceil(tail))

    cdef bint _is_brief(self, Chunk chunk) noexcept:
        cdef CostEstimate estimate = self._estimate
        cdef double brief_s = BRIEF_ROUND_TRIPS * estimate.round_trip_s
        if chunk.asks_early or self._serves_nodes or not estimate.iteration_s:
            return False
        if self._caller is not None:
            brief_s = max(brief_s, CALLER_BRIEF_S)
        return chunk.size * estimate.iteration_s < brief_s

    cdef tuple _give(self, WorkerQueue queue, Chunk chunk, double now_s):
        if queue.running is None:
            queue.running = chunk
            queue.running_since_s = now_s
            queue.was_idle = True
        else:
            queue.queued = chunk
        if chunk.holder is None:
            chunk.holder = queue.worker
        else:
            chunk.copy_holder = queue.worker
        return queue.worker, chunk

    cdef _copy_overdue(self, list assignments, double now_s):
        cdef CostEstimate estimate = self._estimate
        cdef WorkerQueue queue
        cdef Chunk chunk
        cdef double allowed_s
        cdef list overdue = [], idle = []
        for queue in self._queues.values():
            if queue.running is None or queue is self._caller:
                continue
            allowed_s = OVERDUE_FACTOR * queue.running.size * estimate.iteration_s
            if now_s - queue.running_since_s > max(MIN_OVERDUE_S, estimate.patience_s, allowed_s):
                for chunk in queue.chunks():
                    if chunk.copy_holder is None and not chunk.is_finished:
                        overdue.append(chunk)
        # The workers that answered last are the least likely to have been cut off too. The caller
        # takes no copy, since it could not abandon one that came second.
        for queue in reversed(self._waiting):
            if queue is not self._caller and queue.running is None:
                idle.append(queue)
        self.wants_spare = len(overdue) > len(idle) and self._caller in self._waiting
        for queue, chunk in zip(idle, overdue):
            self._stop_waiting(queue)
            assignments.append(self._give(queue, chunk, now_s))


cdef object blame_chunk(str problem):
    return DeadlyChunkError(f"{problem}; call the body on that range yourself to see why")
