# cython: boundscheck=False, wraparound=False, cdivision=True
"""A cluster of web servers, request by request.

A balancer sends each request to the serving node with the fewest, where it waits for a core. Each
user, and the stream of open arrivals, has random numbers of its own, so that what a policy does
changes neither the sizes of requests nor the pauses between them.
"""

from array import array

from libc.math cimport INFINITY, log, pow
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from joulepace.sim.service._governors cimport Table, conservative, ondemand, schedutil

cdef enum:
    NODE_CORES = 4
    # A request that finds this many waiting at its node is refused.
    QUEUE = 4096
    # Longer times are booked as this.
    MAX_MS = 60000
    NO_USER = -1

# In the order of GOVERNORS.
cdef enum:
    NONE, ONDEMAND, CONSERVATIVE, SCHEDUTIL

# The kernel's sampling period on these boards, and the half-life of its utilisation signal.
cdef double GOVERNOR_PERIOD_S = 0.01
cdef double PELT_KEPT = pow(0.5, GOVERNOR_PERIOD_S / 0.032)

CORES = NODE_CORES
GOVERNORS = ("ondemand", "conservative", "schedutil")

cdef struct Job:
    double sent_s
    float size
    int user

cdef struct Core:
    bint busy
    Job job
    # The node's progress at which the job ends.
    double end
    # For the kernel's governors.
    double period_busy_s
    double util
    int last_load
    int idle_periods

cdef struct Node:
    bint serving
    # Indices into the frequency table. The lower one runs.
    int asked, cap
    double slowness
    # How many mean requests one busy core would have finished by `now_s`.
    double progress, now_s, request_s, next_end_s
    int busy, first_waiting, waiting, switches
    double busy_core_s, energy_j
    int64_t request_khz
    Core cores[NODE_CORES]
    Job queue[QUEUE]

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


cdef inline uint64_t draw(uint64_t *state) noexcept nogil:
    """SplitMix64 (Steele, Lea and Flood)."""
    state[0] += 0x9E3779B97F4A7C15ULL
    cdef uint64_t z = (state[0] ^ (state[0] >> 30)) * 0xBF58476D1CE4E5B9ULL
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL
    return z ^ (z >> 31)


cdef inline double exponential(uint64_t *state) noexcept nogil:
    return -log(((draw(state) >> 11) + 1) / 9007199254740992.0)


