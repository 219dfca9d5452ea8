# cython: boundscheck=False, wraparound=False, cdivision=True
"""The few operations at each particle that come between the fits.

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
    """The data of an array that the caller holds on to. A typed view costs several times this."""
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT)
    cdef double *data = <double *>view.buf
    cdef bint fits = view.len == count * <Py_ssize_t>sizeof(double) and not (
        strcmp(view.format, "d") and strcmp(view.format, "=d")
    )
    PyBuffer_Release(&view)
    if not fits:
        raise ValueError(f"the array must hold {count} doubles")
    return data


cdef bint all_below(const int32_t *indices, Py_ssize_t length, uint32_t count) noexcept:
    """For `_mwls`, in which the compiler may not use vectors of its own."""
    cdef uint32_t outside = 0
    cdef Py_ssize_t index
    for index in range(length):
        outside |= <uint32_t>indices[index] >= count
    return not outside


cdef inline double bending(const double *fit) noexcept:
    return fit[CURVATURE] + fit[SLOPE] * fit[SLOPE]


def quantum_rows(fits, double mass):
    """From fits of C on a line: Q, and the residual."""
    cdef Py_ssize_t count = len(fits), own
    cdef const double *fit = doubles(fits, count * LINE_COLUMNS)
    rows = empty((count, 2))
    cdef double *out = doubles(rows, 2 * count)
    for own in range(count):
        out[2 * own] = bending(fit) * (-0.5 / mass)
        out[2 * own + 1] = fit[RESIDUAL]
        fit += LINE_COLUMNS
    return rows


def plane_quantum_rows(fits, double mass):
    cdef Py_ssize_t count = len(fits), own
    cdef const double *fit = doubles(fits, count * PLANE_COLUMNS)
    rows = empty((count, 2))
    cdef double *out = doubles(rows, 2 * count)
    for own in range(count):
        out[2 * own] = (
            fit[LAPLACIAN] + fit[ALONG_X] * fit[ALONG_X] + fit[ALONG_Y] * fit[ALONG_Y]
        ) * (-0.5 / mass)
        out[2 * own + 1] = fit[RESIDUAL]
        fit += PLANE_COLUMNS
    return rows


def force_rows(fits):
    """From fits of Q on a line: minus its slope."""
    cdef Py_ssize_t count = len(fits), own
    cdef const double *fit = doubles(fits, count * LINE_COLUMNS)
    rows = empty(count)
    cdef double *out = doubles(rows, count)
    for own in range(count):
        out[own] = -fit[own * LINE_COLUMNS + SLOPE]
    return rows


def plane_force_rows(fits):
    cdef Py_ssize_t count = len(fits), own
    cdef const double *fit = doubles(fits, count * PLANE_COLUMNS)
    rows = empty((count, 2))
    cdef double *out = doubles(rows, 2 * count)
    for own in range(count):
        out[2 * own], out[2 * own + 1] = -fit[ALONG_X], -fit[ALONG_Y]
        fit += PLANE_COLUMNS
    return rows


def flow_rows(fits):
    """From fits of v on a line: the rows of `Space.flow`."""
    cdef Py_ssize_t count = len(fits), own
    cdef const double *fit = doubles(fits, count * LINE_COLUMNS)
    rows = empty((count, 3))
    cdef double *out = doubles(rows, 3 * count)
    for own in range(count):
        out[0], out[1], out[2] = fit[SLOPE], fit[LINE_RADIUS_SQUARED], fit[RESIDUAL]
        fit += LINE_COLUMNS
        out += 3
    return rows


def plane_flow_rows(fits, double dt):
    cdef Py_ssize_t count = len(fits), own
    cdef const double *vx = doubles(fits, 2 * count * PLANE_COLUMNS)
    cdef const double *vy
    rows = empty((count, 4))
    cdef double *out = doubles(rows, 4 * count)
    for own in range(count):
        vy = vx + PLANE_COLUMNS
        # det(I + dt grad v) = 1 + dt * expansion.
        out[0] = vx[ALONG_X] + vy[ALONG_Y] + dt * (
            vx[ALONG_X] * vy[ALONG_Y] - vx[ALONG_Y] * vy[ALONG_X]
        )
        out[1], out[2], out[3] = vx[PLANE_RADIUS_SQUARED], vx[RESIDUAL], vy[RESIDUAL]
        vx += 2 * PLANE_COLUMNS
        out += 4
    return rows


def sextic_shares(quadratic, quartic, double tolerance):
    """0 up to a disagreement of `tolerance` in 2 m H^2 Q, and 1 from twice that.

    A switch would put a jump into Q, which the next loop differentiates.
    """
    cdef Py_ssize_t count = len(quartic), own
    cdef const double *low = doubles(quadratic, count * LINE_COLUMNS)
    cdef const double *high = doubles(quartic, count * LINE_COLUMNS)
    shares = empty(count)
    cdef double *out = doubles(shares, count)
    cdef double ramp
    for own in range(count):
        ramp = fabs(bending(low) - bending(high)) * high[LINE_RADIUS_SQUARED] / tolerance - 1
        out[own] = 0 if ramp < 0 else 1 if ramp > 1 else ramp
        low += LINE_COLUMNS
        high += LINE_COLUMNS
    return shares


def blended(quartic, sextic, shares):
    """The quartic's fits, moved towards the sextic's by each share. H stays the quartic's."""
    cdef Py_ssize_t count = len(shares), own, column
    cdef const double *high = doubles(sextic, count * LINE_COLUMNS)
    cdef const double *share = doubles(shares, count)
    fits = quartic.copy()
    cdef double *out = doubles(fits, count * LINE_COLUMNS)
    for own in range(count):
        for column in range(LINE_RADIUS_SQUARED):
            out[column] += share[own] * (high[column] - out[column])
        high += LINE_COLUMNS
        out += LINE_COLUMNS
    return fits


