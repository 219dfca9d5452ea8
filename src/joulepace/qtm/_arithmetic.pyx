# cython: boundscheck=False, wraparound=False, cdivision=True
"""Does the few operations at each particle that come between the fits.

In NumPy they would take longer than a fit does on several workers. Nothing here warns of an
overflow: a step checks its results, and says more than a warning would.
"""

import numpy as np

from cpython.buffer cimport PyBUF_C_CONTIGUOUS, PyBUF_FORMAT, PyBuffer_Release, PyObject_GetBuffer
from libc.math cimport INFINITY, copysign, exp, fabs, isfinite, log1p
from libc.stdint cimport int32_t, uint32_t
from libc.string cimport strcmp

# The columns of `_mwls.fit_line` and `_mwls.fit_plane`.
cdef enum:
    RESIDUAL, SLOPE, CURVATURE, LINE_RADIUS_SQUARED, LINE_COLUMNS
cdef enum:
    ALONG_X = 1, ALONG_Y, LAPLACIAN, PLANE_RADIUS_SQUARED, PLANE_COLUMNS

cdef object empty = np.empty


cdef double *doubles(object array, Py_ssize_t count) except? NULL:
    """Return the data of an array that the caller keeps alive. A typed view is far slower."""
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)
    cdef double *data = <double *>view.buf
    cdef bint is_valid = view.len == count * <Py_ssize_t>sizeof(double) and (
        strcmp(view.format, "d") == 0 or strcmp(view.format, "=d") == 0
    )
    PyBuffer_Release(&view)
    if not is_valid:
        raise ValueError(f"the array must hold {count} doubles")
    return data


cdef bint all_below(const int32_t *indices, Py_ssize_t length, uint32_t count) noexcept:
    """Return whether every index is in [0, count), without a branch so that it is vectorised.

    It serves `_mwls`, but lives here because that module is built without automatic vectorising.
    """
    cdef uint32_t outside = 0
    cdef Py_ssize_t index
    for index in range(length):
        outside |= <uint32_t>indices[index] >= count
    return not outside


cdef inline double relative_curvature(const double *fit) noexcept nogil:
    """Return R'' / R for the amplitude R = exp(C), from a fit of C."""
    return fit[CURVATURE] + fit[SLOPE] * fit[SLOPE]


def quantum_rows(fits, double mass):
    """Return rows of (Q, the residual of C), from fits of C on a line."""
    cdef Py_ssize_t count = len(fits)
    rows = empty((count, 2))
    fill_quantum_rows(count, doubles(fits, count * LINE_COLUMNS), mass, doubles(rows, 2 * count))
    return rows


cdef void fill_quantum_rows(
    Py_ssize_t count, const double *fit, double mass, double *out
) noexcept nogil:
    cdef Py_ssize_t particle
    for particle in range(count):
        out[2 * particle] = relative_curvature(fit) * (-0.5 / mass)
        out[2 * particle + 1] = fit[RESIDUAL]
        fit += LINE_COLUMNS


def plane_quantum_rows(fits, double mass):
    """Return rows of (Q, the residual of C), from fits of C in the plane."""
    cdef Py_ssize_t count = len(fits)
    cdef const double *fit = doubles(fits, count * PLANE_COLUMNS)
    rows = empty((count, 2))
    fill_plane_quantum_rows(count, fit, mass, doubles(rows, 2 * count))
    return rows


cdef void fill_plane_quantum_rows(
    Py_ssize_t count, const double *fit, double mass, double *out
) noexcept nogil:
    cdef Py_ssize_t particle
    for particle in range(count):
        out[2 * particle] = (
            fit[LAPLACIAN] + fit[ALONG_X] * fit[ALONG_X] + fit[ALONG_Y] * fit[ALONG_Y]
        ) * (-0.5 / mass)
        out[2 * particle + 1] = fit[RESIDUAL]
        fit += PLANE_COLUMNS


def force_rows(fits):
    """Return minus the slope of Q, from its fits on a line."""
    cdef Py_ssize_t count = len(fits)
    rows = empty(count)
    fill_force_rows(count, doubles(fits, count * LINE_COLUMNS), doubles(rows, count))
    return rows


