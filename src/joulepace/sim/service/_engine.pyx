# cython: boundscheck=False, wraparound=False, cdivision=True
"""This module simulates a cluster of web servers request by request, and the kernel's governors.

A balancer sends each request to the serving node with the fewest, where it waits for a core. Each
user, and the stream of open arrivals, has random numbers of its own, so that what a policy does
changes neither the sizes of requests nor the pauses between them.
"""

from array import array

from libc.math cimport INFINITY, log, pow
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

# After NONE, these are in the order of GOVERNORS.
cdef enum:
    NONE, ONDEMAND, CONSERVATIVE, SCHEDUTIL

# These are the default tunings of Linux 6.12's governors.
cdef enum:
    ONDEMAND_UP_PERCENT = 95
    CONSERVATIVE_UP_PERCENT = 80
    CONSERVATIVE_DOWN_PERCENT = 20
    CONSERVATIVE_STEP_PERCENT = 5
    CPU_CAPACITY = 1024

# This is the kernel's sampling period on these boards. Its PELT signal halves in 32 ms.
cdef double GOVERNOR_PERIOD_S = 0.01
cdef double PELT_DECAY = pow(0.5, GOVERNOR_PERIOD_S / 0.032)

CORES = NODE_CORES
GOVERNORS = ("ondemand", "conservative", "schedutil")


cdef inline uint64_t draw(uint64_t *state) noexcept nogil:
    """Return the next random number of SplitMix64 (Steele, Lea and Flood)."""
    state[0] += 0x9E3779B97F4A7C15ULL
    cdef uint64_t z = (state[0] ^ (state[0] >> 30)) * 0xBF58476D1CE4E5B9ULL
    z = (z ^ (z >> 27)) * 0x94D049BB133111EBULL
    return z ^ (z >> 31)


cdef inline double exponential(uint64_t *state) noexcept nogil:
    return -log(((draw(state) >> 11) + 1) / 9007199254740992.0)


# Each governor returns an index into the table, and computes in whole numbers as the kernel does.

cdef int round_up(FreqTable table, int64_t khz) noexcept nogil:
    cdef int index = 0
    while index < table.size - 1 and table.khz[index] < khz:
        index += 1
    return index


cdef int round_down(FreqTable table, int64_t khz) noexcept nogil:
    cdef int index = round_up(table, khz)
    return index - 1 if index and table.khz[index] > khz else index


cdef int ondemand(FreqTable table, int load) noexcept nogil:
    """Pick a frequency in proportion to the busiest CPU's `load`, which is in percent."""
    cdef int64_t low = table.khz[0]
    cdef int64_t khz = low + load * (table.khz[table.size - 1] - low) // 100
    cdef int below = round_down(table, khz), above = round_up(table, khz)
    if load > ONDEMAND_UP_PERCENT:
        return table.size - 1
    return above if table.khz[above] - khz < khz - table.khz[below] else below


cdef int conservative(FreqTable table, int load, int current, int64_t *request_khz) noexcept nogil:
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