cdef class Engine:
    # All that changes lies in one block, so that a snapshot is a plain copy.
    cdef char *block
    cdef size_t block_bytes
    cdef World *world
    cdef Node *nodes
    cdef User *users
    # A heap, earliest first.
    cdef Pause *pauses
    cdef int node_count, max_users
    # Answers by whole milliseconds, since the last `take_traffic`.
    cdef int counts[MAX_MS + 1]
    cdef int longest_ms
    cdef const double[::1] sizes, idle_w, core_w
    cdef const long long[::1] freqs_khz
    cdef Table table
    cdef int governor
    cdef double scaling_s, fixed_s, contention, network_s, think_s

    def __cinit__(
        self, workload, sizes, freqs_khz, idle_w, core_w, int nodes, int max_users, governor,
        uint64_t seed,
    ):
        cdef int index
        self.sizes = array("d", sizes)
        self.idle_w, self.core_w = array("d", idle_w), array("d", core_w)
        self.freqs_khz = array("q", freqs_khz)
        self.table = Table(<const int64_t *> &self.freqs_khz[0], len(freqs_khz))
        self.governor = GOVERNORS.index(governor) + 1 if governor else 0
        self.scaling_s, self.fixed_s = workload.scaling_s, workload.fixed_s
        self.contention, self.network_s = workload.contention, workload.network_s
        self.think_s = workload.think_s
        self.node_count, self.max_users = nodes, max_users
        self.block_bytes = (
            sizeof(World) + nodes * sizeof(Node) + max_users * (sizeof(User) + sizeof(Pause))
        )
        self.block = <char *> calloc(1, self.block_bytes)
        if self.block == NULL:
            raise MemoryError
        self.world = <World *> self.block
        self.nodes = <Node *> (self.world + 1)
        self.users = <User *> (self.nodes + nodes)
        self.pauses = <Pause *> (self.users + max_users)
        self.world.random = draw(&seed)
        self.world.next_arrival_s = INFINITY
        self.world.next_governor_s = GOVERNOR_PERIOD_S if governor else INFINITY
        for index in range(max_users):
            self.users[index].random = draw(&seed)
        for index in range(nodes):
            self.nodes[index].asked = self.nodes[index].cap = self.table.size - 1
            self.nodes[index].request_khz = freqs_khz[len(freqs_khz) - 1]
            self.nodes[index].serving, self.nodes[index].slowness = True, 1
            self.plan(&self.nodes[index])

    def __dealloc__(self):
        free(self.block)

    def set_users(self, int users):
        """Those who are no longer wanted leave when their pause ends."""
        cdef int user, before = self.world.wanted_users
        if not 0 <= users <= self.max_users:
            raise ValueError(f"users must be from 0 to {self.max_users}")
        self.world.wanted_users = users
        for user in range(before, users):
            if not self.users[user].present:
                self.users[user].present = True
                self.world.present_users += 1
                self.pause(user)

    def set_rate(self, double rate_rps):
        """Of Poisson arrivals that wait for nobody."""
        self.world.rate_rps = rate_rps
        self.plan_arrival()

    def set_node(self, int index, int asked, int cap, double slowness, bint serving):
        """Under a kernel governor, `asked` is ignored."""
        cdef Node *node = self.node_at(index)
        if not (0 <= asked < self.table.size and 0 <= cap < self.table.size and slowness > 0):
            raise ValueError("a frequency is outside the table, or the slowness is not above 0")
        self.catch_up(node)
        if self.governor == NONE:
            node.switches += node.asked != asked
            node.asked = asked
        node.cap, node.slowness, node.serving = cap, slowness, serving
        self.plan(node)

    def run(self, double until_s):
        with nogil:
            while self.step(until_s):
                pass
            self.world.now_s = until_s

    def take_traffic(self):
        """The users present; and since the last call, the arrivals, refusals and answers by time."""
        cdef int ms
        answered = {}
        for ms in range(self.longest_ms + 1):
            if self.counts[ms]:
                answered[ms] = self.counts[ms]
                self.counts[ms] = 0
        result = self.world.present_users, self.world.arrivals, self.world.refused, answered
        self.longest_ms = self.world.arrivals = self.world.refused = 0
        return result

    def take_node(self, int index):
        """Busy core seconds, joules and switches since the last call; its kHz and requests now."""
        cdef Node *node = self.node_at(index)
        self.catch_up(node)
        result = (
            node.busy_core_s, node.energy_j, node.switches,
            self.freqs_khz[min(node.asked, node.cap)], node.busy + node.waiting,
        )
        node.busy_core_s = node.energy_j = node.switches = 0
        return result

    def snapshot(self):
        """Take the traffic first: answers that have not been taken are not part of it."""
        return self.block[:self.block_bytes]

    def restore(self, bytes snapshot):
        if <size_t> len(snapshot) != self.block_bytes:
            raise ValueError("this snapshot is of another engine")
        memcpy(self.block, <const char *> snapshot, self.block_bytes)

    cdef Node *node_at(self, int index) except NULL:
        if not 0 <= index < self.node_count:
            raise IndexError(index)
        return &self.nodes[index]

    cdef bint step(self, double until_s) noexcept nogil:
        """Handle the next event, unless it lies beyond `until_s`."""
        cdef World *world = self.world
        cdef Node *ending = &self.nodes[0]
        cdef double pause_s = self.pauses[0].until_s if world.pauses else INFINITY
        cdef int index, user
        for index in range(1, self.node_count):
            if self.nodes[index].next_end_s < ending.next_end_s:
                ending = &self.nodes[index]
        world.now_s = min(ending.next_end_s, pause_s, world.next_arrival_s, world.next_governor_s)
        if world.now_s > until_s:
            return False
        if world.now_s == ending.next_end_s:
            self.finish(ending)
        elif world.now_s == pause_s:
            user = self.end_pause()
            if user < world.wanted_users:
                self.send(user, &self.users[user].random)
            else:
                self.users[user].present = False
                world.present_users -= 1
        elif world.now_s == world.next_arrival_s:
            self.send(NO_USER, &world.random)
            self.plan_arrival()
        else:
            for index in range(self.node_count):
                self.govern(&self.nodes[index])
            world.next_governor_s += GOVERNOR_PERIOD_S
        return True

    cdef void plan_arrival(self) noexcept nogil:
        cdef double gap = exponential(&self.world.random), rate_rps = self.world.rate_rps
        self.world.next_arrival_s = self.world.now_s + gap / rate_rps if rate_rps > 0 else INFINITY

    cdef void send(self, int user, uint64_t *random) noexcept nogil:
        cdef float size = self.sizes[((draw(random) >> 32) * self.sizes.shape[0]) >> 32]
        cdef Node *best = NULL
        cdef Node *node
        cdef int offset, index = self.world.turn
        self.world.arrivals += 1
        self.world.turn = index + 1 if index + 1 < self.node_count else 0
        for offset in range(self.node_count):
            node = &self.nodes[index]
            index = index + 1 if index + 1 < self.node_count else 0
            if node.serving and (best == NULL or node.busy + node.waiting < best.busy + best.waiting):
                best = node
        if best == NULL or best.waiting == QUEUE:
            self.world.refused += 1
            if user != NO_USER:
                self.pause(user)
            return
        self.catch_up(best)
        best.queue[(best.first_waiting + best.waiting) % QUEUE] = Job(self.world.now_s, size, user)
        best.waiting += 1
        self.plan(best)

    cdef void finish(self, Node *node) noexcept nogil:
        cdef Core *core = first_to_end(node)
        cdef double latency_s = self.world.now_s - core.job.sent_s + self.network_s
        cdef int ms = <int> min(1000 * latency_s + 0.5, <double> MAX_MS)
        self.catch_up(node)
        self.counts[ms] += 1
        self.longest_ms = max(self.longest_ms, ms)
        core.busy = False
        node.busy -= 1
        if core.job.user != NO_USER:
            self.pause(core.job.user)
        self.plan(node)

    cdef void catch_up(self, Node *node) noexcept nogil:
        """Book the time since the node last changed."""
        cdef double span_s = self.world.now_s - node.now_s
        cdef int ran = min(node.asked, node.cap), index
        node.now_s = self.world.now_s
        node.progress += span_s / node.request_s
        node.busy_core_s += span_s * node.busy
        node.energy_j += span_s * (self.idle_w[ran] + node.busy * self.core_w[ran])
        if self.governor != NONE:
            for index in range(NODE_CORES):
                node.cores[index].period_busy_s += span_s * node.cores[index].busy

    cdef void plan(self, Node *node) noexcept nogil:
        """Fill the free cores, and work out when the next request ends."""
        cdef Core *core = &node.cores[0]
        cdef double stretch = (
            <double> self.table.khz[self.table.size - 1] / self.table.khz[min(node.asked, node.cap)]
        )
        while node.waiting and node.busy < NODE_CORES:
            while core.busy:
                core += 1
            core.busy, core.job = True, node.queue[node.first_waiting]
            core.end = node.progress + core.job.size
            node.first_waiting = (node.first_waiting + 1) % QUEUE
            node.waiting -= 1
            node.busy += 1
        # Frequency does not shorten the waits for memory, and busy neighbours lengthen them.
        node.request_s = node.slowness * (
            self.scaling_s * stretch + self.fixed_s * (1 + self.contention * max(node.busy - 1, 0))
        )
        node.next_end_s = INFINITY
        if node.busy:
            node.next_end_s = (
                node.now_s + max(first_to_end(node).end - node.progress, 0.0) * node.request_s
            )

    cdef void govern(self, Node *node) noexcept nogil:
        cdef int ran = min(node.asked, node.cap), before = node.asked, index, load, top_load = 0
        cdef double speed = <double> self.table.khz[ran] / self.table.khz[self.table.size - 1]
        cdef double share, top_util = 0
        cdef Core *core
        self.catch_up(node)
        for index in range(NODE_CORES):
            core = &node.cores[index]
            share, core.period_busy_s = core.period_busy_s / GOVERNOR_PERIOD_S, 0
            core.util = core.util * PELT_KEPT + (1 - PELT_KEPT) * share * speed * 1024
            top_util = max(top_util, core.util)
            load = <int> (100 * share + 1e-6)
            if share > 0:
                # A CPU that wakes from a long idle reuses its last load once.
                if core.idle_periods > 2 and core.last_load:
                    load, core.last_load = core.last_load, 0
                else:
                    core.last_load = load
                core.idle_periods = 0
            else:
                core.idle_periods += 1
            top_load = max(top_load, load)
        if self.governor == ONDEMAND:
            node.asked = ondemand(self.table, top_load)
        elif self.governor == CONSERVATIVE:
            node.asked = conservative(self.table, top_load, node.asked, &node.request_khz)
        else:
            node.asked = schedutil(self.table, <int> top_util)
        if node.asked != before:
            node.switches += 1
            self.plan(node)

    cdef void pause(self, int user) noexcept nogil:
        cdef double pause_s = self.network_s + self.think_s * exponential(&self.users[user].random)
        cdef Pause entry = Pause(self.world.now_s + pause_s, user)
        cdef int at = self.world.pauses
        self.world.pauses += 1
        while at and self.pauses[(at - 1) // 2].until_s > entry.until_s:
            self.pauses[at] = self.pauses[(at - 1) // 2]
            at = (at - 1) // 2
        self.pauses[at] = entry

    cdef int end_pause(self) noexcept nogil:
        cdef int user = self.pauses[0].user, at = 0, child = 1, count = self.world.pauses - 1
        cdef Pause last = self.pauses[count]
        self.world.pauses = count
        while child < count:
            child += child + 1 < count and self.pauses[child + 1].until_s < self.pauses[child].until_s
            if self.pauses[child].until_s >= last.until_s:
                break
            self.pauses[at] = self.pauses[child]
            at, child = child, 2 * child + 1
        self.pauses[at] = last
        return user


cdef inline Core *first_to_end(Node *node) noexcept nogil:
    cdef Core *first = NULL
    cdef int index
    for index in range(NODE_CORES):
        if node.cores[index].busy and (first == NULL or node.cores[index].end < first.end):
            first = &node.cores[index]
    return first