cdef void fill_force_rows(Py_ssize_t count, const double *fit, double *out) noexcept nogil:
    cdef Py_ssize_t particle
    for particle in range(count):
        out[particle] = -fit[particle * LINE_COLUMNS + SLOPE]


def plane_force_rows(fits):
    """Return minus the gradient of Q, from its fits in the plane."""
    cdef Py_ssize_t count = len(fits)
    rows = empty((count, 2))
    fill_plane_force_rows(count, doubles(fits, count * PLANE_COLUMNS), doubles(rows, 2 * count))
    return rows


cdef void fill_plane_force_rows(Py_ssize_t count, const double *fit, double *out) noexcept nogil:
    cdef Py_ssize_t particle
    for particle in range(count):
        out[2 * particle], out[2 * particle + 1] = -fit[ALONG_X], -fit[ALONG_Y]
        fit += PLANE_COLUMNS


def flow_rows(fits):
    """Return the rows of `Space.flow`, from fits of v on a line."""
    cdef Py_ssize_t count = len(fits)
    rows = empty((count, 3))
    fill_flow_rows(count, doubles(fits, count * LINE_COLUMNS), doubles(rows, 3 * count))
    return rows


cdef void fill_flow_rows(Py_ssize_t count, const double *fit, double *out) noexcept nogil:
    cdef Py_ssize_t _
    for _ in range(count):
        out[0], out[1], out[2] = fit[SLOPE], fit[LINE_RADIUS_SQUARED], fit[RESIDUAL]
        fit += LINE_COLUMNS
        out += 3


def plane_flow_rows(fits, double dt):
    """Return the rows of `Space.flow`, from fits of vx and vy in the plane."""
    cdef Py_ssize_t count = len(fits)
    cdef const double *fit = doubles(fits, 2 * count * PLANE_COLUMNS)
    rows = empty((count, 4))
    fill_plane_flow_rows(count, fit, dt, doubles(rows, 4 * count))
    return rows


cdef void fill_plane_flow_rows(
    Py_ssize_t count, const double *vx, double dt, double *out
) noexcept nogil:
    cdef const double *vy
    cdef Py_ssize_t _
    for _ in range(count):
        vy = vx + PLANE_COLUMNS
        # det(I + dt grad v) = 1 + dt * expansion.
        out[0] = vx[ALONG_X] + vy[ALONG_Y] + dt * (
            vx[ALONG_X] * vy[ALONG_Y] - vx[ALONG_Y] * vy[ALONG_X]
        )
        out[1], out[2], out[3] = vx[PLANE_RADIUS_SQUARED], vx[RESIDUAL], vy[RESIDUAL]
        vx += 2 * PLANE_COLUMNS
        out += 4


def sextic_shares(quadratic, quartic, double tolerance):
    """Return each particle's share of the sextic fit, from how far the other two disagree.

    The share ramps from 0, at a disagreement of `tolerance` in 2 m H^2 Q, to 1 at twice that.
    A switch would put a jump into Q, which the next loop differentiates.
    """
    cdef Py_ssize_t count = len(quartic)
    cdef const double *low = doubles(quadratic, count * LINE_COLUMNS)
    cdef const double *high = doubles(quartic, count * LINE_COLUMNS)
    shares = empty(count)
    fill_sextic_shares(count, low, high, tolerance, doubles(shares, count))
    return shares


cdef void fill_sextic_shares(
    Py_ssize_t count, const double *low, const double *high, double tolerance, double *out
) noexcept nogil:
    cdef double disagreement, ramp
    cdef Py_ssize_t particle
    for particle in range(count):
        disagreement = fabs(relative_curvature(low) - relative_curvature(high))
        ramp = disagreement * high[LINE_RADIUS_SQUARED] / tolerance - 1
        out[particle] = 0 if ramp < 0 else 1 if ramp > 1 else ramp
        low += LINE_COLUMNS
        high += LINE_COLUMNS


def blended(quartic, sextic, shares):
    """Return the quartic's fits, moved towards the sextic's by `shares`. H stays the quartic's."""
    cdef Py_ssize_t count = len(shares)
    cdef const double *high = doubles(sextic, count * LINE_COLUMNS)
    fits = quartic.copy()
    fill_blended(count, high, doubles(shares, count), doubles(fits, count * LINE_COLUMNS))
    return fits


