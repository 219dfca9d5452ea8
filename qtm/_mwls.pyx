# cython: boundscheck=False, wraparound=False, cdivision=True
"""Moving weighted least squares: a quartic through each particle's neighbours, without the GIL.

A particle's arithmetic does not depend on the range that it is computed in, so results are
bit-identical however a loop is cut into chunks.
"""

import numpy as np

from libc.math cimport NAN

cdef enum:
    TERMS = 5
    MOMENTS = 9
    # Particles fitted side by side. No sum runs across them, so the compiler may use vector
    # instructions without changing a bit.
    LANES = 4


cdef void fit_lanes(
    const double *x,
    const double *f,
    Py_ssize_t count,
    Py_ssize_t half_width,
    Py_ssize_t first,
    Py_ssize_t used,
    double *out,
) noexcept nogil:
    """Fit `used` particles from `first` on. Spare lanes repeat the last of them."""
    cdef double moments[MOMENTS][LANES]
    cdef double sums[TERMS][LANES]
    cdef double x_own[LANES]
    cdef double f_own[LANES]
    cdef double per_h[LANES]
    cdef double u[LANES]
    cdef double difference[LANES]
    cdef double weight[LANES]
    cdef double matrix[TERMS][TERMS]
    cdef double a[TERMS]
    cdef Py_ssize_t low[LANES]
    cdef Py_ssize_t own, neighbour, span = 2 * half_width
    cdef int lane, power, row, column

    for lane in range(LANES):
        own = first + min(lane, used - 1)
        # Near an end the stencil slides inward, and keeps its size.
        low[lane] = min(max(own - half_width, 0), count - 1 - span)
        x_own[lane], f_own[lane] = x[own], f[own]
        per_h[lane] = 1 / max(x[own] - x[low[lane]], x[low[lane] + span] - x[own])
        for power in range(MOMENTS):
            moments[power][lane] = 0
        for power in range(TERMS):
            sums[power][lane] = 0

    for neighbour in range(span + 1):
        for lane in range(LANES):
            u[lane] = (x[low[lane] + neighbour] - x_own[lane]) * per_h[lane]
            difference[lane] = f[low[lane] + neighbour] - f_own[lane]
            weight[lane] = 1 - 0.9 * u[lane] * u[lane]
            weight[lane] *= weight[lane]
            weight[lane] *= weight[lane]
        for power in range(MOMENTS):
            for lane in range(LANES):
                moments[power][lane] += weight[lane]
                if power < TERMS:
                    sums[power][lane] += weight[lane] * difference[lane]
                weight[lane] *= u[lane]

    for lane in range(used):
        for row in range(TERMS):
            a[row] = sums[row][lane]
            for column in range(TERMS):
                matrix[row][column] = moments[row + column][lane]
        solve(matrix, a)
        out[3 * lane] = a[0]
        out[3 * lane + 1] = a[1] * per_h[lane]
        out[3 * lane + 2] = 2 * a[2] * per_h[lane] * per_h[lane]


cdef inline void solve(double matrix[TERMS][TERMS], double *a) noexcept nogil:
    """Solve in place by Cholesky without roots, on the upper triangle. A bad pivot gives NaN."""
    cdef double per_pivot[TERMS]
    cdef double factor
    cdef int pivot, row, column
    for pivot in range(TERMS):
        per_pivot[pivot] = 1 / matrix[pivot][pivot] if matrix[pivot][pivot] > 0 else NAN
        for row in range(pivot + 1, TERMS):
            factor = matrix[pivot][row] * per_pivot[pivot]
            for column in range(row, TERMS):
                matrix[row][column] -= factor * matrix[pivot][column]
            a[row] -= factor * a[pivot]
    for row in range(TERMS - 1, -1, -1):
        for column in range(row + 1, TERMS):
            a[row] -= matrix[row][column] * a[column]
        a[row] *= per_pivot[row]


def fit(
    const double[::1] x,
    const double[::1] f,
    Py_ssize_t half_width,
    Py_ssize_t start,
    Py_ssize_t stop,
):
    """For each particle in [start, stop): the fit's value less its own, f' and f''."""
    cdef Py_ssize_t count = x.shape[0], first = start
    if f.shape[0] != count or not 0 <= start <= stop <= count:
        raise ValueError("x and f must have one length, and the range must lie within it")
    if not TERMS // 2 <= half_width <= (count - 1) // 2:
        raise ValueError("the stencil must hold at least five particles, and at most all")
    result = np.empty((stop - start, 3))
    cdef double[:, ::1] out = result
    with nogil:
        while first < stop:
            fit_lanes(
                &x[0], &f[0], count, half_width, first, min(LANES, stop - first),
                &out[first - start, 0],
            )
            first += LANES
    return result
