/* Fits a quartic to each particle's neighbours in the plane. */
#include <stdlib.h>

#include "least_squares.h"

enum { DEGREE = 4, POWERS = 2 * DEGREE + 1 };

/* The terms are u^a w^b, by total degree and then by b: 1, u, w, u^2, uw, w^2 and so on. */
static const int POWER_U[PLANE_TERMS] = {0, 1, 0, 2, 1, 0, 3, 2, 1, 0, 4, 3, 2, 1, 0};
static const int POWER_W[PLANE_TERMS] = {0, 0, 1, 0, 1, 2, 0, 1, 2, 3, 0, 1, 2, 3, 4};

/* u = ux dx and w = wx dx + wy dy make the stencil round, and bring it to a set size. */
struct frame {
    lanes ux, wx, wy;
};

/* The stencils being fitted. Each array has an entry for each neighbour. */
struct stencil {
    ptrdiff_t size;
    lanes *u, *w, *weights, *differences[MAX_FIELDS];
};

/* Fills in the neighbours' offsets, as u and w, and the differences of their fields. */
INLINE struct frame gather(
    int fields, const struct plane *plane, const ptrdiff_t own[LANES], struct stencil stencil
) {
    const double *points = plane->points;
    ptrdiff_t indices[LANES];
    lanes centre[2 + MAX_FIELDS], xx = {0}, xy = {0}, yy = {0};
    for (int lane = 0; lane < LANES; lane++) indices[lane] = own[lane] * (2 + fields);
    for (int column = 0; column < 2 + fields; column++)
        centre[column] = gathered(points + column, indices);
    for (ptrdiff_t index = 0; index < stencil.size; index++) {
        UNROLLED for (int lane = 0; lane < LANES; lane++)
            indices[lane] =
                (ptrdiff_t)plane->neighbours[own[lane] * stencil.size + index] * (2 + fields);
        lanes dx = stencil.u[index] = gathered(points, indices) - centre[0];
        lanes dy = stencil.w[index] = gathered(points + 1, indices) - centre[1];
        UNROLLED for (int field = 0; field < fields; field++)
            stencil.differences[field][index] =
                gathered(points + 2 + field, indices) - centre[2 + field];
        xx += dx * dx;
        xy += dx * dy;
        yy += dy * dy;
    }
    lanes wy = 1 / root(yy - xy * xy / xx);
    return (struct frame){1 / root(xx), -wy * xy / xx, wy};
}

/* Moves the offsets into the frame, which it scales, and weights the differences. */
INLINE struct frame weigh(int fields, struct frame frame, struct stencil stencil) {
    lanes farthest = {0};
    for (ptrdiff_t index = 0; index < stencil.size; index++) {
        lanes dx = stencil.u[index], dy = stencil.w[index];
        lanes u = stencil.u[index] = frame.ux * dx;
        lanes w = stencil.w[index] = frame.wx * dx + frame.wy * dy;
        farthest = larger(farthest, u * u + w * w);
    }
    lanes scale = FARTHEST / root(farthest);
    for (ptrdiff_t index = 0; index < stencil.size; index++) {
        lanes u = stencil.u[index] *= scale, w = stencil.w[index] *= scale;
        lanes weight = stencil.weights[index] = weight_at(u * u + w * w);
        UNROLLED for (int field = 0; field < fields; field++)
            stencil.differences[field][index] *= weight;
    }
    return (struct frame){frame.ux * scale, frame.wx * scale, frame.wy * scale};
}

/* sums[a][b] = the sum of factors u^a w^b, for a < rows and a + b < width. The factors are left
 * multiplied by u^rows, for the rows that follow. A call takes as many sums as registers hold. */
