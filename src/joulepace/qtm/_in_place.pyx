# cython: boundscheck=False, wraparound=False, cdivision=True
"""The three loops of a step as C functions, which threads run on the caller's own arrays.

The second loop also kicks its particles, and the third moves them, so that next to nothing is left
to do between the loops. Each works through its range in blocks, whose fits stay in the cache.
`in_place.py` calls them, and answers for the arrays' sizes.
"""

from libc.math cimport INFINITY
from libc.stdint cimport int32_t

from joulepace.qtm._arithmetic cimport (
    Barrier, Particles, Step, fill_barrier, fill_blended, fill_drift, fill_flow_rows,
    fill_force_rows, fill_kick, fill_plane_flow_rows, fill_plane_force_rows,
    fill_plane_quantum_rows, fill_quantum_rows, fill_sextic_shares,
)
from joulepace.qtm._mwls cimport fill_line_fits, fill_plane_fits

cdef enum:
    BLOCK = 128
    # The fits of one particle take at most this many numbers, and its rows this many.
    MAX_FIT = 10
    MAX_ROW = 4

# These are the indices of `sizes`. On a line, the stencil is given by its half width.
cdef enum:
    PARTICLES, AXES, STENCIL, SEXTIC_STENCIL, HAS_BARRIER
# These are those of `constants`, whose last four are a `Barrier`.
cdef enum:
    DT, MASS, FILTER_STRENGTH, REFINEMENT_THRESHOLD, BARRIER
# These are those of `failures`.
cdef enum:
    IS_INVALID, IS_OUT_OF_MEMORY


