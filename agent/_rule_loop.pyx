# cython: boundscheck=False, wraparound=False, cdivision=True
"""Follows a `SpeedRule` without the GIL: it counts the runnable tasks, and sets the frequencies."""

import os

from cpython.pythread cimport (
    WAIT_LOCK, PyThread_allocate_lock, PyThread_free_lock, PyThread_type_lock,
)
from libc.math cimport INFINITY, NAN, ceil, isnan
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memset
from posix.time cimport CLOCK_THREAD_CPUTIME_ID, clock_gettime, timespec
from posix.unistd cimport read

from joulepace.agent._held_cluster cimport Cluster, Cpu, count_ticks, set_khz, smoothed_load
from joulepace.agent._polling cimport (
    POLLIN, File, acquire, close_file, monotonic_s, poll, pollfd, release,
)
from joulepace.agent._proc_stat cimport (
    UNKNOWN, CpuLine, ProcStat, is_runnable, loadavg_running, next_cpu, procs_running, read_stat,
)
from joulepace.hal._governors cimport FreqTable, round_up
from joulepace.hal._mock_state cimport MockState
from joulepace.wire._speed_rule cimport RuleValues, next_khz, rule_values

# A count that is missing for less than this was caught while it was being written.
cdef double GRACE_S = 0.1
# A cluster that is not steered speeds up when a CPU's load passes the first share, and slows down
# below the second. One stray tick stays under the first.
cdef double WAKE_LOAD = 0.3, REST_LOAD = 0.1
# Slowing down, and reading the CPUs' ticks, each wait until they have cost at most this share of a
# core, but no longer than these times. Speeding up never waits.
cdef double COST_SHARE = 0.005, MAX_SLOWING_WAIT_S = 2, MAX_TICKS_WAIT_S = 0.25

# The sums since the last summary.
cdef struct Sums:
    double looks, tasks, squares, least, most
    double time_s, khz_s, task_s, khz_task_s
    bint was_blind
    # These describe the last write that failed. The error is zero if none did.
    const char *failed_path
    int error


cdef double thread_cpu_s() noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now)
    return now.tv_sec + 1e-9 * now.tv_nsec


