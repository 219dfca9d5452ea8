# The step of a `SpeedRule`, which the agent and the simulator both compile. `speed_rule.py` has
# the meaning of each field.

cdef struct RuleValues:
    double period_s, floor_khz, ceiling_khz, idle_khz, knee_tasks, khz_per_task, background_tasks
    double rise_share, fall_share


cdef inline RuleValues rule_values(object rule) except *:
    """Copy the numbers of a `SpeedRule`."""
    return RuleValues(
        rule.period_s, rule.floor_khz, rule.ceiling_khz, rule.idle_khz, rule.knee_tasks,
        rule.khz_per_task, rule.background_tasks, rule.rise_share, rule.fall_share,
    )


cdef inline double next_khz(RuleValues* rule, double* smoothed, double runnable) noexcept nogil:
    """Take one period's count of runnable tasks, and return the frequency to round up from.

    `smoothed` keeps the smoothed count of the service's tasks between calls, and starts at 0.
    """
    cdef double tasks = max(runnable - rule.background_tasks, 0.0)
    cdef double share = rule.rise_share if tasks > smoothed[0] else rule.fall_share
    smoothed[0] += share * (tasks - smoothed[0])
    if tasks == 0 and smoothed[0] < 1:
        return rule.idle_khz
    cdef double queued = max(smoothed[0] - rule.knee_tasks, 0.0)
    return min(rule.floor_khz + rule.khz_per_task * queued, rule.ceiling_khz)