cdef int schedutil(FreqTable table, int util) noexcept nogil:
    """Pick a frequency a quarter above the busiest CPU's `util`, which is out of 1024."""
    return round_up(table, table.khz[table.size - 1] * (util + util // 4) // CPU_CAPACITY)


def governor_choices(str name, freqs_khz, inputs):
    """Return the frequencies that a governor picks for a series of inputs, from the slowest on."""
    cdef const long long[::1] khz = array("q", freqs_khz)
    cdef FreqTable table = FreqTable(<const int64_t *> &khz[0], khz.shape[0])
    cdef int64_t request_khz = khz[0]
    cdef int index = 0
    picked = []
    for value in inputs:
        if name == "conservative":
            index = conservative(table, value, index, &request_khz)
        elif name == "ondemand":
            index = ondemand(table, value)
        else:
            index = schedutil(table, value)
        picked.append(khz[index])
    return picked


cdef class Engine:
    """The engine is a discrete-event simulation of the nodes, their balancer and their users."""

    # All that changes lies in one block, so that a snapshot is a plain copy.
    cdef char *block
    cdef size_t block_bytes
    cdef World *world
    cdef Node *nodes
    cdef User *users
    # The users' pauses form a heap, with the earliest end first.
    cdef Pause *pauses
    cdef int node_count, max_users
    # These count the answers by whole milliseconds, since the last `take_traffic`.
    cdef int counts[MAX_MS + 1]
    cdef int longest_ms
    cdef const double[::1] sizes, idle_w, core_w
    cdef const long long[::1] freqs_khz
    cdef FreqTable table
    cdef int governor
    cdef double scaling_s, fixed_s, contention, network_s, think_s

    def __cinit__(
        self, workload, sizes, freqs_khz, idle_w, core_w, int nodes, int max_users, governor,
        uint64_t seed,
    ):
        cdef int index
        self.sizes = array("d", sizes)
        self.idle_w = array("d", idle_w)
        self.core_w = array("d", core_w)
        self.freqs_khz = array("q", freqs_khz)
        self.table = FreqTable(<const int64_t *> &self.freqs_khz[0], len(freqs_khz))
        self.governor = GOVERNORS.index(governor) + 1 if governor else <int> NONE
        self.scaling_s = workload.scaling_s
        self.fixed_s = workload.fixed_s
        self.contention = workload.contention
        self.network_s = workload.network_s
        self.think_s = workload.think_s
        self.node_count = nodes
        self.max_users = max_users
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
            self.nodes[index].serving = True
            self.nodes[index].slowness = 1
            self.plan(&self.nodes[index])

    def __dealloc__(self):
        free(self.block)

    def set_users(self, int users):
        """Set the number of closed-loop users. Surplus ones leave when their pause ends."""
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
        """Set the rate of the Poisson arrivals, which do not wait for answers."""
        self.world.rate_rps = rate_rps
        self.plan_arrival()

    def set_node(self, int index, int asked, int cap, double slowness, bint serving):
        """Set a node's frequency, cap and state. Under a kernel governor, `asked` is ignored."""
        cdef Node *node = self.node_at(index)
        if not (0 <= asked < self.table.size and 0 <= cap < self.table.size and slowness > 0):
            raise ValueError("a frequency is outside the table, or the slowness is not above 0")
        self.catch_up(node)
        if self.governor == NONE and node.asked != asked:
            node.switches += 1
            node.asked = asked
        node.cap = cap
        node.slowness = slowness
        node.serving = serving
        self.plan(node)

    def run(self, double until_s):
        """Handle every event up to that time."""
        with nogil:
            while self.step(until_s):
                pass
            self.world.now_s = until_s

    def take_traffic(self):
        """Return the users present, and the arrivals, refusals and answers since the last call.

        The answers are counted by their time in milliseconds.
        """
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
        """Return a node's busy core seconds, joules and switches since the last call.

        After those come its present frequency in kHz and its number of requests.
        """
        cdef Node *node = self.node_at(index)
        self.catch_up(node)
        result = (
            node.busy_core_s, node.energy_j, node.switches,
            self.freqs_khz[min(node.asked, node.cap)], node.busy + node.waiting,
        )
        node.busy_core_s = node.energy_j = node.switches = 0
        return result

    def snapshot(self):
        """Return a copy of the state. Call `take_traffic` first: it leaves out the answers."""
        return self.block[:self.block_bytes]

    def restore(self, bytes snapshot):
        """Go back to a snapshot of this engine."""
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
        cdef double gap = exponential(&self.world.random)
        cdef double rate_rps = self.world.rate_rps
        self.world.next_arrival_s = self.world.now_s + gap / rate_rps if rate_rps > 0 else INFINITY

    cdef void send(self, int user, uint64_t *random) noexcept nogil:
        """Send a request to the serving node with the fewest. Ties go round robin."""
        cdef float size = self.sizes[((draw(random) >> 32) * self.sizes.shape[0]) >> 32]
        cdef Node *best = NULL
        cdef Node *node
        cdef Request *request
        cdef int offset, index = self.world.turn
        self.world.arrivals += 1
        self.world.turn = index + 1 if index + 1 < self.node_count else 0
        for offset in range(self.node_count):
            node = &self.nodes[index]
            index = index + 1 if index + 1 < self.node_count else 0
            if not node.serving:
                continue
            if best == NULL or node.busy + node.waiting < best.busy + best.waiting:
                best = node
        if best == NULL or best.waiting == MAX_WAITING:
            self.world.refused += 1
            if user != NO_USER:
                self.pause(user)
            return
        self.catch_up(best)
        request = &best.queue[(best.first_waiting + best.waiting) % MAX_WAITING]
        request.sent_s = self.world.now_s
        request.size = size
        request.user = user
        best.waiting += 1
        self.plan(best)

    cdef void finish(self, Node *node) noexcept nogil:
        """Answer the request that ends first on a node."""
        cdef Core *core = first_to_end(node)
        cdef double latency_s = self.world.now_s - core.request.sent_s + self.network_s
        cdef int ms = <int> min(1000 * latency_s + 0.5, <double> MAX_MS)
        self.catch_up(node)
        self.counts[ms] += 1
        self.longest_ms = max(self.longest_ms, ms)
        core.busy = False
        node.busy -= 1
        if core.request.user != NO_USER:
            self.pause(core.request.user)
        self.plan(node)

    cdef void catch_up(self, Node *node) noexcept nogil:
        """Add the progress and the energy since the node last changed."""
        cdef double span_s = self.world.now_s - node.now_s
        cdef int ran = min(node.asked, node.cap)
        cdef int index
        node.now_s = self.world.now_s
        node.progress += span_s / node.request_s
        node.busy_core_s += span_s * node.busy
        node.energy_j += span_s * (self.idle_w[ran] + node.busy * self.core_w[ran])
        if self.governor != NONE:
            for index in range(NODE_CORES):
                if node.cores[index].busy:
                    node.cores[index].period_busy_s += span_s

    cdef void plan(self, Node *node) noexcept nogil:
        """Fill the free cores, and work out when the next request ends."""
        cdef Core *core = &node.cores[0]
        cdef double slowdown = (
            <double> self.table.khz[self.table.size - 1] / self.table.khz[min(node.asked, node.cap)]
        )
        while node.waiting and node.busy < NODE_CORES:
            while core.busy:
                core += 1
            core.busy = True
            core.request = node.queue[node.first_waiting]
            core.end = node.progress + core.request.size
            node.first_waiting = (node.first_waiting + 1) % MAX_WAITING
            node.waiting -= 1
            node.busy += 1
        # Frequency does not shorten the waits for memory, and busy neighbours lengthen them.
        node.request_s = node.slowness * (
            self.scaling_s * slowdown + self.fixed_s * (1 + self.contention * max(node.busy - 1, 0))
        )
        node.next_end_s = INFINITY
        if node.busy:
            node.next_end_s = (
                node.now_s + max(first_to_end(node).end - node.progress, 0.0) * node.request_s
            )

    cdef void govern(self, Node *node) noexcept nogil:
        """Run one period of the kernel's governor on a node."""
        cdef int ran = min(node.asked, node.cap)
        cdef int before = node.asked
        cdef int index, load, top_load = 0
        cdef double speed = <double> self.table.khz[ran] / self.table.khz[self.table.size - 1]
        cdef double share, top_util = 0
        cdef Core *core
        self.catch_up(node)
        for index in range(NODE_CORES):
            core = &node.cores[index]
            share = core.period_busy_s / GOVERNOR_PERIOD_S
            core.period_busy_s = 0
            core.util *= PELT_DECAY
            core.util += (1 - PELT_DECAY) * share * speed * <int> CPU_CAPACITY
            top_util = max(top_util, core.util)
            load = <int> (100 * share + 1e-6)
            if share > 0:
                # A CPU that wakes from a long idle reuses its last load once.
                if core.idle_periods > 2 and core.last_load:
                    load = core.last_load
                    core.last_load = 0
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
        """Let a user think before the next request, by pushing a pause onto the heap."""
        cdef double pause_s = self.network_s + self.think_s * exponential(&self.users[user].random)
        cdef double until_s = self.world.now_s + pause_s
        cdef int index = self.world.pauses
        self.world.pauses += 1
        while index and self.pauses[(index - 1) // 2].until_s > until_s:
            self.pauses[index] = self.pauses[(index - 1) // 2]
            index = (index - 1) // 2
        self.pauses[index].until_s = until_s
        self.pauses[index].user = user

    cdef int end_pause(self) noexcept nogil:
        """Pop the earliest pause off the heap, and return its user."""
        cdef int user = self.pauses[0].user
        cdef int count = self.world.pauses - 1
        cdef int index = 0, child = 1
        cdef Pause last = self.pauses[count]
        self.world.pauses = count
        while child < count:
            if child + 1 < count and self.pauses[child + 1].until_s < self.pauses[child].until_s:
                child += 1
            if self.pauses[child].until_s >= last.until_s:
                break
            self.pauses[index] = self.pauses[child]
            index = child
            child = 2 * child + 1
        self.pauses[index] = last
        return user


cdef inline Core *first_to_end(Node *node) noexcept nogil:
    cdef Core *first = NULL
    cdef int index
    for index in range(NODE_CORES):
        if node.cores[index].busy and (first == NULL or node.cores[index].end < first.end):
            first = &node.cores[index]
    return first
