"""Defines the simulated cluster's nodes, users and clock, and the small functions on them."""

from libc.math cimport log
from libc.stdint cimport int64_t, uint64_t

from joulepace.hal._governors cimport (
    CpuSignals, FreqTable, cpu_util, pelt_kept, sampled_load, track_busy, track_idle
)
from joulepace.wire._speed_rule cimport RuleValues

cdef enum:
    NODE_CORES = 4
    # A request that finds this many waiting at its node is refused.
    MAX_WAITING = 4096
    # Longer times are counted as this.
    MAX_MS = 60000
    NO_USER = -1
    MAX_FREQS = 64
    SERVICE_SLOTS = 4

# This says what sets a node's frequency.
cdef enum Control:
    PINNED, BY_RULE, BY_GOVERNOR

cdef struct Request:
    double sent_s
    float size
    int user, service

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

# This is what one service has on one node.
cdef struct Server:
    # With a weight of 0, the balancer sends it nothing.
    int weight
    int open_requests, served
    # Round robin sends to the server with the most credit.
    int credit
    double busy_core_s

cdef struct Node:
    Server servers[SERVICE_SLOTS]
    # At each of its frequencies it draws `idle_w`, and `core_w` more for each busy core.
    int freq_count
    int64_t khz[MAX_FREQS]
    double idle_w[MAX_FREQS]
    double core_w[MAX_FREQS]
    # Batch work takes this share of the cores that no request needs.
    double batch_share, batch_core_s
    Control control
    # These are indices into the frequency table. What was asked runs, but for the cap above it,
    # and for a floor under a governor.
    int asked, cap, floor
    # The rule or the governor next looks at the node at this time.
    double next_look_s
    RuleValues rule
    double smoothed_tasks
    double slowness
    # This is how many mean requests one busy core would have finished by `now_s`.
    double progress
    double now_s, request_s, next_end_s
    int busy, first_waiting, waiting, switches
    double busy_core_s, energy_j, khz_core_s
    # These two are taken with the energy, which may be more often than the rest.
    double step_core_s, step_khz_s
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

cdef struct Stream:
    double rate_rps, next_arrival_s
    uint64_t random
    int turn, arrivals, refused

cdef struct World:
    double now_s
    Stream streams[SERVICE_SLOTS]
    int wanted_users, present_users, pauses


cdef inline FreqTable table_of(Node *node) noexcept nogil:
    return FreqTable(<const int64_t *> &node.khz[0], node.freq_count)


cdef inline uint64_t draw(uint64_t *state) noexcept nogil:
    """Return the next random number of SplitMix64 (Steele, Lea and Flood)."""
    state[0] += 0x9E3779B97F4A7C15ULL
    cdef uint64_t z = (state[0] ^ (state[0] >> 30)) * 0xBF58476D1CE4E5B9ULL
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL
    return z ^ (z >> 31)


cdef inline double exponential(uint64_t *state) noexcept nogil:
    return -log(((draw(state) >> 11) + 1) / 9007199254740992.0)


cdef inline void track_load(Node *node, double span_s, double speed) noexcept nogil:
    """Move the scheduler's signals on. Waiting requests are runnable tasks, spread over the cores."""
    cdef double busy_kept = pelt_kept(span_s * speed), idle_kept = pelt_kept(span_s)
    cdef double tasks = 1 + node.waiting / <double> NODE_CORES
    cdef int index
    for index in range(NODE_CORES):
        if node.cores[index].busy:
            track_busy(&node.cores[index].signals, busy_kept, tasks, span_s * (1 - speed))
        else:
            track_idle(&node.cores[index].signals, idle_kept)


cdef inline double top_util(Node *node) noexcept nogil:
    """Return the highest utilisation that schedutil sees on any core."""
    cdef double util = 0
    cdef Core *core
    cdef int index
    for index in range(NODE_CORES):
        core = &node.cores[index]
        util = max(util, cpu_util(&core.signals, core.busy))
    return util


cdef inline int top_load(Node *node) noexcept nogil:
    """End a sampling period, and return the busiest core's load in percent."""
    cdef double period_s = node.now_s - node.period_started_s
    cdef int index, load, highest = 0
    cdef Core *core
    node.period_started_s = node.now_s
    for index in range(NODE_CORES):
        core = &node.cores[index]
        load = sampled_load(core.period_busy_s, period_s, &core.idle_periods, &core.last_load)
        core.period_busy_s = 0
        highest = max(highest, load)
    return highest


cdef inline Core *first_to_end(Node *node) noexcept nogil:
    cdef Core *first = NULL
    cdef int index
    for index in range(NODE_CORES):
        if node.cores[index].busy and (first == NULL or node.cores[index].end < first.end):
            first = &node.cores[index]
    return first
