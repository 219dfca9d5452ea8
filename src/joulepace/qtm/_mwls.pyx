# cython: boundscheck=False, wraparound=False, cdivision=True
"""Fits by moving weighted least squares, with the widest kernel that can run here.

Results are bit-identical however a loop is cut into chunks, and whichever kernel computes them.
"""

import numpy as np

from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int32_t

from joulepace.qtm._arithmetic cimport all_below, doubles


cdef extern from "kernels.h" nogil:
    enum:
        LINE_COLUMNS
        PLANE_COLUMNS
        PLANE_TERMS
        MAX_FIELDS

    struct Line "line":
        const double *x
        const double *f
        ptrdiff_t count, half_width
        int degree

    struct Plane "plane":
        const double *points
        const int32_t *neighbours
        ptrdiff_t fields, stencil

    struct Kernels "kernels":
        const char *name
        void (*fit_line)(const Line *, ptrdiff_t, ptrdiff_t, const double *, double *) nogil
        bint (*fit_plane)(const Plane *, ptrdiff_t, ptrdiff_t, double *) nogil

    const Kernels *avx512_kernels()
    const Kernels *avx_kernels()
    const Kernels *pair_kernels()
    const Kernels *scalar_kernels()


cdef enum:
    # A fit visits this many neighbours between checks for Ctrl-C. In the plane, that part of the
    # table of neighbours also stays in cache.
    PLANE_SLICE = 1 << 15
    LINE_SLICE = 1 << 24

cdef object empty = np.empty
cdef const Kernels *KERNELS[4]
KERNELS[0], KERNELS[1] = avx512_kernels(), avx_kernels()
KERNELS[2], KERNELS[3] = pair_kernels(), scalar_kernels()
cdef const Kernels *chosen = NULL


def instruction_sets():
    """Return the names of the instruction sets that this processor can run, the widest first."""
    return [KERNELS[index].name.decode() for index in range(4) if KERNELS[index] != NULL]


def use(name):
    """Compute with another instruction set in this process, to compare them."""
    global chosen
    for index in range(4):
        if KERNELS[index] != NULL and KERNELS[index].name.decode() == name:
            chosen = KERNELS[index]
            return
    raise ValueError(f"the instruction set must be one of {', '.join(instruction_sets())}")


use(instruction_sets()[0])


cdef inline Py_ssize_t slice_length(Py_ssize_t visits, Py_ssize_t stencil) noexcept:
    """Return how many particles make about `visits` visits, in a whole number of vectors."""
    return (visits // stencil // 8 + 1) * 8


cdef void fill_line_fits(
    const double *x, const double *f, Py_ssize_t count, Py_ssize_t half_width, int degree,
    Py_ssize_t start, Py_ssize_t stop, const double *wanted, double *out,
) noexcept nogil:
    cdef Line line = [x, f, count, half_width, degree]
    chosen.fit_line(&line, start, stop, wanted, out)


cdef bint fill_plane_fits(
    const double *points, Py_ssize_t fields, const int32_t *neighbours, Py_ssize_t stencil,
    Py_ssize_t start, Py_ssize_t stop, double *out,
) noexcept nogil:
    cdef Plane plane = [points, neighbours, fields, stencil]
    return chosen.fit_plane(&plane, start, stop, out)


def fit_line(
    xf,
    Py_ssize_t half_width,
    Py_ssize_t start,
    Py_ssize_t stop,
    int degree=4,
    wanted=None,
):
    """Fit a polynomial around each particle in [start, stop) of a line.

    Each row of the result holds the fit's value less the particle's own, f', f'' and H^2.
    `xf` has a row of x and a row of f, and H is half the stencil's length. `wanted` has a number
    for each particle of the range. Where that is 0, no fit is made and the row is 0.
    """
    cdef Py_ssize_t rows, count, first = start, last
    rows, count = xf.shape
    if rows != 2 or not 0 <= start <= stop <= count:
        raise ValueError("xf must have two rows, and the range must lie within them")
    if degree not in (2, 4, 6) or not (wanted is None or len(wanted) == stop - start):
        raise ValueError("the degree must be 2, 4 or 6, and `wanted` must be as long as the range")
    if not degree // 2 <= half_width <= (count - 1) // 2:
        raise ValueError("the stencil must hold more particles than the degree, and at most all")
    cdef const double *x = doubles(xf, 2 * count)
    cdef const double *flags = NULL
    if wanted is not None:
        flags = doubles(wanted, stop - start)
    result = empty((stop - start, LINE_COLUMNS))
    cdef double *out = doubles(result, (stop - start) * LINE_COLUMNS)
    while first < stop:
        last = min(stop, first + slice_length(LINE_SLICE, 2 * half_width + 1))
        with nogil:
            fill_line_fits(x, x + count, count, half_width, degree, first, last, flags, out)
        out += (last - first) * LINE_COLUMNS
        if flags:
            flags += last - first
        PyErr_CheckSignals()
        first = last
    return result


def fit_plane(
    const double[:, ::1] points not None,
    const int32_t[:, ::1] neighbours not None,
    Py_ssize_t start,
    Py_ssize_t stop,
):
    """Fit a quartic to each field around each particle in [start, stop) of the plane.

    A row of `points` is x, y and one or two fields. Each fit gives five numbers: its value less
    the particle's own, df/dx, df/dy, the Laplacian, and H^2, which is the harmonic mean of the
    squares of the stencil's two radii.
    """
    cdef Py_ssize_t count = points.shape[0], fields = points.shape[1] - 2
    cdef Py_ssize_t stencil = neighbours.shape[1], first = start, last
    cdef bint is_done
    if neighbours.shape[0] != count or not 0 <= start <= stop <= count:
        raise ValueError("the arrays must have one length, and the range must lie within it")
    if not 1 <= fields <= MAX_FIELDS or stencil < PLANE_TERMS:
        raise ValueError("points must have three or four columns, and neighbours at least 15")
    result = empty((stop - start, fields, PLANE_COLUMNS))
    cdef double *out = doubles(result, (stop - start) * fields * PLANE_COLUMNS)
    while first < stop:
        last = min(stop, first + slice_length(PLANE_SLICE, stencil))
        if not all_below(&neighbours[first, 0], (last - first) * stencil, count):
            raise ValueError("every neighbour must be one of the particles")
        with nogil:
            is_done = fill_plane_fits(
                &points[0, 0], fields, &neighbours[0, 0], stencil, first, last, out
            )
        out += (last - first) * fields * PLANE_COLUMNS
        if not is_done:
            raise MemoryError
        PyErr_CheckSignals()
        first = last
    return result
