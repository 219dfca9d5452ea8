# cython: cdivision=True
"""A team of threads that take the chunks of a call themselves, without the GIL.

The caller cuts one chunk for each rank, and posts it to that thread's slot. From then on, a thread
that has finished a chunk cuts its next one under a lock. A slot is in one of three states:

    idle      Its thread waits: it spins for a moment, and then sleeps on a semaphore.
    posted    It holds a first chunk. The caller may still take that back, and make it idle.
    running   Its thread takes chunks until none is left, and then makes it idle.

The call is over when all slots are idle. Flags are read and written with sequential consistency,
so either a waker sees that a thread sleeps, or that thread sees what it was waiting for.

`_team.pyi` documents what Python code uses.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.object cimport PyObject
from cpython.pythread cimport PyThread_get_thread_ident
from libc.math cimport INFINITY
from libc.stdlib cimport calloc, free
from posix.time cimport (
    CLOCK_REALTIME, CLOCK_THREAD_CPUTIME_ID, clock_gettime, timespec
)

from joulepace.common.atomics cimport compare_and_swap, load, relax, sched_yield, swap
from joulepace.common.clock cimport monotonic_s
from joulepace.pool.scheduling.techniques._sizers cimport TimedChunk

from joulepace.pool.scheduling._dispatcher import CALLER
from joulepace.pool.scheduling.techniques.base import Timing

cdef extern from "<pthread.h>" nogil:
    int pthread_mutex_init(pthread_mutex_t*, void*)
    int pthread_mutex_trylock(pthread_mutex_t*)
    int pthread_mutex_lock(pthread_mutex_t*)
    int pthread_mutex_unlock(pthread_mutex_t*)

cdef extern from "<semaphore.h>" nogil:
    int sem_init(sem_t*, int, unsigned int)
    int sem_post(sem_t*)
    int sem_wait(sem_t*)
    int sem_timedwait(sem_t*, const timespec*)

cdef extern from "Python.h":
    int PyThreadState_SetAsyncExc(unsigned long, PyObject*)
    void __builtin_prefetch(const void*) nogil

cdef enum:
    IDLE, POSTED, RUNNING

cdef enum:
    MAX_PIECES = 64
    # Cutting a chunk takes less time than falling asleep, so the lock is tried this often first.
    LOCK_TRIES = 1000
    # A spin looks at the clock only once in this many turns.
    TURNS_PER_CLOCK = 32

# After this long a spin offers its core to others, one of whom may be the thread that it awaits.
cdef double SPIN_BEFORE_YIELD_S = 150e-6
# The caller looks for Ctrl-C this often, or more often if it has progress to report.
cdef double ATTEND_S = 0.05, ATTEND_WITH_PROGRESS_S = 0.002
# After Ctrl-C, the caller waits this long for bodies that can be left behind.
cdef double MAX_INTERRUPTED_WAIT_S = 1.0


cdef inline double thread_cpu_s() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now)
    return now.tv_sec + 1e-9 * now.tv_nsec


cdef inline void acquire(pthread_mutex_t* lock) noexcept nogil:
    cdef int _
    for _ in range(LOCK_TRIES):
        if pthread_mutex_trylock(lock) == 0:
            return
        relax()
    pthread_mutex_lock(lock)


cdef inline void prefetch(const void* start, size_t size) noexcept nogil:
    cdef size_t line
    for line in range(size // 64):
        __builtin_prefetch(<const char*>start + 64 * line)


cdef inline void wake(Slot* slot) noexcept nogil:
    if load(&slot.sleeps) and swap(&slot.sleeps, 0):
        sem_post(&slot.wake)


cdef inline bint spin_until(uint32_t* word, uint32_t value, double spin_s) noexcept nogil:
    """Wait without sleeping until a word has a value, and return whether that came in time."""
    cdef double started_s = 0
    cdef int _
    while spin_s:
        for _ in range(TURNS_PER_CLOCK):
            if load(word) == value:
                return True
            relax()
        if not started_s:
            started_s = monotonic_s()
        elif monotonic_s() - started_s > spin_s:
            break
        elif monotonic_s() - started_s > SPIN_BEFORE_YIELD_S:
            sched_yield()
    return load(word) == value


cdef void sleep_at_most(sem_t* semaphore, double seconds) noexcept nogil:
    cdef timespec end
    clock_gettime(CLOCK_REALTIME, &end)
    end.tv_nsec += <long>(seconds * 1e9)
    end.tv_sec += end.tv_nsec // 1000000000
    end.tv_nsec %= 1000000000
    sem_timedwait(semaphore, &end)


cdef inline void log_chunk(Slot* slot, LoggedChunk chunk) noexcept nogil:
    cdef LoggedChunk* last = &slot.log[MAX_LOGGED_CHUNKS - 1]
    if slot.logged < MAX_LOGGED_CHUNKS:
        slot.log[slot.logged] = chunk
    else:
        last.size += chunk.size
        last.computing_s += chunk.computing_s
        last.ended_s = chunk.ended_s
    slot.logged += 1
    slot.iterations += chunk.size
    slot.computing_s += chunk.computing_s
    slot.finished_s = chunk.ended_s


cdef inline void clear_log(Slot* slot) noexcept nogil:
    slot.logged = slot.iterations = 0
    slot.computing_s = slot.cpu_s = slot.finished_s = 0


cdef class BodyCall:
    """Enters one loop's body from a team's threads, and gathers what it returns."""

    def __cinit__(self):
        self.errors = []

    cdef execute(self, Team team, tuple args, layout):
        """Have the team run this with the arguments, and return the joined rows."""
        raise NotImplementedError

    cdef bint run(self, Py_ssize_t slot, long long start, long long stop) noexcept nogil:
        """Compute a range in the thread with this slot, and return False if that fails."""
        return False

    cdef raise_first_error(self):
        """Raise the exception that a serial loop would have met first, if there is any."""
        if self.errors:
            errors, self.errors = self.errors, []
            raise min(errors, key=first_item)[1]


def first_item(pair):
    return pair[0]


@cython.final
cdef class Team(FinishedChunks):
    def __cinit__(self, Py_ssize_t size, double spin_s):
        cdef Py_ssize_t index
        self._memory = calloc(size + 2, sizeof(Slot))
        self._slot_of_rank = <Py_ssize_t*>calloc(size + 1, sizeof(Py_ssize_t))
        if not (self._memory and self._slot_of_rank):
            raise MemoryError
        self._slots = <Slot*>((<size_t>self._memory // LINE_PAIR_BYTES + 1) * LINE_PAIR_BYTES)
        for index in range(size + 1):
            sem_init(&self._slots[index].wake, 0, 0)
        pthread_mutex_init(&self._shared.lock, NULL)
        self.size = size
        self._spin_s = spin_s

    def __dealloc__(self):
        free(self._memory)
        free(self._slot_of_rank)

    def serve(self, Py_ssize_t index):
        cdef Slot* slot = self._slots + index
        slot.thread_id = PyThread_get_thread_ident()
        with nogil:
            while self._await_post(slot):
                self._work(index, slot.first_chunk, slot.rank, monotonic_s())
                swap(&slot.state, IDLE)
                wake(self._slots + self.size)

    def close(self):
        cdef Py_ssize_t index
        self.is_closed = True
        for index in range(self.size):
            sem_post(&self._slots[index].wake)

    @property
    def timings(self):
        return [
            Timing(rank, [(chunk["size"], chunk["computing_s"])], chunk["overhead_s"], chunk["start"])
            for rank, chunk in self._logged()
        ]

    def spans(self):
        return [
            (rank, chunk["ended_s"] - self.started_s, chunk["computing_s"], chunk["size"])
            for rank, chunk in self._logged()
        ]

    def _logged(self):
        cdef Slot* slot
        cdef Py_ssize_t rank, index
        logged = []
        for rank in range(self._rank_count):
            slot = self._slots + self._slot_of_rank[rank]
            for index in range(min(slot.logged, MAX_LOGGED_CHUNKS)):
                logged.append((rank, slot.log[index]))
        return logged

    cpdef long long count(self) except -1:
        return self.chunker.issued

    cpdef double imbalance(self) except -1:
        cdef double total_s = 0, latest_s = 0, finished_s
        cdef Py_ssize_t rank
        for rank in range(self._rank_count):
            finished_s = max(self._slots[self._slot_of_rank[rank]].finished_s - self.started_s, 0.0)
            total_s += finished_s
            latest_s = max(latest_s, finished_s)
        return 1 - total_s / self._rank_count / latest_s if latest_s else 0.0

    cdef set_participants(self, list worker_ids):
        cdef Py_ssize_t rank
        if worker_ids is not self._worker_ids:
            self._worker_ids = worker_ids
            self._rank_count = len(worker_ids)
            for rank in range(self._rank_count):
                self._slot_of_rank[rank] = self.size if worker_ids[rank] == CALLER else worker_ids[rank]

    cdef run(self, BodyCall call):
        """Run all chunks of `chunker`. The call keeps the exceptions of its body."""
        cdef Slot* own = self._slots + self.size
        cdef Slot* slot
        cdef Py_ssize_t rank
        cdef double waiting_since_s
        cdef bint have_ended
        # Even an unchanged value would take the line away from the other threads' caches.
        if self._call is not call:
            self._call = call
        self.started_s = monotonic_s()
        self._cut_first_chunks()
        self._reported = 0
        self._attend_due_s = self.started_s + (ATTEND_S if self.report is None else 0)
        with nogil:
            self._start_threads()
            self._work(self.size, own.first_chunk, own.rank, monotonic_s())
            waiting_since_s = monotonic_s()
            have_ended = self._await_threads()
        if self._interruption is not None:
            error, self._interruption = self._interruption, None
            if have_ended:
                self._raise_in_threads(None)
                call.errors = []
            else:
                self.close()
                error.add_note("a thread is still in the body, and may yet write to its arrays")
            raise error
        error = self.chunker.sizer.take_error()
        if error is not None:
            call.errors.append((INFINITY, error))
        self.away_s = own.computing_s + monotonic_s() - max(waiting_since_s, own.finished_s)
        self.computing_s = 0
        self.is_abridged = False
        for rank in range(self._rank_count):
            slot = self._slots + self._slot_of_rank[rank]
            self.computing_s += slot.cpu_s if self.counts_cpu_time else slot.computing_s
            self.is_abridged |= slot.logged > MAX_LOGGED_CHUNKS
        if self.report is not None and not self._shared.is_stopped and self._reported < self.chunker.n:
            self.report(self.chunker.n)

    cdef _cut_first_chunks(self):
        """Cut in the order of the ranks, so that a thread meets the same data in every call."""
        cdef Slot* slot
        cdef Py_ssize_t rank
        self._slots[self.size].first_chunk.length = 0
        clear_log(self._slots + self.size)
        for rank in range(self._rank_count):
            slot = self._slots + self._slot_of_rank[rank]
            slot.rank = rank
            slot.pieces = min(self.chunker.sizer.pieces, MAX_PIECES)
            slot.call = <void*>self._call
            if self.chunker.remaining:
                slot.first_chunk = self.chunker.take(rank)
                if not slot.first_chunk.length:
                    raise self.chunker.sizer.take_error()
            else:
                slot.first_chunk.length = 0
            # Only progress looks at a thread's log before that thread has cleared it.
            if self.report is not None or not slot.first_chunk.length:
                clear_log(slot)
        self._shared.is_stopped = False
        self._shared.is_drained = not (self.chunker.remaining or self.chunker.sizer.uses_timings)

    cdef void _start_threads(self) noexcept nogil:
        cdef Slot* slot
        cdef Py_ssize_t rank
        for rank in range(self._rank_count):
            slot = self._slots + self._slot_of_rank[rank]
            if self._slot_of_rank[rank] != self.size and slot.first_chunk.length:
                slot.started_s = self.started_s
                swap(&slot.state, POSTED)
                wake(slot)

    cdef void _work(
        self, Py_ssize_t index, Tile chunk, long long rank, double now_s
    ) noexcept nogil:
        """Compute a first chunk, and then take others until none is left."""
        cdef Slot* slot = self._slots + index
        cdef long long bounds[MAX_PIECES + 1]
        cdef double times_s[MAX_PIECES]
        cdef TimedChunk timed = [rank, 1, &bounds[0], &times_s[0], 0]
        cdef LoggedChunk logged
        cdef double began_s, piece_began_s, free_since_s = slot.started_s
        cdef double cpu_s = thread_cpu_s() if self.counts_cpu_time else 0
        cdef long long piece
        if index == self.size:
            free_since_s = self.started_s
        else:
            clear_log(slot)
        while chunk.length:
            began_s = now_s
            if slot.pieces > 1:
                timed.pieces = self.chunker.piece_count(chunk.length, slot.pieces)
            timed.overhead_s = began_s - free_since_s
            bounds[0] = chunk.start
            for piece in range(timed.pieces):
                bounds[piece + 1] = bounds[piece] + (
                    (chunk.start + chunk.length - bounds[piece]) // (timed.pieces - piece)
                )
                piece_began_s = now_s
                if not self._call.run(index, bounds[piece], bounds[piece + 1]):
                    self._stop()
                    if index == self.size:
                        self._attend()
                    return
                now_s = monotonic_s()
                times_s[piece] = now_s - piece_began_s
            logged = [chunk.start, chunk.length, now_s - began_s, timed.overhead_s, now_s]
            log_chunk(slot, logged)
            free_since_s = now_s
            if index == self.size and now_s > self._attend_due_s:
                self._attend()
            if load(&self._shared.is_drained):
                break
            chunk.length = 0
            acquire(&self._shared.lock)
            if not self._shared.is_stopped:
                self._shared.is_stopped = self.chunker.sizer.learn_from(&timed) < 0
            if self.chunker.remaining and not self._shared.is_stopped:
                chunk = self.chunker.take(rank)
                self._shared.is_stopped = not chunk.length
            if not (self.chunker.remaining or self.chunker.sizer.uses_timings):
                swap(&self._shared.is_drained, True)
            pthread_mutex_unlock(&self._shared.lock)
            now_s = monotonic_s()
        if self.counts_cpu_time:
            slot.cpu_s += thread_cpu_s() - cpu_s

    cdef void _stop(self) noexcept nogil:
        """Hand out no more chunks."""
        acquire(&self._shared.lock)
        self._shared.is_stopped = True
        pthread_mutex_unlock(&self._shared.lock)

    cdef bint _await_threads(self) noexcept nogil:
        """Wait until every slot is idle, or return False if an interrupted body is left behind."""
        cdef Slot* own = self._slots + self.size
        cdef Slot* slot
        cdef Py_ssize_t rank
        cdef bint computes = self._slot_of_rank[self._rank_count - 1] == self.size
        for rank in range(self._rank_count - computes):
            slot = self._slots + self._slot_of_rank[rank]
            # A thread that has not even begun has lost its core, or is slower to wake than we are.
            if self.may_steal and computes and load(&slot.state) == POSTED:
                if compare_and_swap(&slot.state, POSTED, IDLE):
                    clear_log(slot)
                    self._work(self.size, slot.first_chunk, own.rank, monotonic_s())
            if spin_until(&slot.state, IDLE, self._spin_s if computes else 0):
                continue
            while load(&slot.state) != IDLE:
                swap(&own.sleeps, True)
                if load(&slot.state) != IDLE:
                    sleep_at_most(&own.wake, ATTEND_S)
                swap(&own.sleeps, False)
                if monotonic_s() > self._attend_due_s:
                    self._attend()
                if self._interruption is not None and self._call.may_be_abandoned:
                    if monotonic_s() - self._interrupted_s > MAX_INTERRUPTED_WAIT_S:
                        return False
        return True

    cdef bint _await_post(self, Slot* slot) noexcept nogil:
        """Wait for a first chunk and claim it, or return False when the team is closed."""
        while not self.is_closed:
            if spin_until(&slot.state, POSTED, self._spin_s):
                # The caller has just written to these. Fetched together, they cost one delay.
                prefetch(<void*>self, sizeof(Shared) + 2 * LINE_PAIR_BYTES)
                prefetch(slot.call, 4 * LINE_PAIR_BYTES)
                if compare_and_swap(&slot.state, POSTED, RUNNING):
                    return True
                continue
            swap(&slot.sleeps, True)
            if load(&slot.state) != POSTED:
                sem_wait(&slot.wake)
            swap(&slot.sleeps, False)
        return False

    cdef void _attend(self) noexcept with gil:
        """Act on signals and report progress, in the caller."""
        cdef long long finished = 0
        cdef Py_ssize_t rank
        if self._interruption is not None:
            return
        try:
            # Ctrl-C may have landed in the caller's own chunk.
            for _, error in list(self._call.errors):
                if not isinstance(error, Exception):
                    raise error
            PyErr_CheckSignals()
            if self.report is not None and not self._shared.is_stopped:
                for rank in range(self._rank_count):
                    finished += self._slots[self._slot_of_rank[rank]].iterations
                if finished > self._reported:
                    self._reported = finished
                    self.report(finished)
        except BaseException as error:
            self._interrupt(error)
        cdef double interval_s = ATTEND_S if self.report is None else ATTEND_WITH_PROGRESS_S
        self._attend_due_s = monotonic_s() + interval_s

    cdef _interrupt(self, error):
        """End the call as soon as can be, with this exception."""
        self._interruption = error
        self._interrupted_s = monotonic_s()
        with nogil:
            self._stop()
        if self._call.uses_interpreter:
            self._raise_in_threads(KeyboardInterrupt)

    cdef _raise_in_threads(self, error_type):
        """Have the threads raise at their next line of Python, or with None, withdraw that."""
        cdef Py_ssize_t index
        for index in range(self.size):
            PyThreadState_SetAsyncExc(
                self._slots[index].thread_id, NULL if error_type is None else <PyObject*>error_type
            )
