from libc.stdint cimport int32_t

# These do what `fit_line` and `fit_plane` do, but check nothing.
cdef void fill_line_fits(
    const double *x, const double *f, Py_ssize_t count, Py_ssize_t half_width, int degree,
    Py_ssize_t start, Py_ssize_t stop, const double *wanted, double *out,
) noexcept nogil
# This returns False if memory ran out.
cdef bint fill_plane_fits(
    const double *points, Py_ssize_t fields, const int32_t *neighbours, Py_ssize_t stencil,
    Py_ssize_t start, Py_ssize_t stop, double *out,
) noexcept nogil