cdef void fill_blended(
    Py_ssize_t count, const double *high, const double *share, double *out
) noexcept nogil:
    cdef Py_ssize_t particle, column
    for particle in range(count):
        for column in range(LINE_RADIUS_SQUARED):
            out[column] += share[particle] * (high[column] - out[column])
        high += LINE_COLUMNS
        out += LINE_COLUMNS


def stack_points(positions, fields):
    """Return rows of x, y and the one or two fields, as `_mwls.fit_plane` takes them."""
    cdef Py_ssize_t count = len(positions), width = fields.ndim, particle
    if width not in (1, 2):
        raise ValueError("there must be one or two fields")
    cdef const double *x = doubles(positions, 2 * count)
    cdef const double *f = doubles(fields, width * count)
    points = empty((count, 2 + width))
    cdef double *out = doubles(points, (2 + width) * count)
    for particle in range(count):
        out[0], out[1], out[2], out[1 + width] = x[0], x[1], f[0], f[width - 1]
        x += 2
        f += width
        out += 2 + width
    return points


cdef inline void fill_sech2(
    const double *x, double *value, double *slope, Py_ssize_t count, Py_ssize_t stride,
    double height, double alpha, double centre,
) noexcept nogil:
    """Fill in a sech^2 potential and its slope. `stride` applies to `x` and `slope`."""
    cdef Py_ssize_t particle
    cdef double decay, share, steepness
    # The calls of exp have a separate pass, so that the second pass can be vectorised.
    for particle in range(count):
        value[particle] = exp(-2 * alpha * fabs(x[stride * particle] - centre))
    for particle in range(count):
        decay = value[particle]
        share = 1 / (1 + decay)
        value[particle] = 4 * height * decay * share * share
        steepness = copysign(2 * alpha * (1 - decay) * share, centre - x[stride * particle])
        slope[stride * particle] = steepness * value[particle]


cdef void fill_barrier(
    Py_ssize_t count, Py_ssize_t axes, Barrier barrier, const double *x, double *value, double *slope
) noexcept nogil:
    cdef Py_ssize_t particle
    if axes == 1:
        fill_sech2(x, value, slope, count, 1, barrier.height, barrier.alpha, barrier.centre)
        return
    fill_sech2(x, value, slope, count, 2, barrier.height, barrier.alpha, barrier.centre)
    for particle in range(count):
        slope[2 * particle + 1] = barrier.stiffness * x[2 * particle + 1]
        value[particle] += slope[2 * particle + 1] * x[2 * particle + 1] / 2


def barrier(positions, double height, double alpha, double centre, double stiffness):
    """Return height sech^2(alpha (x - centre)) + stiffness y^2 / 2, and its gradient.

    Alpha must be above 0. On a line there is no y.
    """
    cdef Py_ssize_t count = len(positions), axes = positions.ndim
    cdef const double *x = doubles(positions, axes * count)
    values, slopes = empty(count), empty(positions.shape)
    cdef Barrier shape = Barrier(height, alpha, centre, stiffness)
    fill_barrier(count, axes, shape, x, doubles(values, count), doubles(slopes, axes * count))
    return values, slopes


def kick(velocity, phase, potential, slope, quantum, force, double duration, double mass):
    """Return v and S after the forces have acted for the time `duration`."""
    cdef Py_ssize_t count = len(phase), axes = velocity.ndim, size = axes * count
    new_velocity, new_phase = empty(velocity.shape), empty(count)
    fill_kick(
        count,
        Step(axes, duration, mass, 0),
        Particles(NULL, doubles(velocity, size), NULL, doubles(phase, count)),
        doubles(potential, count),
        doubles(slope, size),
        doubles(quantum, 2 * count),
        doubles(force, size),
        Particles(NULL, doubles(new_velocity, size), NULL, doubles(new_phase, count)),
    )
    return new_velocity, new_phase


cdef void fill_kick(
    Py_ssize_t count, Step step, Particles old, const double *potential, const double *slope,
    const double *quantum, const double *force, Particles new,
) noexcept nogil:
    cdef Py_ssize_t particle, index
    for index in range(step.axes * count):
        new.v[index] = old.v[index] + step.dt / step.mass * (force[index] - slope[index])
    for particle in range(count):
        new.s[particle] = old.s[particle] - step.dt * (potential[particle] + quantum[2 * particle])


