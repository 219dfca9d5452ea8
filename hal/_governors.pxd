# The kernel's cpufreq governors, as Linux 6.12 has them. Each returns an index into the table, and
# computes in whole numbers as the kernel does.

from libc.math cimport exp2
from libc.stdint cimport int64_t

cdef enum:
    CONSERVATIVE_UP_PERCENT = 80
    CONSERVATIVE_DOWN_PERCENT = 20
    CONSERVATIVE_STEP_PERCENT = 5
    CPU_CAPACITY = 1024
    # Without a task there is no tick, and schedutil hears only of the decay of the idle CPUs' load.
    IDLE_UPDATE_MS = 32

# `governors.py` has the tuning of each.
cdef enum GovernorKind:
    ONDEMAND, CONSERVATIVE, SCHEDUTIL

cdef struct FreqTable:
    # The frequencies ascend.
    const int64_t *khz
    int size

# This is the scheduler's tracking of one CPU's load (PELT), in shares of the CPU at its top.
cdef struct CpuSignals:
    double running, runnable
    # This is the utilisation that its task had when it last slept, which counts while it runs.
    double estimate
    # Running below the top slows the signals' clock. They make up for that when the CPU idles.
    double lag_s
    bint was_busy


cdef inline int round_up(FreqTable table, double khz) noexcept nogil:
    cdef int index = 0
    while index < table.size - 1 and table.khz[index] < khz:
        index += 1
    return index


cdef inline int round_down(FreqTable table, int64_t khz) noexcept nogil:
    cdef int index = round_up(table, khz)
    return index - 1 if index and table.khz[index] > khz else index


cdef inline int ondemand(FreqTable table, int load, int up_percent) noexcept nogil:
    """Pick a frequency in proportion to the busiest CPU's `load`, which is in percent."""
    cdef int64_t low = table.khz[0]
    cdef int64_t khz = low + load * (table.khz[table.size - 1] - low) // 100
    cdef int below = round_down(table, khz), above = round_up(table, khz)
    if load > up_percent:
        return table.size - 1
    return above if table.khz[above] - khz < khz - table.khz[below] else below


cdef inline int conservative(
    FreqTable table, int load, int current, int64_t *request_khz
) noexcept nogil:
    """Step the frequency up or down. `request_khz` keeps the unrounded one between calls."""
    cdef int64_t top = table.khz[table.size - 1]
    cdef int64_t step = top * CONSERVATIVE_STEP_PERCENT // 100
    if load > CONSERVATIVE_UP_PERCENT:
        request_khz[0] = min(request_khz[0] + step, top)
        return round_down(table, request_khz[0])
    if load < CONSERVATIVE_DOWN_PERCENT:
        request_khz[0] = max(request_khz[0] - step, table.khz[0])
        return round_up(table, request_khz[0])
    return current


cdef inline int schedutil(FreqTable table, int util) noexcept nogil:
    """Pick a frequency a quarter above the busiest CPU's `util`, which is out of 1024."""
    return round_up(table, table.khz[table.size - 1] * (util + util // 4) // CPU_CAPACITY)


cdef inline double pelt_kept(double span_s) noexcept nogil:
    """Return the share of a signal that is left after some time. It halves in 32 ms."""
    return exp2(-span_s / 0.032)


cdef inline void track_busy(
    CpuSignals *cpu, double kept, double tasks, double lag_s
) noexcept nogil:
    """Move a CPU's signals through a time in which it ran, with so many tasks in its queue."""
    cpu.running = cpu.running * kept + (1 - kept)
    cpu.runnable = cpu.runnable * kept + (1 - kept) * tasks
    cpu.lag_s += lag_s
    cpu.was_busy = True


cdef inline void track_idle(CpuSignals *cpu, double kept) noexcept nogil:
    """Move a CPU's signals through a time in which it had no task."""
    if cpu.was_busy:
        cpu.was_busy = False
        if cpu.running > cpu.estimate:
            cpu.estimate = cpu.running
        else:
            cpu.estimate += (cpu.running - cpu.estimate) / 4
        # A CPU that was saturated would not have idled at the top either.
        if cpu.running < 0.999:
            kept *= pelt_kept(cpu.lag_s)
        cpu.lag_s = 0
    cpu.running *= kept
    cpu.runnable *= kept


cdef inline double cpu_util(CpuSignals *cpu, bint is_busy) noexcept nogil:
    """Return the utilisation that schedutil sees on a CPU, from 0 to 1."""
    return min(max(cpu.running, cpu.runnable, cpu.estimate if is_busy else 0.0), 1.0)


cdef inline int sampled_load(
    double busy_s, double period_s, int *idle_periods, int *last_load
) noexcept nogil:
    """Return a CPU's load in percent over one period of ondemand or conservative."""
    if busy_s == 0:
        idle_periods[0] += 1
        return 0
    cdef int load = <int> (100 * busy_s / period_s + 1e-6)
    # A CPU that wakes from a long idle reuses its last load once.
    if idle_periods[0] > 2 and last_load[0]:
        load = last_load[0]
        last_load[0] = 0
    else:
        last_load[0] = load
    idle_periods[0] = 0
    return load