INLINE void sum_rows(
    int rows, int width, lanes *factors, struct stencil stencil, lanes sums[][POWERS]
) {
    lanes partial[3][POWERS];
    UNROLLED for (int a = 0; a < rows; a++)
        UNROLLED for (int b = 0; b < width - a; b++) partial[a][b] = repeated(0);
    for (ptrdiff_t index = 0; index < stencil.size; index++) {
        lanes factor = factors[index], u = stencil.u[index], w = stencil.w[index];
        UNROLLED for (int a = 0; a < rows; a++) {
            lanes term = factor;
            UNROLLED for (int b = 0; b < width - a; b++) {
                partial[a][b] += term;
                term *= w;
            }
            factor *= u;
        }
        if (rows < width) factors[index] = factor;
    }
    UNROLLED for (int a = 0; a < rows; a++)
        UNROLLED for (int b = 0; b < width - a; b++) sums[a][b] = partial[a][b];
}

INLINE void sum_to_degree_4(lanes *factors, struct stencil stencil, lanes sums[][POWERS]) {
    sum_rows(2, 5, factors, stencil, sums);
    sum_rows(3, 3, factors, stencil, sums + 2);
}

INLINE void factorised_moments(struct stencil stencil, matrix m) {
    lanes moments[POWERS][POWERS];
    sum_rows(1, 9, stencil.weights, stencil, moments);
    sum_rows(1, 8, stencil.weights, stencil, moments + 1);
    sum_rows(2, 7, stencil.weights, stencil, moments + 2);
    sum_to_degree_4(stencil.weights, stencil, moments + 4);
    UNROLLED for (int row = 0; row < PLANE_TERMS; row++)
        UNROLLED for (int column = row; column < PLANE_TERMS; column++)
            m[row][column] = moments[POWER_U[row] + POWER_U[column]][POWER_W[row] + POWER_W[column]];
    factorise(PLANE_TERMS, m);
}

/* Fits the `count` particles from `first` on. Lanes to spare repeat the first. */
static TARGET void fit_particles(
    const struct plane *plane, ptrdiff_t first, int count, struct stencil stencil, double *out
) {
    ptrdiff_t own[LANES], fields = plane->fields;
    for (int lane = 0; lane < LANES; lane++) own[lane] = lane < count ? first + lane : first;
    struct frame frame = fields == 1 ? weigh(1, gather(1, plane, own, stencil), stencil)
                                     : weigh(2, gather(2, plane, own, stencil), stencil);
    matrix m;
    factorised_moments(stencil, m);
    lanes uu = frame.ux * frame.ux, uw = frame.ux * frame.wx;
    lanes ww = frame.wx * frame.wx + frame.wy * frame.wy;
    for (int field = 0; field < fields; field++) {
        lanes sums[DEGREE + 1][POWERS], a[PLANE_TERMS];
        sum_to_degree_4(stencil.differences[field], stencil, sums);
        UNROLLED for (int row = 0; row < PLANE_TERMS; row++)
            a[row] = sums[POWER_U[row]][POWER_W[row]];
        substitute(PLANE_TERMS, m, a);
        lanes fit[PLANE_COLUMNS] = {
            a[0],
            a[1] * frame.ux + a[2] * frame.wx,
            a[2] * frame.wy,
            2 * (a[3] * uu + a[4] * uw + a[5] * ww),
            2 * FARTHEST * FARTHEST / (uu + ww),
        };
        for (int lane = 0; lane < count; lane++)
            for (int column = 0; column < PLANE_COLUMNS; column++)
                out[(lane * fields + field) * PLANE_COLUMNS + column] = LANE(fit[column], lane);
    }
}

static TARGET int fit_plane(
    const struct plane *plane, ptrdiff_t start, ptrdiff_t stop, double *out
) {
    ptrdiff_t size = plane->stencil;
    lanes *buffer = aligned_alloc(sizeof(lanes), (3 + MAX_FIELDS) * size * sizeof(lanes));
    if (!buffer) return 0;
    struct stencil stencil = {
        size, buffer, buffer + size, buffer + 2 * size, {buffer + 3 * size, buffer + 4 * size}};
    for (ptrdiff_t first = start; first < stop; first += LANES) {
        int count = stop - first < LANES ? stop - first : LANES;
        fit_particles(plane, first, count, stencil, out);
        out += count * plane->fields * PLANE_COLUMNS;
    }
    free(buffer);
    return 1;
}
