"""These structures describe the simulated cluster: its frequencies, nodes, users and clock."""

from libc.stdint cimport int64_t, uint64_t

cdef enum:
    NODE_CORES = 4
    # A request that finds this many waiting at its node is refused.
    MAX_WAITING = 4096
    # Longer times are counted as this.
    MAX_MS = 60000
    NO_USER = -1

cdef struct FreqTable:
    # The frequencies ascend.
    const int64_t *khz
    int size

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
    double util
    int last_load
    int idle_periods

cdef struct Node:
    bint serving
    # These are indices into the frequency table, and the lower one runs.
    int asked, cap
    double slowness
    # This is how many mean requests one busy core would have finished by `now_s`.
    double progress
    double now_s, request_s, next_end_s
    int busy, first_waiting, waiting, switches
    double busy_core_s, energy_j
    int64_t request_khz
    Core cores[NODE_CORES]
    Request queue[MAX_WAITING]

cdef struct User:
    uint64_t random
    bint present

cdef struct Pause:
    double until_s
    int user

cdef struct World:
    double now_s, rate_rps, next_arrival_s, next_governor_s
    uint64_t random
    int wanted_users, present_users, pauses, turn, arrivals, refused
