/* Moving weighted least squares, compiled once for each instruction set.
 *
 * A vector holds one particle in each lane, and lanes never mix. So each particle gets the same
 * operations in the same order, whatever the vector's width and wherever a chunk begins. IEEE 754
 * rounds all of them exactly, and the build forbids fusing them, so every machine agrees bit for bit.
 */
#ifndef JOULEPACE_KERNELS_H
#define JOULEPACE_KERNELS_H

#include <stddef.h>
#include <stdint.h>

enum { LINE_COLUMNS = 4, PLANE_COLUMNS = 5, PLANE_TERMS = 15, MAX_FIELDS = 2 };

struct line {
    const double *x, *f;
    ptrdiff_t count, half_width;
    int degree;
};

struct plane {
    /* For each particle: x, y and its value of each field. */
    const double *points;
    const int32_t *neighbours;
    ptrdiff_t fields, stencil;
};

/* _mwls.pyx checks the arguments, and describes the rows of `out`. */
struct kernels {
    const char *name;
    void (*fit_line)(
        const struct line *, ptrdiff_t start, ptrdiff_t stop, const double *wanted, double *out);
    /* It returns 0 if memory ran out. */
    int (*fit_plane)(const struct plane *, ptrdiff_t start, ptrdiff_t stop, double *out);
};

/* Each gives NULL on a processor that cannot run it. */
const struct kernels *avx512_kernels(void), *avx_kernels(void);
const struct kernels *pair_kernels(void), *scalar_kernels(void);

#endif
