# The state of one mock cluster, in memory that processes share, and how it moves through time.
#
# No thread runs its governor. Whoever reads or changes the state first works out every look that
# the governor has taken since, so it is never late, however busy the host is.

from libc.stdint cimport int64_t
from posix.unistd cimport usleep

from joulepace.hal._governors cimport (
    CONSERVATIVE, CPU_CAPACITY, IDLE_UPDATE_MS, SCHEDUTIL, CpuSignals, FreqTable, conservative,
    cpu_util, ondemand, pelt_kept, round_down, sampled_load, schedutil, track_busy, track_idle,
)

cdef extern from * nogil:
    int test_and_set "__sync_lock_test_and_set"(int *, int)
    void clear "__sync_lock_release"(int *)

cdef enum:
    MAX_FREQS = 512
    # The governor of a larger cluster sees only so many of its cores.
    MAX_CORES = 64
    # A back end and 1,024 workers each have a lane.
    LANES = 1025
    # After a longer time without a reader, the governor has settled, and its looks are skipped.
    SETTLED_S = 5
    # A process that holds the lock for this many waits was killed or stopped, and loses it.
    LOCK_WAITS = 1000
    LOCK_WAIT_US = 100

cdef struct MockCore:
    bint is_busy
    double started_s, period_busy_s
    CpuSignals signals
    int last_load, idle_periods

# All zeros are a cluster at rest under `performance`.
cdef struct MockState:
    int lock
    int freq_count, core_count
    int64_t khz[MAX_FREQS]
    double now_s
    # These are zero if nothing is requested, without a thermal cap, and without a ceiling.
    int64_t request_khz, cap_khz, ceiling_khz
    # A period of zero stands for `performance`. `picked` is an index into `khz`.
    int kind, up_percent, down_factor, picked
    double period_s, period_started_s, next_look_s
    int64_t conservative_khz
    # `is_fed` says whether the count of tasks comes from the lanes, or is the host's.
    bint is_fed, has_work
    int tasks
    int lane_tasks[LANES]
    # The second is the part of the first that was done at idle priority.
    double work_core_s, niced_core_s
    MockCore cores[MAX_CORES]
    # For each frequency, these are the time at it, and the time that fed tasks ran at it.
    double time_s[MAX_FREQS]
    double busy_core_s[MAX_FREQS]


cdef inline void enter(MockState *state, double now_s) noexcept nogil:
    """Lock the state, and bring it up to `now_s`."""
    cdef int waits = 0
    while test_and_set(&state.lock, 1) and waits < LOCK_WAITS:
        usleep(LOCK_WAIT_US)
        waits += 1
    # The clock starts again at a reboot.
    if now_s < state.now_s - SETTLED_S:
        state.now_s = now_s
        restart_governor(state)
    cdef double settled_s = state.now_s + SETTLED_S
    while is_governed(state) and state.next_look_s <= min(now_s, settled_s):
        pass_time(state, state.next_look_s)
        look(state)
    pass_time(state, now_s)
    if now_s > settled_s:
        restart_governor(state)


cdef inline void leave(MockState *state) noexcept nogil:
    clear(&state.lock)


cdef inline int64_t running_khz(MockState *state) noexcept nogil:
    cdef int64_t khz = state.request_khz
    if not khz:
        khz = state.khz[state.picked if state.period_s else state.freq_count - 1]
    if state.ceiling_khz:
        khz = min(khz, state.ceiling_khz)
    return min(khz, state.cap_khz) if state.cap_khz else khz


cdef inline void set_request(MockState *state, int64_t khz) noexcept nogil:
    """Set a frequency, or with zero hand the cluster back to its governor."""
    if state.request_khz and not khz:
        state.picked = round_down(freq_table(state), state.request_khz)
        restart_governor(state)
    state.request_khz = khz


cdef inline void set_tasks(MockState *state, int tasks) noexcept nogil:
    """Change the number of tasks. A new one takes the first free core, and the oldest ends."""
    cdef int index, oldest, busy = min(state.tasks, state.core_count)
    for index in range(state.core_count):
        if busy < tasks and not state.cores[index].is_busy:
            state.cores[index].is_busy = True
            state.cores[index].started_s = state.now_s
            busy += 1
    while busy > tasks:
        oldest = 0
        for index in range(state.core_count):
            if state.cores[index].is_busy and (
                not state.cores[oldest].is_busy
                or state.cores[index].started_s < state.cores[oldest].started_s
            ):
                oldest = index
        state.cores[oldest].is_busy = False
        busy -= 1
    if tasks != state.tasks:
        state.tasks = tasks
        # The scheduler calls schedutil whenever a task comes or goes.
        if is_governed(state) and state.kind == SCHEDUTIL:
            look(state)


cdef inline void restart_governor(MockState *state) noexcept nogil:
    cdef int index
    state.period_started_s = state.now_s
    state.next_look_s = state.now_s + state.period_s
    state.conservative_khz = state.khz[state.picked]
    for index in range(state.core_count):
        state.cores[index].period_busy_s = 0


cdef inline bint is_governed(MockState *state) noexcept nogil:
    return state.period_s > 0 and not state.request_khz


cdef inline void pass_time(MockState *state, double until_s) noexcept nogil:
    """Account for a time in which neither the frequency nor the tasks changed."""
    cdef double span_s = until_s - state.now_s
    if span_s <= 0:
        return
    cdef int index = round_down(freq_table(state), running_khz(state))
    state.now_s = until_s
    state.time_s[index] += span_s
    if state.is_fed:
        state.busy_core_s[index] += span_s * min(state.tasks, state.core_count)
    if not state.period_s:
        return
    cdef double speed = <double> state.khz[index] / <double> state.khz[state.freq_count - 1]
    cdef double busy_kept = pelt_kept(span_s * speed), idle_kept = pelt_kept(span_s)
    cdef double queue = max(1.0, <double> state.tasks / <double> state.core_count)
    for index in range(state.core_count):
        if state.cores[index].is_busy:
            state.cores[index].period_busy_s += span_s
            track_busy(&state.cores[index].signals, busy_kept, queue, span_s * (1 - speed))
        else:
            track_idle(&state.cores[index].signals, idle_kept)


cdef inline void look(MockState *state) noexcept nogil:
    """Let the governor pick a frequency, and plan its next look."""
    cdef FreqTable table = freq_table(state)
    cdef double util = 0, wait_s = state.period_s
    cdef int index, load = 0
    cdef MockCore *core
    if state.kind == SCHEDUTIL:
        for index in range(state.core_count):
            util = max(util, cpu_util(&state.cores[index].signals, state.cores[index].is_busy))
        state.picked = schedutil(table, <int> (util * <int> CPU_CAPACITY))
        if not state.tasks:
            wait_s = 1e-3 * <int> IDLE_UPDATE_MS
    else:
        for index in range(state.core_count):
            core = &state.cores[index]
            load = max(load, sampled_load(
                core.period_busy_s, state.now_s - state.period_started_s,
                &core.idle_periods, &core.last_load,
            ))
            core.period_busy_s = 0
        state.period_started_s = state.now_s
        if state.kind == CONSERVATIVE:
            state.picked = conservative(table, load, state.picked, &state.conservative_khz)
        else:
            state.picked = ondemand(table, load, state.up_percent)
            if load > state.up_percent:
                wait_s *= state.down_factor
    state.next_look_s = state.now_s + wait_s


cdef inline FreqTable freq_table(MockState *state) noexcept nogil:
    cdef FreqTable table
    table.khz = &state.khz[0]
    table.size = state.freq_count
    return table
