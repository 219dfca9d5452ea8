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


cdef void fit_one(
    const double *x,
    const double *f,
    Py_ssize_t count,
    Py_ssize_t half_width,
    Py_ssize_t own,
    double *out,
) noexcept nogil:
    # Near an end the stencil slides inward, and keeps its size.
    cdef Py_ssize_t low = min(max(own - half_width, 0), count - 1 - 2 * half_width)
    cdef Py_ssize_t high = low + 2 * half_width, neighbour
    cdef double per_h = 1 / max(x[own] - x[low], x[high] - x[own])
    cdef double u, weight, difference
    cdef double moments[MOMENTS]
    cdef double a[TERMS]
    cdef double matrix[TERMS][TERMS]
    cdef int power, row, column

    for power in range(MOMENTS):
        moments[power] = 0
    for power in range(TERMS):
        a[power] = 0
    for neighbour in range(low, high + 1):
        u = (x[neighbour] - x[own]) * per_h
        difference = f[neighbour] - f[own]
        weight = 1 - 0.9 * u * u
        weight *= weight
        weight *= weight
        for power in range(MOMENTS):
            moments[power] += weight
            if power < TERMS:
                a[power] += weight * difference
            weight *= u

    for row in range(TERMS):
        for column in range(TERMS):
            matrix[row][column] = moments[row + column]
    solve(matrix, a)
    out[0] = a[0]
    out[1] = a[1] * per_h
    out[2] = 2 * a[2] * per_h * per_h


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
    cdef Py_ssize_t count = x.shape[0], own
    if f.shape[0] != count or not 0 <= start <= stop <= count:
        raise ValueError("x and f must have one length, and the range must lie within it")
    if not TERMS // 2 <= half_width <= (count - 1) // 2:
        raise ValueError("the stencil must hold at least five particles, and at most all")
    result = np.empty((stop - start, 3))
    cdef double[:, ::1] out = result
    with nogil:
        for own in range(start, stop):
            fit_one(&x[0], &f[0], count, half_width, own, &out[own - start, 0])
    return result