cdef inline double fast_log1p(double z) noexcept nogil:
    """Return log(1 + z). A step stretches so little that a short series is nearly always exact."""
    cdef double square = z * z
    if not square < 1e-5:
        return log1p(z)
    return z - square * ((0.5 - z * (1.0 / 3)) + square * ((0.25 - z * 0.2) + square * (1.0 / 6)))


def drift(
    position, velocity, amplitude, phase, quantum, flow, double dt, double mass, double strength
):
    """Return x, v, C and S after a step, and the first particle whose C or S is not finite, or N.

    C and v are pulled towards their fits by the share min(1, strength dt / (mass H^2)).
    """
    cdef Py_ssize_t count = len(phase), axes = position.ndim
    if axes not in (1, 2):
        raise ValueError("there must be one or two axes")
    shape = position.shape
    new = empty(shape), empty(shape), empty(count), empty(count)
    first_not_finite = fill_drift(
        count,
        Step(axes, dt, mass, strength),
        particles_of((position, velocity, amplitude, phase), count, axes),
        doubles(quantum, 2 * count),
        doubles(flow, (2 + axes) * count),
        particles_of(new, count, axes),
    )
    return (*new, first_not_finite)


cdef Particles particles_of(tuple arrays, Py_ssize_t count, Py_ssize_t axes) except *:
    x, v, c, s = arrays
    return Particles(
        doubles(x, axes * count), doubles(v, axes * count), doubles(c, count), doubles(s, count)
    )


cdef Py_ssize_t fill_drift(
    Py_ssize_t count, Step step, Particles old, const double *quantum, const double *flow,
    Particles new,
) noexcept nogil:
    cdef Py_ssize_t particle, first_not_finite = count
    cdef double pull, speed_squared, dt = step.dt
    for particle in range(step.axes * count):
        new.x[particle] = old.x[particle] + dt * old.v[particle]
    for particle in range(count):
        pull = min(step.filter_strength * dt / step.mass / flow[1], 1.0)
        # The exact stretching of the drift keeps the density second order in dt.
        new.c[particle] = (
            old.c[particle] - fast_log1p(dt * flow[0]) / 2 + pull * quantum[2 * particle + 1]
        )
        speed_squared = old.v[0] * old.v[0]
        new.v[0] = old.v[0] + pull * flow[2]
        if step.axes == 2:
            speed_squared += old.v[1] * old.v[1]
            new.v[1] = old.v[1] + pull * flow[3]
        new.s[particle] = old.s[particle] + dt * step.mass / 2 * speed_squared
        if not isfinite(new.c[particle] + new.s[particle]):
            first_not_finite = min(first_not_finite, particle)
        old.v += step.axes
        new.v += step.axes
        flow += 2 + step.axes
    return first_not_finite


def first_out_of_order(positions):
    """Return the first particle that is not finite or not below the next, or else N."""
    cdef Py_ssize_t count = len(positions), particle
    cdef const double *x = doubles(positions, count)
    if count and x[0] == -INFINITY:
        return 0
    for particle in range(count - 1):
        if not x[particle] < x[particle + 1]:
            return particle
    return count - 1 if count and x[count - 1] == INFINITY else count


def first_turned_over(positions, const int32_t[:, ::1] corners not None):
    """Return the first particle whose triangle is not anticlockwise and finite, or else N."""
    cdef Py_ssize_t count = len(positions), particle, a, b
    cdef const double *x = doubles(positions, 2 * count)
    cdef double area
    if corners.shape[0] != count or corners.shape[1] != 2:
        raise ValueError("each particle must have two corners")
    for particle in range(count):
        a, b = corners[particle, 0], corners[particle, 1]
        if not (0 <= a < count and 0 <= b < count):
            raise ValueError("every corner must be one of the particles")
        area = (x[2 * a] - x[2 * particle]) * (x[2 * b + 1] - x[2 * particle + 1])
        area -= (x[2 * a + 1] - x[2 * particle + 1]) * (x[2 * b] - x[2 * particle])
        if not 0 < area < INFINITY:
            return particle
    return count
