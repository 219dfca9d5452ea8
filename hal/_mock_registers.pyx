# cython: boundscheck=False, wraparound=False, cdivision=True
"""Gives Python the state of a mock cluster, which `_mock_state.pxd` defines."""

from cpython.buffer cimport PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer

from joulepace.hal._mock_state cimport (
    LANES, MAX_CORES, MAX_FREQS, MockState, enter, leave, restart_governor, running_khz,
    set_request, set_tasks,
)

CLUSTER_BYTES = sizeof(MockState)


cdef class Registers:
    """The registers of one mock cluster. Each call first brings them up to the clock's time."""

    cdef Py_buffer view
    cdef MockState *state
    cdef object clock

    def __cinit__(self, memory, freqs_khz, int cores, clock):
        """Use `CLUSTER_BYTES` of `memory`. With no `cores`, another process has described it."""
        cdef int index
        if not 0 < len(freqs_khz) <= MAX_FREQS:
            raise ValueError(f"a mock cluster has from 1 to {MAX_FREQS} frequencies")
        PyObject_GetBuffer(memory, &self.view, PyBUF_WRITABLE)
        if self.view.len != CLUSTER_BYTES:
            raise ValueError("the file of registers is not that of this mock board")
        self.state = <MockState *> self.view.buf
        self.clock = clock
        if cores:
            for index, khz in enumerate(freqs_khz):
                self.state.khz[index] = khz
            self.state.core_count = min(cores, <int> MAX_CORES)
            self.state.freq_count = len(freqs_khz)

    def __dealloc__(self):
        PyBuffer_Release(&self.view)

    @property
    def address(self):
        """Where the state lies in memory, for the agent's compiled loop."""
        return <size_t> self.state

    @property
    def request_khz(self):
        return self.state.request_khz

    @property
    def cap_khz(self):
        return self.state.cap_khz

    @property
    def ceiling_khz(self):
        return self.state.ceiling_khz

    @property
    def tasks(self):
        """The sum of the lanes' runnable tasks, or None if no lane has ever been set."""
        return self.state.tasks if self.state.is_fed else None

    @property
    def work_core_s(self):
        return self.state.work_core_s if self.state.has_work else None

    @property
    def niced_core_s(self):
        return self.state.niced_core_s

    def current_khz(self):
        enter(self.state, self.clock())
        cdef long long khz = running_khz(self.state)
        leave(self.state)
        return khz

    def request(self, long long khz):
        enter(self.state, self.clock())
        set_request(self.state, khz)
        leave(self.state)

    def cap(self, long long khz):
        enter(self.state, self.clock())
        self.state.cap_khz = khz
        leave(self.state)

    def set_ceiling(self, long long khz):
        enter(self.state, self.clock())
        self.state.ceiling_khz = khz
        leave(self.state)

    def set_governor(self, int kind, double period_s, int up_percent, int down_factor):
        """Start a governor from the top frequency. A period of zero stands for `performance`."""
        cdef MockState *state = self.state
        enter(state, self.clock())
        state.kind, state.period_s = kind, period_s
        state.up_percent, state.down_factor = up_percent, down_factor
        state.picked = state.freq_count - 1
        restart_governor(state)
        leave(state)

    def set_lane(self, int lane, int tasks):
        """Set one lane's number of runnable tasks."""
        cdef MockState *state = self.state
        if not 0 <= lane < LANES or tasks < 0:
            raise ValueError(f"a lane is from 0 to {LANES - 1}, and has 0 or more tasks")
        enter(state, self.clock())
        set_tasks(state, (state.tasks if state.is_fed else 0) + tasks - state.lane_tasks[lane])
        state.lane_tasks[lane] = tasks
        state.is_fed = True
        leave(state)

    def set_unfed_tasks(self, int tasks):
        """Set the number of runnable tasks, unless the lanes give it."""
        enter(self.state, self.clock())
        if not self.state.is_fed:
            set_tasks(self.state, tasks)
        leave(self.state)

    def add_work(self, double busy_core_s, bint is_niced):
        enter(self.state, self.clock())
        self.state.work_core_s += busy_core_s
        self.state.niced_core_s += busy_core_s if is_niced else 0
        self.state.has_work = True
        leave(self.state)

    def residency(self):
        """Return the busy core seconds and the seconds at each frequency that has run."""
        cdef MockState *state = self.state
        cdef int index
        enter(state, self.clock())
        leave(state)
        return {
            state.khz[index]: (state.busy_core_s[index], state.time_s[index])
            for index in range(state.freq_count)
            if state.time_s[index]
        }
