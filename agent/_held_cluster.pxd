# One cluster as the rule's loop holds it: its load, its frequency, and the time at each frequency.

from libc.math cimport exp, fabs, isnan

from joulepace.agent._polling cimport monotonic_s
from joulepace.agent._proc_stat cimport CpuLine
from joulepace.agent._speed_files cimport SpeedFiles, write_speed
from joulepace.hal._governors cimport FreqTable, round_up
from joulepace.hal._mock_state cimport MockState, enter, leave, set_request

cdef extern from "<unistd.h>" nogil:
    enum: _SC_CLK_TCK
    long sysconf(int)

cdef enum:
    LOAD_SMOOTHING_MS = 40
    # A write that has failed is tried again after this time.
    RETRY_MS = 100

cdef struct Cluster:
    FreqTable table
    bint is_steered, is_held
    # A cluster has either files or the state of a mock.
    SpeedFiles files
    MockState *mock
    # What is written stays within the user's limits, and what runs within the bounds.
    int low_khz, high_khz, low_bound_khz, high_bound_khz
    # These are indices into the table: the most that may be set, and what is set.
    int ceiling, index
    # This is what was written last, or zero after a failure.
    int khz
    double retry_s
    int cores
    bint has_work
    # This is the load of its busiest CPU, or NaN.
    double load
    double mock_work_s
    # For each frequency, these are the cores' mean busy time and the time.
    double *busy_s
    double *time_s

cdef struct Cpu:
    Cluster *cluster
    double busy_ticks, total_ticks, seen_s, load


cdef inline double smoothed_load(double load, double share, double span_s) noexcept nogil:
    cdef double kept = exp(-1000 * span_s / <int> LOAD_SMOOTHING_MS)
    return share if isnan(load) else share + (load - share) * kept


cdef inline void count_ticks(Cpu *cpu, CpuLine *line, double now_s) noexcept nogil:
    """Add a CPU's new ticks to its load, and to the frequency that its cluster has run at."""
    cdef Cluster *cluster = cpu.cluster
    cdef double tick_s = 1.0 / sysconf(_SC_CLK_TCK)
    cdef double busy = line.busy_ticks - cpu.busy_ticks, total = line.total_ticks - cpu.total_ticks
    cdef double span_s = now_s - cpu.seen_s, busy_s = busy * tick_s
    if isnan(span_s) or total < 0 or busy < 0:
        cpu.load = 0
    elif total > 0:
        # A ratio of so few ticks is biased, so it serves only where they do not keep time.
        if fabs(total * tick_s - span_s) > 3 * tick_s:
            busy_s = span_s * busy / total
        cluster.busy_s[cluster.index] += busy_s / cluster.cores
        cpu.load = smoothed_load(cpu.load, min(busy / total, 1.0), total * tick_s)
    if isnan(span_s) or total != 0:
        cpu.busy_ticks = line.busy_ticks
        cpu.total_ticks = line.total_ticks
        cpu.seen_s = now_s
    if not cluster.load >= cpu.load:
        cluster.load = cpu.load


cdef inline void set_khz(Cluster *cluster, int khz, double now_s) noexcept nogil:
    if cluster.mock != NULL:
        enter(cluster.mock, now_s)
        if monotonic_s() < cluster.files.deadline_s:
            set_request(cluster.mock, khz)
        leave(cluster.mock)
    elif not write_speed(&cluster.files, cluster.khz, khz):
        cluster.khz = 0
        cluster.retry_s = now_s + 1e-3 * <int> RETRY_MS
        return
    cluster.khz = khz
    cluster.index = round_up(cluster.table, khz)
