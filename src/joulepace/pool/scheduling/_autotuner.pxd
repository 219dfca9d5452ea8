cimport cython

from joulepace.pool.scheduling._dispatcher cimport CostEstimate, Dispatcher
from joulepace.pool.scheduling._observer cimport CallRecord, FinishedChunks


@cython.final
cdef class WindowTimes:
    cdef double _max_calls, _max_s, spent_s
    cdef long long calls
    cdef list _iterations_s

    cdef bint add(self, CallRecord call) except -1
    cdef double median_iteration_s(self) except -1


@cython.final
cdef class Autotuner:
    cdef readonly object limits, schedule_name
    cdef readonly bint may_use_caller, learns
    cdef object _rng, _schedule, _selector, _saved_profiles
    cdef bint _may_be_serial, _is_map, _has_deadline, _uses_threads, _has_run
    cdef dict _learners
    cdef CostEstimate _estimate
    # These hold for as long as the workers stay the same. There may be no cost map.
    cdef object _labels, _costs
    cdef dict _techniques
    cdef long long _n, _eager_cost_updates_left
    # These are the selector's choice. The window is None when it must be asked again.
    cdef WindowTimes _window
    cdef object _technique
    cdef readonly object technique_name
    cdef readonly bint is_trial

    cpdef choose(self, long long n, labels)
    cpdef Dispatcher dispatcher(self, technique, workers, double now_s)
    cpdef CallRecord on_parallel(self, FinishedChunks chunks, double seconds, double away_s)
    cpdef CallRecord on_serial(
        self, long long n, double seconds, long long chunks, bint was_chosen=*
    )
    cdef _ask_selector(self)
    cdef _end_window(self, CallRecord call, double computing_s, double handling_s)
    cdef _learner_for(self, n, workers)
    cdef _create_learner(self)
    cdef _create_technique(self, name)