cdef inline Py_ssize_t block_stop(Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    return min(stop, start + BLOCK)


cdef void fit_line(
    const int32_t *sizes, const double *x, const double *f, Py_ssize_t start, Py_ssize_t stop,
    const double *share, double *out,
) noexcept nogil:
    """Fit quartics, and in an adaptive case blend sextics in."""
    fill_line_fits(x, f, sizes[PARTICLES], sizes[STENCIL], 4, start, stop, NULL, out)
    refine(sizes, x, f, start, stop, share, out)


cdef void refine(
    const int32_t *sizes, const double *x, const double *f, Py_ssize_t start, Py_ssize_t stop,
    const double *share, double *out,
) noexcept nogil:
    cdef double sextic[BLOCK * MAX_FIT]
    if sizes[SEXTIC_STENCIL]:
        fill_line_fits(
            x, f, sizes[PARTICLES], sizes[SEXTIC_STENCIL], 6, start, stop, share + start, sextic
        )
        fill_blended(stop - start, sextic, share + start, out)


cdef void stack(
    Py_ssize_t start, Py_ssize_t stop, const double *x, const double *f, Py_ssize_t fields,
    Py_ssize_t stride, double *points,
) noexcept nogil:
    """Fill rows of (x, y, *f), for the fits of the next loop."""
    cdef Py_ssize_t particle, field
    for particle in range(start, stop):
        points[(2 + fields) * particle] = x[2 * particle]
        points[(2 + fields) * particle + 1] = x[2 * particle + 1]
        for field in range(fields):
            points[(2 + fields) * particle + 2 + field] = f[stride * particle + field]


cdef bint stay_in_order(
    Py_ssize_t count, const double *x, const double *v, double dt, Py_ssize_t start, Py_ssize_t stop
) noexcept nogil:
    """Tell whether each particle stays finite and below the next, which another thread may move."""
    cdef Py_ssize_t particle
    cdef bint is_valid = -INFINITY < x[start] + dt * v[start]
    is_valid &= x[stop - 1] + dt * v[stop - 1] < INFINITY
    for particle in range(start, min(stop, count - 1)):
        is_valid &= x[particle] + dt * v[particle] < x[particle + 1] + dt * v[particle + 1]
    return is_valid


cdef api void line_quantum(
    Py_ssize_t start, Py_ssize_t stop, const int32_t *sizes, const double *constants,
    const double *x, const double *c, double *quantum, double *q, double *share,
) noexcept nogil:
    """Fill in rows of (Q, the residual of C), Q by itself, and any shares of the sextic fit."""
    cdef double fits[BLOCK * MAX_FIT]
    cdef double quadratic[BLOCK * MAX_FIT]
    cdef Py_ssize_t last, particle
    while start < stop:
        last = block_stop(start, stop)
        fill_line_fits(x, c, sizes[PARTICLES], sizes[STENCIL], 4, start, last, NULL, fits)
        if sizes[SEXTIC_STENCIL]:
            fill_line_fits(x, c, sizes[PARTICLES], sizes[STENCIL], 2, start, last, NULL, quadratic)
            fill_sextic_shares(
                last - start, quadratic, fits, constants[REFINEMENT_THRESHOLD], share + start
            )
        refine(sizes, x, c, start, last, share, fits)
        fill_quantum_rows(last - start, fits, constants[MASS], quantum + 2 * start)
        for particle in range(start, last):
            q[particle] = quantum[2 * particle]
        start = last


cdef api void plane_quantum(
    Py_ssize_t start, Py_ssize_t stop, const int32_t *sizes, const double *constants,
    const int32_t *neighbours, const double *x, const double *xc, double *quantum, double *xq,
    int32_t *failures,
) noexcept nogil:
    """Fill in rows of (Q, the residual of C) and of (x, y, Q), from rows of (x, y, C)."""
    cdef double fits[BLOCK * MAX_FIT]
    cdef Py_ssize_t last
    while start < stop:
        last = block_stop(start, stop)
        if not fill_plane_fits(xc, 1, neighbours, sizes[STENCIL], start, last, fits):
            failures[IS_OUT_OF_MEMORY] = True
        fill_plane_quantum_rows(last - start, fits, constants[MASS], quantum + 2 * start)
        stack(start, last, x, quantum, 1, 2, xq)
        start = last


cdef api void kick(
    Py_ssize_t start, Py_ssize_t stop, const int32_t *sizes, const double *constants,
    const int32_t *neighbours, const double *share, double duration, const double *x,
    const double *v, const double *s, const double *potential, const double *slope,
    const double *quantum, const double *q, double *new_v, double *new_s, double *xv,
    int32_t *failures,
) noexcept nogil:
    """Fit Q, and apply the forces. In the plane, `q` has rows of (x, y, Q), and `xv` is filled."""
    cdef double fits[BLOCK * MAX_FIT]
    cdef double force[BLOCK * MAX_ROW]
    cdef Py_ssize_t last, at, axes = sizes[AXES]
    cdef Step step = [axes, duration, constants[MASS], 0]
    cdef Particles old, new
    while start < stop:
        last = block_stop(start, stop)
        if axes == 1:
            fit_line(sizes, x, q, start, last, share, fits)
            fill_force_rows(last - start, fits, force)
        else:
            if not fill_plane_fits(q, 1, neighbours, sizes[STENCIL], start, last, fits):
                failures[IS_OUT_OF_MEMORY] = True
            fill_plane_force_rows(last - start, fits, force)
        at = axes * start
        old = [NULL, <double *>v + at, NULL, <double *>s + start]
        new = [NULL, new_v + at, NULL, new_s + start]
        fill_kick(
            last - start, step, old, potential + start, slope + at, quantum + 2 * start, force, new
        )
        if axes == 2:
            stack(start, last, x, new_v, 2, 2, xv)
        start = last


cdef api void drift(
    Py_ssize_t start, Py_ssize_t stop, const int32_t *sizes, const double *constants,
    const int32_t *neighbours, const double *share, const double *xv, const double *x,
    const double *v, const double *c, const double *s, const double *quantum, double *new_x,
    double *new_v, double *new_c, double *new_s, double *potential, double *slope,
    int32_t *failures,
) noexcept nogil:
    """Fit v, move the particles, and evaluate any barrier where they arrive."""
    cdef double fits[BLOCK * MAX_FIT]
    cdef double flow[BLOCK * MAX_ROW]
    cdef Py_ssize_t last, at, axes = sizes[AXES]
    cdef Step step = [axes, constants[DT], constants[MASS], constants[FILTER_STRENGTH]]
    cdef Particles old, new
    while start < stop:
        last = block_stop(start, stop)
        if axes == 1:
            fit_line(sizes, x, v, start, last, share, fits)
            fill_flow_rows(last - start, fits, flow)
        else:
            if not fill_plane_fits(xv, 2, neighbours, sizes[STENCIL], start, last, fits):
                failures[IS_OUT_OF_MEMORY] = True
            fill_plane_flow_rows(last - start, fits, step.dt, flow)
        at = axes * start
        old = [<double *>x + at, <double *>v + at, <double *>c + start, <double *>s + start]
        new = [new_x + at, new_v + at, new_c + start, new_s + start]
        if fill_drift(last - start, step, old, quantum + 2 * start, flow, new) < last - start:
            failures[IS_INVALID] = True
        if axes == 1 and not stay_in_order(sizes[PARTICLES], x, v, step.dt, start, last):
            failures[IS_INVALID] = True
        if sizes[HAS_BARRIER]:
            fill_barrier(
                last - start, axes, (<Barrier *>(constants + BARRIER))[0], new.x, potential + start,
                slope + at,
            )
        start = last
