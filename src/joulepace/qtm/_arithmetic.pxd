from libc.stdint cimport int32_t, uint32_t

# These point to the fields of some particles. `x` and `v` have `axes` numbers for each.
cdef struct Particles:
    double *x
    double *v
    double *c
    double *s

cdef struct Step:
    Py_ssize_t axes
    double dt, mass, filter_strength

cdef struct Barrier:
    double height, alpha, centre, stiffness

cdef double *doubles(object array, Py_ssize_t count) except? NULL
cdef bint all_below(const int32_t *indices, Py_ssize_t length, uint32_t count) noexcept

# Each of these does for `count` particles what the function without `fill_` documents.
cdef void fill_quantum_rows(
    Py_ssize_t count, const double *fit, double mass, double *out
) noexcept nogil
cdef void fill_plane_quantum_rows(
    Py_ssize_t count, const double *fit, double mass, double *out
) noexcept nogil
cdef void fill_force_rows(Py_ssize_t count, const double *fit, double *out) noexcept nogil
cdef void fill_plane_force_rows(Py_ssize_t count, const double *fit, double *out) noexcept nogil
cdef void fill_flow_rows(Py_ssize_t count, const double *fit, double *out) noexcept nogil
cdef void fill_plane_flow_rows(
    Py_ssize_t count, const double *vx, double dt, double *out
) noexcept nogil
cdef void fill_sextic_shares(
    Py_ssize_t count, const double *low, const double *high, double tolerance, double *out
) noexcept nogil
cdef void fill_blended(
    Py_ssize_t count, const double *high, const double *share, double *out
) noexcept nogil
cdef void fill_barrier(
    Py_ssize_t count, Py_ssize_t axes, Barrier barrier, const double *x, double *value, double *slope
) noexcept nogil
cdef void fill_kick(
    Py_ssize_t count, Step step, Particles old, const double *potential, const double *slope,
    const double *quantum, const double *force, Particles new,
) noexcept nogil
cdef Py_ssize_t fill_drift(
    Py_ssize_t count, Step step, Particles old, const double *quantum, const double *flow,
    Particles new,
) noexcept nogil