def beside(positions, fields):
    """Rows of x, y and the one or two fields."""
    cdef Py_ssize_t count = len(positions), width = fields.ndim, own
    if width not in (1, 2):
        raise ValueError("there must be one or two fields")
    cdef const double *x = doubles(positions, 2 * count)
    cdef const double *f = doubles(fields, width * count)
    points = empty((count, 2 + width))
    cdef double *out = doubles(points, (2 + width) * count)
    for own in range(count):
        out[0], out[1], out[2], out[1 + width] = x[0], x[1], f[0], f[width - 1]
        x += 2
        f += width
        out += 2 + width
    return points


cdef inline void fill_sech2(
    const double *x, double *value, double *slope, Py_ssize_t count, Py_ssize_t stride,
    double height, double alpha, double centre,
) noexcept:
    """`stride` is that of the positions and the slopes."""
    cdef Py_ssize_t own
    cdef double decay, share, steepness
    # A pass of its own, so that the next can use vectors.
    for own in range(count):
        value[own] = exp(-2 * alpha * fabs(x[stride * own] - centre))
    for own in range(count):
        decay = value[own]
        share = 1 / (1 + decay)
        value[own] = 4 * height * decay * share * share
        steepness = copysign(2 * alpha * (1 - decay) * share, centre - x[stride * own])
        slope[stride * own] = steepness * value[own]


def sech2(positions, double height, double alpha, double centre):
    """height sech^2(alpha (x - centre)) and its slope, for an alpha above 0."""
    cdef Py_ssize_t count = len(positions)
    cdef const double *x = doubles(positions, count)
    values, slopes = empty(count), empty(count)
    fill_sech2(x, doubles(values, count), doubles(slopes, count), count, 1, height, alpha, centre)
    return values, slopes


def ridge(positions, double height, double alpha, double centre, double stiffness):
    """`sech2` along x plus stiffness y^2 / 2, and its gradient."""
    cdef Py_ssize_t count = len(positions), own
    cdef const double *x = doubles(positions, 2 * count)
    values, slopes = empty(count), empty((count, 2))
    cdef double *value = doubles(values, count)
    cdef double *slope = doubles(slopes, 2 * count)
    fill_sech2(x, value, slope, count, 2, height, alpha, centre)
    for own in range(count):
        slope[2 * own + 1] = stiffness * x[2 * own + 1]
        value[own] += slope[2 * own + 1] * x[2 * own + 1] / 2
    return values, slopes


