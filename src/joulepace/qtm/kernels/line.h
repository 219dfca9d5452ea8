/* Fits a polynomial to each particle's neighbours on a line. */
#include "least_squares.h"

enum { MAX_LINE_TERMS = 7 };
/* This many neighbours are tabulated at a time. */
enum { BATCH = 128 };
#define IN_FOURS _Pragma("GCC unroll 4")

/* The lanes' stencils either lie side by side, or are all the same one. */
INLINE lanes load(const double *values, int is_shared) {
    return is_shared ? repeated(*values) : consecutive(values);
}

/* Fits the particles from `first` on, the first of whose stencils begins at `low`. */
INLINE void fit_block(
    int terms, int is_shared, const struct line *line, ptrdiff_t first, ptrdiff_t low,
    lanes out[LINE_COLUMNS]
) {
    const double *x = line->x + low, *f = line->f + low;
    ptrdiff_t last = 2 * line->half_width, own[LANES];
    for (int lane = 0; lane < LANES; lane++)
        own[lane] = !is_shared || first + lane < line->count ? first + lane : first;
    lanes own_x = gathered(line->x, own), own_f = gathered(line->f, own);
    lanes left = load(x, is_shared), right = load(x + last, is_shared);
    lanes scale = FARTHEST / larger(own_x - left, right - own_x);

    lanes moments[2 * MAX_LINE_TERMS - 1] = {0}, a[MAX_LINE_TERMS] = {0};
    for (ptrdiff_t done = 0; done <= last; done += BATCH) {
        ptrdiff_t count = last - done < BATCH ? last + 1 - done : BATCH;
        lanes us[BATCH], weights[BATCH];
        /* It takes three passes, since one would need more registers than there are. */
        IN_FOURS for (ptrdiff_t index = 0; index < count; index++) {
            lanes u = us[index] = (load(x + done + index, is_shared) - own_x) * scale;
            weights[index] = weight_at(u * u);
        }
        IN_FOURS for (ptrdiff_t index = 0; index < count; index++) {
            lanes u = us[index], square = u * u;
            /* Even and odd powers are kept apart, which halves the chain of products. */
            lanes weighted[2] = {weights[index], weights[index] * u};
            UNROLLED for (int power = 0; power < 2 * terms - 1; power++) {
                moments[power] += weighted[power % 2];
                weighted[power % 2] *= square;
            }
        }
        IN_FOURS for (ptrdiff_t index = 0; index < count; index++) {
            lanes term = (load(f + done + index, is_shared) - own_f) * weights[index];
            UNROLLED for (int power = 0; power < terms; power++) {
                a[power] += term;
                term *= us[index];
            }
        }
    }

    matrix m;
    UNROLLED for (int row = 0; row < terms; row++)
        UNROLLED for (int column = row; column < terms; column++)
            m[row][column] = moments[row + column];
    factorise(terms, m);
    substitute(terms, m, a);
    out[0] = a[0];
    out[1] = a[1] * scale;
    out[2] = 2 * a[2] * scale * scale;
    out[3] = (right - left) * (right - left) / 4;
}

INLINE void fit_range(
    int terms, const struct line *line, ptrdiff_t start, ptrdiff_t stop, const double *wanted,
    double *out
) {
    ptrdiff_t half_width = line->half_width, last_low = line->count - 1 - 2 * half_width;
    for (ptrdiff_t own = start; own < stop;) {
        ptrdiff_t low = own - half_width, valid_lanes = LANES;
        lanes fits[LINE_COLUMNS] = {0};
        if (wanted && wanted[own - start] == 0) {
            valid_lanes = 1;
        } else if (low >= 0 && low + LANES - 1 <= last_low) {
            fit_block(terms, 0, line, own, low, fits);
        } else {
            /* Near an end the stencil slides inward, so that several particles have the same. */
            if (low < last_low) valid_lanes = low < 0 ? 1 - low : 1;
            fit_block(terms, 1, line, own, low < 0 ? 0 : low < last_low ? low : last_low, fits);
        }
        UNROLLED for (int lane = 0; lane < LANES; lane++) {
            if (lane == valid_lanes || own == stop) break;
            int is_wanted = !wanted || wanted[own - start] != 0;
            UNROLLED for (int column = 0; column < LINE_COLUMNS; column++)
                *out++ = is_wanted ? LANE(fits[column], lane) : 0;
            own++;
        }
    }
}

static TARGET void fit_line(
    const struct line *line, ptrdiff_t start, ptrdiff_t stop, const double *wanted, double *out
) {
    if (line->degree == 2) fit_range(3, line, start, stop, wanted, out);
    else if (line->degree == 4) fit_range(5, line, start, stop, wanted, out);
    else fit_range(7, line, start, stop, wanted, out);
}