cdef class RuleLoop:
    """Applies a rule to a board's clusters in every period, between `resume` and `pause`.

    It writes nothing after `pause` has returned, and nothing after the deadline. So a Python thread
    that is stuck can neither delay it nor keep it going.
    """

    cdef Cluster *clusters
    cdef Cpu *cpus
    cdef int count, cpu_count, steered_cores, own_tasks
    cdef ProcStat stat
    cdef File loadavg
    # These are the open `stat` files of the threads that are not to be counted.
    cdef int *batch_fds
    cdef int batch_count
    cdef bint counts_work, needs_ticks, is_closed
    cdef RuleValues rule
    cdef FreqTable allowed
    # The deadline has passed during a pause. The other times are NaN until there is one.
    cdef double deadline_s, stepped_s, blind_s
    cdef double slowing_due_s, ticks_due_s
    cdef double smoothed, wanted_khz
    cdef int tasks
    cdef Sums sums
    cdef PyThread_type_lock lock
    # This keeps alive the paths that the structures point into.
    cdef dict paths

    def __cinit__(
        self, clusters, steered, stat_path, loadavg_path, int own_tasks, bint counts_work
    ):
        """Prepare for these clusters. With `counts_work`, it keeps their residency."""
        cdef Cluster *cluster
        cdef int index
        self.paths = {}
        self.cpu_count = 1 + max([max(known.cpus) for known in clusters])
        self.cpus = <Cpu *> allocate(self.cpu_count, sizeof(Cpu))
        self.clusters = <Cluster *> allocate(len(clusters), sizeof(Cluster))
        self.count = len(clusters)
        self.lock = PyThread_allocate_lock()
        if self.lock == NULL:
            raise MemoryError
        for index, known in enumerate(clusters):
            cluster = &self.clusters[index]
            cluster.table = new_table(known.freqs_khz)
            cluster.busy_s = <double *> allocate(2 * cluster.table.size, sizeof(double))
            cluster.time_s = cluster.busy_s + cluster.table.size
            cluster.is_steered = steered[index]
            cluster.cores = len(known.cpus)
            self.steered_cores += cluster.cores if cluster.is_steered else 0
            for cpu in known.cpus:
                self.cpus[<int> cpu].cluster = cluster
        self.stat.file.path = self.encode_path(stat_path)
        if loadavg_path:
            self.loadavg.path = self.encode_path(loadavg_path)
        self.own_tasks = own_tasks
        self.counts_work = counts_work
        self.needs_ticks = counts_work or not all(steered)
        self.reset()

    def __dealloc__(self):
        cdef int index
        for index in range(self.count):
            free(<void *> self.clusters[index].table.khz)
            free(self.clusters[index].busy_s)
        close_file(&self.stat.file)
        close_file(&self.loadavg)
        free(self.stat.text)
        free(self.batch_fds)
        free(<void *> self.allowed.khz)
        free(self.clusters)
        free(self.cpus)
        if self.lock != NULL:
            PyThread_free_lock(self.lock)

    def pause(self):
        """Stop writing, and return the frequency that it has set for each cluster, or zero."""
        self.take_lock()
        self.deadline_s = -INFINITY
        release(self.lock)
        return [self.clusters[index].khz for index in range(self.count)]

    def reset(self):
        """Pause, and forget all that the next rule must not inherit."""
        cdef int index
        self.take_lock()
        self.deadline_s = self.slowing_due_s = self.ticks_due_s = -INFINITY
        self.smoothed = 0
        self.stepped_s = self.blind_s = self.wanted_khz = NAN
        self.tasks = self.stat.unfinished = UNKNOWN
        memset(&self.sums, 0, sizeof(Sums))
        for index in range(self.count):
            self.clusters[index].khz = self.clusters[index].files.error = 0
            self.clusters[index].load = NAN
            self.clusters[index].has_work = self.clusters[index].is_held = False
        for index in range(self.cpu_count):
            self.cpus[index].seen_s = NAN
        release(self.lock)

    def resume(self, rule, allowed_khz, handovers, double deadline_s):
        """Follow a rule after a pause. A cluster whose `Handover` is None is left alone."""
        cdef Cluster *cluster
        cdef int index
        self.rule = rule_values(rule)
        cdef FreqTable allowed = new_table(allowed_khz)
        free(<void *> self.allowed.khz)
        self.allowed = allowed
        for index, handover in enumerate(handovers):
            cluster = &self.clusters[index]
            cluster.is_held = handover is not None
            cluster.khz = cluster.files.error = 0
            cluster.retry_s = -INFINITY
            if handover is None:
                continue
            cluster.khz = handover.khz
            cluster.index = round_up(cluster.table, cluster.khz)
            cluster.ceiling = round_up(cluster.table, handover.ceiling_khz)
            cluster.low_khz, cluster.high_khz = handover.limits_khz
            cluster.low_bound_khz, cluster.high_bound_khz = handover.bounds_khz
            cluster.mock = <MockState *> <size_t> handover.mock_address
            cluster.files.deadline_s = deadline_s
            cluster.files.low_path = cluster.files.high_path = NULL
            if handover.paths:
                cluster.files.low_path = self.encode_path(handover.paths[0])
            if len(handover.paths) > 1:
                cluster.files.high_path = self.encode_path(handover.paths[1])
        self.take_lock()
        self.deadline_s = deadline_s
        release(self.lock)

    def leave_out(self, descriptors):
        """Leave threads out of each count. Their `stat` files must stay open until the next call."""
        cdef int *batch_fds = <int *> allocate(len(descriptors), sizeof(int))
        cdef int index, count = len(descriptors)
        for index in range(count):
            batch_fds[index] = descriptors[index]
        self.take_lock()
        free(self.batch_fds)
        self.batch_fds, self.batch_count = batch_fds, count
        release(self.lock)

    def step(self, double now_s):
        """Apply the rule once, on the caller's clock."""
        with nogil:
            acquire(self.lock, WAIT_LOCK)
            if now_s < self.deadline_s:
                self.apply_rule(now_s)
            release(self.lock)

    def run(self, int wake_fd):
        """Apply the rule in every period until `close`. Write to `wake_fd` after any change."""
        cdef pollfd wake
        cdef char drained[64]
        cdef double now_s, due_s = 0
        cdef int wait_ms
        wake.fd = wake_fd
        wake.events = POLLIN
        with nogil:
            while not self.is_closed:
                acquire(self.lock, WAIT_LOCK)
                now_s = monotonic_s()
                wait_ms = -1
                if now_s < self.deadline_s:
                    if now_s >= due_s:
                        self.apply_rule(now_s)
                        due_s = max(due_s, now_s - self.rule.period_s / 2) + self.rule.period_s
                    due_s = min(due_s, now_s + self.rule.period_s)
                    wait_ms = <int> ceil(1000 * (due_s - now_s))
                release(self.lock)
                if poll(&wake, 1, wait_ms) > 0 and read(wake_fd, drained, sizeof(drained)) == 0:
                    break

    def close(self):
        """Stop for good."""
        self.reset()
        self.is_closed = True

    def take_summary(self):
        """Return what has happened since the last call.

        That is the fields of a `RunQueue` or None, the mean frequency or NaN, whether the count was
        missing, and the path and the `errno` of a write that failed, or None.
        """
        cdef int index
        self.take_lock()
        cdef Sums sums = self.sums
        cdef double tasks = self.tasks, mean_khz = self.steered_khz()
        memset(&self.sums, 0, sizeof(Sums))
        self.sums.was_blind = sums.was_blind and self.tasks == UNKNOWN
        for index in range(self.count):
            if self.clusters[index].is_held:
                self.note_failure(&self.clusters[index])
        release(self.lock)
        queue = (tasks, tasks * tasks, tasks, tasks) if tasks >= 0 else None
        if sums.looks:
            queue = sums.tasks / sums.looks, sums.squares / sums.looks, sums.least, sums.most
        if sums.time_s:
            mean_khz = sums.khz_task_s / sums.task_s if sums.task_s else sums.khz_s / sums.time_s
        failure = (os.fsdecode(sums.failed_path), sums.error) if sums.error else None
        return queue, mean_khz, sums.was_blind, failure

    def residency(self, int index):
        """Return a cluster's busy time and time at each frequency that it was set to."""
        cdef Cluster *cluster = &self.clusters[index]
        self.take_lock()
        try:
            return {
                cluster.table.khz[index]: (cluster.busy_s[index], cluster.time_s[index])
                for index in range(cluster.table.size)
                if cluster.time_s[index]
            }
        finally:
            release(self.lock)

    cdef void take_lock(self) noexcept:
        with nogil:
            acquire(self.lock, WAIT_LOCK)

    cdef const char *encode_path(self, path) except NULL:
        cdef bytes encoded = self.paths.setdefault(path, os.fsencode(path))
        return encoded

    cdef void apply_rule(self, double now_s) noexcept nogil:
        cdef double span_s = 0 if isnan(self.stepped_s) else max(now_s - self.stepped_s, 0.0)
        cdef int tasks = self.observe(now_s, span_s)
        cdef bint is_blind = False
        self.stepped_s = now_s
        self.add_to_sums(tasks, span_s)
        if tasks != UNKNOWN:
            self.tasks = tasks
            self.blind_s = NAN
            self.wanted_khz = next_khz(&self.rule, &self.smoothed, tasks)
        elif isnan(self.blind_s):
            self.blind_s = now_s
        elif now_s - self.blind_s >= GRACE_S:
            self.tasks = UNKNOWN
            self.wanted_khz = INFINITY
            self.sums.was_blind = is_blind = True
        if not isnan(self.wanted_khz):
            self.set_frequencies(now_s, is_blind)

    cdef int observe(self, double now_s, double span_s) noexcept nogil:
        """Bring the clusters' loads up to date, and return the runnable tasks or `UNKNOWN`."""
        cdef bint is_mock = self.clusters[0].mock != NULL
        cdef bint wants_ticks = self.needs_ticks and not is_mock and now_s >= self.ticks_due_s
        cdef int tasks = self.observe_mock(span_s) if is_mock else <int> UNKNOWN
        cdef double started_s = 0
        if tasks != UNKNOWN:
            return tasks
        # The kernel takes long to write `stat` for many CPUs, and no time to write `loadavg`.
        if self.loadavg.path != NULL:
            tasks = loadavg_running(&self.loadavg, now_s)
        if wants_ticks and not self.counts_work and tasks != UNKNOWN:
            started_s = thread_cpu_s()
        if wants_ticks or tasks == UNKNOWN:
            read_stat(&self.stat, now_s)
        if tasks == UNKNOWN:
            tasks = procs_running(&self.stat)
        if wants_ticks:
            self.observe_cpus(now_s)
        if started_s:
            self.ticks_due_s = now_s + min(
                (thread_cpu_s() - started_s) / COST_SHARE, MAX_TICKS_WAIT_S
            )
        if tasks > self.own_tasks and self.batch_count:
            tasks = self.without_batch(tasks, now_s)
        return tasks if tasks == UNKNOWN else max(tasks - self.own_tasks, 0)

    cdef int without_batch(self, int tasks, double now_s) noexcept nogil:
        """Take the workers' runnable threads off a count."""
        cdef int index, again = UNKNOWN, batch = 0
        for index in range(self.batch_count):
            batch += is_runnable(self.batch_fds[index])
        # A worker that has blocked since the count would otherwise pass for the service's task.
        if self.loadavg.path != NULL:
            again = loadavg_running(&self.loadavg, now_s)
        return max((tasks if again == UNKNOWN else min(tasks, again)) - batch, 0)

    cdef void observe_cpus(self, double now_s) noexcept nogil:
        cdef Py_ssize_t offset = 0
        cdef CpuLine line
        cdef int index
        for index in range(self.count):
            self.clusters[index].load = NAN
        while next_cpu(&self.stat, &offset, &line):
            if line.cpu < self.cpu_count and self.cpus[<int> line.cpu].cluster != NULL:
                count_ticks(&self.cpus[<int> line.cpu], &line, now_s)

    cdef int observe_mock(self, double span_s) noexcept nogil:
        """Take a mock board's loads, and return the tasks that were published, or `UNKNOWN`."""
        cdef int index, tasks = UNKNOWN
        cdef bint has_work = False
        cdef Cluster *cluster
        cdef double share
        for index in range(self.count):
            cluster = &self.clusters[index]
            has_work = has_work or (cluster.mock != NULL and cluster.mock.has_work)
        for index in range(self.count):
            cluster = &self.clusters[index]
            if cluster.mock == NULL:
                continue
            share = min(cluster.mock.tasks, 1)
            if cluster.mock.is_fed:
                tasks = max(tasks, 0) + cluster.mock.tasks
            elif has_work:
                share = (cluster.mock.work_core_s - cluster.mock_work_s) / span_s if span_s else 0
            cluster.mock_work_s = cluster.mock.work_core_s
            cluster.load = smoothed_load(cluster.load, min(share, 1.0), span_s)
        return tasks

    cdef void add_to_sums(self, int tasks, double span_s) noexcept nogil:
        """Account for a new count, and for the period that it ends."""
        cdef Sums *sums = &self.sums
        cdef double khz = self.steered_khz()
        cdef double running = (self.running_tasks(self.tasks) + self.running_tasks(tasks)) / 2
        cdef int index
        for index in range(self.count):
            self.clusters[index].time_s[self.clusters[index].index] += span_s
        if not isnan(khz):
            sums.time_s += span_s
            sums.khz_s += span_s * khz
            sums.task_s += span_s * running
            sums.khz_task_s += span_s * running * khz
        if tasks != UNKNOWN:
            sums.least = min(sums.least, tasks) if sums.looks else tasks
            sums.most = max(sums.most, tasks)
            sums.looks += 1
            sums.tasks += tasks
            sums.squares += <double> tasks * tasks

    cdef double running_tasks(self, int tasks) noexcept nogil:
        return min(max(tasks - self.rule.background_tasks, 0.0), self.steered_cores)

    cdef double steered_khz(self) noexcept nogil:
        """Return the mean frequency of the steered clusters, or NaN if none is set."""
        cdef double total_khz = 0
        cdef int index, count = 0
        cdef Cluster *cluster
        for index in range(self.count):
            cluster = &self.clusters[index]
            if cluster.is_steered and cluster.khz:
                total_khz += min(max(cluster.khz, cluster.low_bound_khz), cluster.high_bound_khz)
                count += 1
        return total_khz / count if count else NAN

    cdef void note_failure(self, Cluster *cluster) noexcept nogil:
        if cluster.files.error:
            self.sums.failed_path = cluster.files.failed_path
            self.sums.error = cluster.files.error

    cdef void set_frequencies(self, double now_s, bint is_blind) noexcept nogil:
        cdef double wanted_khz = self.wanted_khz, started_s = 0
        cdef Cluster *cluster
        cdef int number, index, khz
        cdef bint must_wait
        if self.allowed.size:
            wanted_khz = self.allowed.khz[round_up(self.allowed, wanted_khz)]
        for number in range(self.count):
            cluster = &self.clusters[number]
            if not cluster.is_held or now_s < cluster.retry_s:
                continue
            if cluster.is_steered:
                index = min(round_up(cluster.table, wanted_khz), cluster.ceiling)
            elif isnan(cluster.load) and not is_blind:
                continue
            else:
                cluster.has_work = cluster.load > (REST_LOAD if cluster.has_work else WAKE_LOAD)
                index = cluster.ceiling if cluster.has_work or is_blind else 0
            khz = min(max(<int> cluster.table.khz[index], cluster.low_khz), cluster.high_khz)
            must_wait = cluster.index <= cluster.ceiling and now_s < self.slowing_due_s
            if khz == cluster.khz or (khz < cluster.khz and must_wait):
                continue
            if not started_s:
                started_s = thread_cpu_s()
            set_khz(cluster, khz, now_s)
            self.note_failure(cluster)
        if started_s:
            # What was not spent in the last second may be spent at once.
            self.slowing_due_s = min(
                max(self.slowing_due_s, now_s - 1) + (thread_cpu_s() - started_s) / COST_SHARE,
                now_s + MAX_SLOWING_WAIT_S,
            )


cdef void *allocate(size_t count, size_t size) except NULL:
    cdef void *memory = calloc(count + 1, size)
    if memory == NULL:
        raise MemoryError
    return memory


cdef FreqTable new_table(freqs_khz) except *:
    cdef int64_t *khz = <int64_t *> allocate(len(freqs_khz), sizeof(int64_t))
    cdef int index
    for index, freq_khz in enumerate(freqs_khz):
        khz[index] = freq_khz
    cdef FreqTable table
    table.khz = khz
    table.size = len(freqs_khz)
    return table