def kick(velocity, phase, potential, slope, quantum, force, double span, double mass):
    """v and S, after the forces have acted for the time `span`."""
    cdef Py_ssize_t count = len(phase), size = velocity.size, own
    cdef const double *v = doubles(velocity, size)
    cdef const double *s = doubles(phase, count)
    cdef const double *classical = doubles(potential, count)
    cdef const double *uphill = doubles(slope, size)
    cdef const double *q = doubles(quantum, 2 * count)
    cdef const double *push = doubles(force, size)
    new_velocity, new_phase = empty(velocity.shape), empty(count)
    cdef double *new_v = doubles(new_velocity, size)
    cdef double *new_s = doubles(new_phase, count)
    for own in range(size):
        new_v[own] = v[own] + span / mass * (push[own] - uphill[own])
    for own in range(count):
        new_s[own] = s[own] - span * (classical[own] + q[2 * own])
    return new_velocity, new_phase


cdef inline double quick_log1p(double z) noexcept:
    """A step stretches so little that a few terms of the series nearly always reach round-off."""
    cdef double square = z * z
    if not square < 1e-5:
        return log1p(z)
    return z - square * ((0.5 - z * (1.0 / 3)) + square * ((0.25 - z * 0.2) + square * (1.0 / 6)))


def drift(
    position, velocity, amplitude, phase, quantum, flow, double dt, double mass, double strength
):
    """x, v, C and S after a step, and the first particle whose C or S is not finite, or else N.

    C and v are pulled towards their fits by the share min(1, strength dt / (mass H^2)).
    """
    cdef Py_ssize_t count = len(phase), axes = position.ndim, own, unsound = count
    if axes not in (1, 2):
        raise ValueError("there must be one or two axes")
    cdef const double *x = doubles(position, axes * count)
    cdef const double *v = doubles(velocity, axes * count)
    cdef const double *c = doubles(amplitude, count)
    cdef const double *s = doubles(phase, count)
    cdef const double *q = doubles(quantum, 2 * count)
    cdef const double *row = doubles(flow, (2 + axes) * count)
    shape = position.shape
    new = empty(shape), empty(shape), empty(count), empty(count)
    cdef double *new_x = doubles(new[0], axes * count)
    cdef double *new_v = doubles(new[1], axes * count)
    cdef double *new_c = doubles(new[2], count)
    cdef double *new_s = doubles(new[3], count)
    cdef double pull, speed_squared
    for own in range(axes * count):
        new_x[own] = x[own] + dt * v[own]
    for own in range(count):
        pull = min(strength * dt / mass / row[1], 1.0)
        # The exact stretching of the drift keeps the density second order in dt.
        new_c[own] = c[own] - quick_log1p(dt * row[0]) / 2 + pull * q[2 * own + 1]
        speed_squared = v[0] * v[0]
        new_v[0] = v[0] + pull * row[2]
        if axes == 2:
            speed_squared += v[1] * v[1]
            new_v[1] = v[1] + pull * row[3]
        new_s[own] = s[own] + dt * mass / 2 * speed_squared
        if not isfinite(new_c[own] + new_s[own]):
            unsound = min(unsound, own)
        v += axes
        new_v += axes
        row += 2 + axes
    return (*new, unsound)


def first_out_of_order(positions):
    """The first that is not finite or not below the next, or else N."""
    cdef Py_ssize_t count = len(positions), own
    cdef const double *x = doubles(positions, count)
    if count and x[0] == -INFINITY:
        return 0
    for own in range(count - 1):
        if not x[own] < x[own + 1]:
            return own
    return count - 1 if count and x[count - 1] == INFINITY else count


def first_turned_over(positions, const int32_t[:, ::1] corners not None):
    """The first whose triangle with its two `corners` is not anticlockwise and finite, or else N."""
    cdef Py_ssize_t count = len(positions), own, a, b
    cdef const double *x = doubles(positions, 2 * count)
    cdef double area
    if corners.shape[0] != count or corners.shape[1] != 2:
        raise ValueError("each particle must have two corners")
    for own in range(count):
        a, b = corners[own, 0], corners[own, 1]
        if not (0 <= a < count and 0 <= b < count):
            raise ValueError("every corner must be one of the particles")
        area = (x[2 * a] - x[2 * own]) * (x[2 * b + 1] - x[2 * own + 1])
        area -= (x[2 * a + 1] - x[2 * own + 1]) * (x[2 * b] - x[2 * own])
        if not 0 < area < INFINITY:
            return own
    return count
