# cython: boundscheck=False, wraparound=False, cdivision=True
"""Simulates a cluster of web servers request by request, and the kernel's governors.

A balancer sends each request to a node, where it waits for a core behind those of all services. Each
user, and each service's stream of open arrivals, has random numbers of its own, so that what a policy
does changes neither the sizes of requests nor the pauses between them. The first service's workload
says how all requests depend on the clock, and only that service has closed-loop users.
"""

from array import array

from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

from joulepace.hal._governors cimport (
    CONSERVATIVE, CPU_CAPACITY, IDLE_UPDATE_MS, ONDEMAND, SCHEDUTIL, FreqTable, conservative,
    ondemand, round_up, schedutil,
)
from joulepace.wire._speed_rule cimport next_khz, rule_values

from joulepace.hal.governors import GOVERNORS

CORES = NODE_CORES
MAX_SERVICES = SERVICE_SLOTS
MAX_FREQUENCIES = MAX_FREQS
cdef double IDLE_UPDATE_S = 1e-3 * <int> IDLE_UPDATE_MS


def governor_choices(str name, freqs_khz, inputs):
    """Return the frequencies that a governor picks for a series of inputs, from the slowest on."""
    cdef const long long[::1] khz = array("q", freqs_khz)
    cdef FreqTable table = FreqTable(<const int64_t *> &khz[0], khz.shape[0])
    cdef int64_t request_khz = khz[0]
    cdef int index = 0
    picked = []
    for value in inputs:
        kind, _, up_percent, _ = GOVERNORS[name]
        if kind == CONSERVATIVE:
            index = conservative(table, value, index, &request_khz)
        elif kind == ONDEMAND:
            index = ondemand(table, value, up_percent)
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
    cdef int node_count, service_count, max_users, background_tasks, max_tasks
    # These count each service's answers by whole milliseconds, since the last `take_traffic`.
    cdef int counts[SERVICE_SLOTS][MAX_MS + 1]
    cdef int longest_ms[SERVICE_SLOTS]
    # Each service has `size_count` sizes in a row, in units of the first service's mean request.
    cdef const double[::1] sizes, network_s
    cdef int size_count
    cdef bint round_robin
    cdef int governor, up_percent, down_factor
    cdef double governor_period_s
    cdef double scaling_s, fixed_s, contention, think_s

    def __cinit__(
        self, workloads, sizes, tables, int max_users, governor, uint64_t seed, bint round_robin=False
    ):
        cdef int index, service, step, nodes = len(tables)
        cdef Node *node
        workload = workloads[0]
        self.service_count = len(workloads)
        self.size_count = len(sizes[0])
        if self.service_count > SERVICE_SLOTS or len(set(map(len, sizes))) > 1:
            raise ValueError("there are too many services, or their numbers of sizes differ")
        if not all([0 < len(table[0]) <= MAX_FREQS for table in tables]):
            raise ValueError("a node has too many frequencies, or none")
        scaled = array("d")
        for other, own in zip(workloads, sizes, strict=True):
            factor = (other.scaling_s + other.fixed_s) / (workload.scaling_s + workload.fixed_s)
            scaled.extend([factor * size for size in own])
        self.sizes = scaled
        self.network_s = array("d", [other.network_s for other in workloads])
        self.round_robin = round_robin
        tuning = GOVERNORS[governor or "schedutil"]
        self.governor, self.governor_period_s, self.up_percent, self.down_factor = tuning
        self.scaling_s = workload.scaling_s
        self.fixed_s = workload.fixed_s
        self.contention = workload.contention
        self.think_s = workload.think_s
        self.node_count = nodes
        self.max_users = max_users
        self.max_tasks = MAX_WAITING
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
        self.world.streams[0].random = draw(&seed)
        for index in range(max_users):
            self.users[index].random = draw(&seed)
        for service in range(1, self.service_count):
            self.world.streams[service].random = draw(&seed)
        for service in range(self.service_count):
            self.world.streams[service].next_arrival_s = INFINITY
        for index in range(nodes):
            node = &self.nodes[index]
            freqs_khz, idle_w, core_w = tables[index]
            node.freq_count = len(freqs_khz)
            for step in range(node.freq_count):
                node.khz[step] = freqs_khz[step]
                node.idle_w[step] = idle_w[step]
                node.core_w[step] = core_w[step]
            node.asked = node.cap = node.freq_count - 1
            node.request_khz = node.khz[node.asked]
            node.next_look_s = INFINITY
            node.slowness = 1
            self.plan(node)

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

    def set_rate(self, double rate_rps, int service=0):
        """Set the rate of a service's Poisson arrivals, which do not wait for answers."""
        cdef Stream *stream = &self.world.streams[self.checked(service)]
        stream.rate_rps = rate_rps
        self.plan_arrival(stream)

    def set_tasks(self, int background_tasks, int max_tasks):
        """Add other work to the tasks that a rule counts, and limit those of the service."""
        self.background_tasks = background_tasks
        self.max_tasks = max_tasks

    def set_node(self, int index, int cap, double slowness, double batch_share, weights):
        """Set a node's state, and its weight for each service.

        `cap` is the index of the highest frequency that it can hold.
        """
        cdef Node *node = self.node_at(index)
        cdef int service
        if not (0 <= cap < node.freq_count and slowness > 0):
            raise ValueError("the cap is outside the table, or the slowness is not above 0")
        self.catch_up(node)
        node.cap = cap
        node.slowness = slowness
        node.batch_share = batch_share
        for service in range(self.service_count):
            node.servers[service].weight = weights[service]
        self.plan(node)

    def pin(self, int index, double freq_khz):
        """Run a node at one frequency, rounded up."""
        cdef Node *node = self.node_at(index)
        self.set_control(node, PINNED)
        self.ask(node, round_up(table_of(node), freq_khz))

    def follow_rule(self, int index, rule):
        """Have a node set its frequency by a `SpeedRule`, as an agent would."""
        cdef Node *node = self.node_at(index)
        node.rule = rule_values(rule)
        self.set_control(node, BY_RULE)

    def release(self, int index, double floor_khz=0):
        """Leave a node to the kernel's governor, above a floor as `scaling_min_freq` gives it."""
        cdef Node *node = self.node_at(index)
        node.floor = round_up(table_of(node), floor_khz)
        self.set_control(node, BY_GOVERNOR)

    def run(self, double until_s):
        """Handle every event up to that time."""
        with nogil:
            while self.step(until_s):
                pass
            self.world.now_s = until_s

    def take_traffic(self, int service=0):
        """Return the users present, and a service's arrivals, refusals and answers since last time.

        The answers are counted by their time in milliseconds.
        """
        cdef Stream *stream = &self.world.streams[self.checked(service)]
        cdef int ms
        answered = {}
        for ms in range(self.longest_ms[service] + 1):
            if self.counts[service][ms]:
                answered[ms] = self.counts[service][ms]
                self.counts[service][ms] = 0
        result = self.world.present_users, stream.arrivals, stream.refused, answered
        self.longest_ms[service] = stream.arrivals = stream.refused = 0
        return result

    def take_energy(self, int index):
        """Return a node's joules, and the core seconds of requests and batch work, since last time.

        After those comes the integral of its clock, in kHz seconds.
        """
        cdef Node *node = self.node_at(index)
        self.catch_up(node)
        result = node.energy_j, node.step_core_s, node.batch_core_s, node.step_khz_s
        node.energy_j = node.step_core_s = node.batch_core_s = node.step_khz_s = 0
        return result

    def take_node(self, int index):
        """Return a node's busy core seconds and switches since the last call.

        After those come its clock in kHz, and the mean of what was asked of it while it worked.
        """
        cdef Node *node = self.node_at(index)
        self.catch_up(node)
        clock_khz = node.khz[min(node.asked, node.cap)]
        mean_khz = round(node.khz_core_s / node.busy_core_s) if node.busy_core_s else clock_khz
        result = node.busy_core_s, node.switches, clock_khz, mean_khz
        node.busy_core_s = node.khz_core_s = node.switches = 0
        return result

    def server(self, int index, int service):
        """Return a service's open requests on a node, and its requests and core seconds so far."""
        cdef Server *server = &self.node_at(index).servers[self.checked(service)]
        return server.open_requests, server.served, server.busy_core_s

    def take_run_queue(self, int index):
        """Return the fields of a `RunQueue` since the last call, or None if no rule has looked."""
        cdef Node *node = self.node_at(index)
        if not node.looks:
            return None
        result = (
            node.tasks_sum / node.looks, node.tasks_squares / node.looks,
            node.min_tasks, node.max_tasks,
        )
        node.tasks_sum = node.tasks_squares = node.looks = 0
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

    cdef int checked(self, int service) except -1:
        if not 0 <= service < self.service_count:
            raise IndexError(service)
        return service

    cdef bint step(self, double until_s) noexcept nogil:
        """Handle the next event, unless it lies beyond `until_s`."""
        cdef World *world = self.world
        cdef Node *ending = &self.nodes[0]
        cdef Node *looked_at = ending
        cdef double pause_s = self.pauses[0].until_s if world.pauses else INFINITY
        cdef int index, user, service = 0
        for index in range(1, self.service_count):
            if world.streams[index].next_arrival_s < world.streams[service].next_arrival_s:
                service = index
        cdef Stream *stream = &world.streams[service]
        for index in range(1, self.node_count):
            if self.nodes[index].next_end_s < ending.next_end_s:
                ending = &self.nodes[index]
            if self.nodes[index].next_look_s < looked_at.next_look_s:
                looked_at = &self.nodes[index]
        world.now_s = min(ending.next_end_s, pause_s, stream.next_arrival_s, looked_at.next_look_s)
        if world.now_s > until_s:
            return False
        if world.now_s == ending.next_end_s:
            self.finish(ending)
        elif world.now_s == pause_s:
            user = self.end_pause()
            if user < world.wanted_users:
                self.send(0, user, &self.users[user].random)
            else:
                self.users[user].present = False
                world.present_users -= 1
        elif world.now_s == stream.next_arrival_s:
            self.send(service, NO_USER, &stream.random)
            self.plan_arrival(stream)
        elif looked_at.control == BY_RULE:
            self.apply_rule(looked_at)
        elif self.governor == SCHEDUTIL:
            self.apply_schedutil(looked_at)
        else:
            self.sample_load(looked_at)
        return True

    cdef void plan_arrival(self, Stream *stream) noexcept nogil:
        cdef double gap = exponential(&stream.random)
        cdef double rate_rps = stream.rate_rps
        stream.next_arrival_s = self.world.now_s + gap / rate_rps if rate_rps > 0 else INFINITY

    cdef Node *balance(self, int service) noexcept nogil:
        """Pick a node as HAProxy's leastconn or roundrobin would. Ties go round robin."""
        cdef Stream *stream = &self.world.streams[service]
        cdef Node *best = NULL
        cdef Node *node
        cdef Server *server
        cdef double key, best_key = INFINITY
        cdef int offset, weights = 0, index = stream.turn
        stream.turn = index + 1 if index + 1 < self.node_count else 0
        for offset in range(self.node_count):
            node = &self.nodes[index]
            server = &node.servers[service]
            index = index + 1 if index + 1 < self.node_count else 0
            if not server.weight:
                continue
            if self.round_robin:
                weights += server.weight
                server.credit += server.weight
                key = -server.credit
            else:
                # An idle server comes first, whatever its weight.
                key = (server.open_requests + 1.0) / server.weight if server.open_requests else 0
            if key < best_key:
                best, best_key = node, key
        if best != NULL:
            best.servers[service].credit -= weights
        return best

    cdef void send(self, int service, int user, uint64_t *random) noexcept nogil:
        """Send a request to the node that the balancer picks."""
        cdef uint64_t drawn = ((draw(random) >> 32) * self.size_count) >> 32
        cdef float size = self.sizes[service * self.size_count + drawn]
        cdef Node *best = self.balance(service)
        cdef Request *request
        self.world.streams[service].arrivals += 1
        if best == NULL or best.waiting == MAX_WAITING:
            self.world.streams[service].refused += 1
            if user != NO_USER:
                self.pause(user)
            return
        self.catch_up(best)
        request = &best.queue[(best.first_waiting + best.waiting) % MAX_WAITING]
        request.sent_s = self.world.now_s
        request.size = size
        request.user = user
        request.service = service
        best.servers[service].open_requests += 1
        best.servers[service].served += 1
        best.waiting += 1
        self.plan(best)
        self.on_scheduler_event(best)

    cdef void finish(self, Node *node) noexcept nogil:
        """Answer the request that ends first on a node."""
        cdef Core *core = first_to_end(node)
        cdef int service = core.request.service
        cdef double latency_s = self.world.now_s - core.request.sent_s + self.network_s[service]
        cdef int ms = <int> min(1000 * latency_s + 0.5, <double> MAX_MS)
        self.catch_up(node)
        self.counts[service][ms] += 1
        self.longest_ms[service] = max(self.longest_ms[service], ms)
        node.servers[service].open_requests -= 1
        core.busy = False
        node.busy -= 1
        if core.request.user != NO_USER:
            self.pause(core.request.user)
        self.plan(node)
        self.on_scheduler_event(node)

    cdef void catch_up(self, Node *node) noexcept nogil:
        """Add the progress and the energy since the node last changed."""
        cdef double span_s = self.world.now_s - node.now_s
        cdef int ran = min(node.asked, node.cap)
        cdef double batch_cores = node.batch_share * (NODE_CORES - node.busy)
        cdef int index
        node.now_s = self.world.now_s
        node.progress += span_s / node.request_s
        node.busy_core_s += span_s * node.busy
        node.step_core_s += span_s * node.busy
        node.batch_core_s += span_s * batch_cores
        node.energy_j += span_s * (node.idle_w[ran] + (node.busy + batch_cores) * node.core_w[ran])
        node.khz_core_s += span_s * node.busy * node.khz[node.asked]
        node.step_khz_s += span_s * node.khz[ran]
        if self.service_count > 1:
            for index in range(NODE_CORES):
                if node.cores[index].busy:
                    node.servers[node.cores[index].request.service].busy_core_s += span_s
        if node.control != BY_GOVERNOR:
            return
        if self.governor == SCHEDUTIL:
            track_load(node, span_s, <double> node.khz[ran] / node.khz[node.freq_count - 1])
        else:
            for index in range(NODE_CORES):
                if node.cores[index].busy:
                    node.cores[index].period_busy_s += span_s

    cdef void plan(self, Node *node) noexcept nogil:
        """Fill the free cores, and work out when the next request ends."""
        cdef Core *core = &node.cores[0]
        cdef int ran = min(node.asked, node.cap)
        cdef double slowdown = <double> node.khz[node.freq_count - 1] / node.khz[ran]
        cdef double neighbours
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
        neighbours = max(node.busy - 1, 0) + node.batch_share * (NODE_CORES - max(node.busy, 1))
        node.request_s = node.slowness * (
            self.scaling_s * slowdown + self.fixed_s * (1 + self.contention * neighbours)
        )
        node.next_end_s = INFINITY
        if node.busy:
            node.next_end_s = (
                node.now_s + max(first_to_end(node).end - node.progress, 0.0) * node.request_s
            )

    cdef void set_control(self, Node *node, Control control) noexcept nogil:
        cdef int index
        self.catch_up(node)
        if control != node.control:
            node.control = control
            node.next_look_s = INFINITY if control == PINNED else node.now_s
            node.period_started_s = node.now_s
            for index in range(NODE_CORES):
                node.cores[index].period_busy_s = 0

    cdef void ask(self, Node *node, int asked) noexcept nogil:
        """Change the frequency of a node that has caught up."""
        if node.control == BY_GOVERNOR:
            asked = max(asked, node.floor)
        if asked != node.asked:
            node.asked = asked
            node.switches += 1
            self.plan(node)

    cdef void apply_rule(self, Node *node) noexcept nogil:
        cdef int tasks = min(node.busy + node.waiting, self.max_tasks) + self.background_tasks
        node.min_tasks = min(node.min_tasks, tasks) if node.looks else tasks
        node.max_tasks = max(node.max_tasks, tasks) if node.looks else tasks
        node.looks += 1
        node.tasks_sum += tasks
        node.tasks_squares += <double> tasks * tasks
        node.next_look_s += node.rule.period_s
        self.catch_up(node)
        self.ask(node, round_up(table_of(node), next_khz(&node.rule, &node.smoothed_tasks, tasks)))

    cdef void on_scheduler_event(self, Node *node) noexcept nogil:
        if node.control == BY_GOVERNOR and self.governor == SCHEDUTIL:
            self.apply_schedutil(node)

    cdef void apply_schedutil(self, Node *node) noexcept nogil:
        self.catch_up(node)
        node.next_look_s = node.now_s + (self.governor_period_s if node.busy else IDLE_UPDATE_S)
        self.ask(node, schedutil(table_of(node), <int> (top_util(node) * <int> CPU_CAPACITY)))

    cdef void sample_load(self, Node *node) noexcept nogil:
        """Run one period of ondemand or conservative."""
        cdef int load, periods = 1
        self.catch_up(node)
        if node.now_s > node.period_started_s:
            load = top_load(node)
            if self.governor == CONSERVATIVE:
                self.ask(node, conservative(table_of(node), load, node.asked, &node.request_khz))
            else:
                self.ask(node, ondemand(table_of(node), load, self.up_percent))
                if load > self.up_percent:
                    periods = self.down_factor
        node.next_look_s = node.now_s + periods * self.governor_period_s

    cdef void pause(self, int user) noexcept nogil:
        """Let a user think before the next request, by pushing a pause onto the heap."""
        cdef double pause_s = self.network_s[0] + self.think_s * exponential(&self.users[user].random)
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
