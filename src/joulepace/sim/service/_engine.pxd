"""These structures describe the simulated cluster: its frequencies, nodes, users and clock."""

from libc.stdint cimport int64_t, uint64_t

from joulepace.hal._governors cimport CpuSignals
from joulepace.wire._speed_rule cimport RuleValues

cdef enum:
    NODE_CORES = 4
    # A request that finds this many waiting at its node is refused.
    MAX_WAITING = 4096
    # Longer times are counted as this.
    MAX_MS = 60000
    NO_USER = -1

# This says what sets a node's frequency.
cdef enum Control:
    PINNED, BY_RULE, BY_GOVERNOR

cdef struct Request:
    double sent_s
    float size
    int user

cdef struct Core:
    bint busy
    Request request
    # This is the node's progress at which the request ends.
    double end
    # The rest is for the kernel's governors.
    double period_busy_s
    CpuSignals signals
    int last_load
    int idle_periods

cdef struct Node:
    bint serving
    Control control
    # These are indices into the frequency table. What was asked runs, but for the cap above it,
    # and for a floor under a governor.
    int asked, cap, floor
    # The rule or the governor next looks at the node at this time.
    double next_look_s
    RuleValues rule
    double smoothed_tasks
    # So many tasks that are not the service's are always runnable.
    int background_tasks
    double slowness
    # This is how many mean requests one busy core would have finished by `now_s`.
    double progress
    double now_s, request_s, next_end_s
    int busy, first_waiting, waiting, switches
    double busy_core_s, energy_j, khz_core_s
    # These sum the counts that a rule has seen.
    int looks, min_tasks, max_tasks
    double tasks_sum, tasks_squares
    int64_t request_khz
    double period_started_s
    Core cores[NODE_CORES]
    Request queue[MAX_WAITING]

cdef struct User:
    uint64_t random
    bint present

cdef struct Pause:
    double until_s
    int user

cdef struct World:
    double now_s, rate_rps, next_arrival_s
    uint64_t random
    int wanted_users, present_users, pauses, turn, arrivals, refused
