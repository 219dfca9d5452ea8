/* The weights of a fit, and its normal equations, solved by Cholesky without roots. */
#ifndef JOULEPACE_LEAST_SQUARES_H
#define JOULEPACE_LEAST_SQUARES_H

#include "kernels.h"
#include "lanes.h"

/* Distances are scaled so that the farthest neighbour's is this, the root of 0.9. */
#define FARTHEST 0.9486832980505138

typedef lanes matrix[PLANE_TERMS][PLANE_TERMS];

INLINE lanes weight_at(lanes distance_squared) {
    lanes weight = 1 - distance_squared;
    weight *= weight;
    return weight * weight;
}

/* Factorises the upper triangle in place. The diagonal gets 1 / pivot, or NaN if pivot <= 0. */
INLINE void factorise(int terms, matrix m) {
    UNROLLED for (int row = 0; row < terms; row++) {
        lanes entries[PLANE_TERMS];
        UNROLLED for (int column = row; column < terms; column++) entries[column] = m[row][column];
        for (int above = 0; above < row; above++) {
            lanes factor = m[above][row] * m[above][above];
            UNROLLED for (int column = row; column < terms; column++)
                entries[column] -= factor * m[above][column];
        }
        entries[row] = if_greater(entries[row], repeated(0), 1 / entries[row], repeated(NAN));
        UNROLLED for (int column = row; column < terms; column++) m[row][column] = entries[column];
    }
}

/* Turns the right-hand side `a` into the solution. */
INLINE void substitute(int terms, matrix m, lanes *a) {
    UNROLLED for (int row = 0; row < terms; row++) {
        lanes factor = a[row] * m[row][row];
        UNROLLED for (int column = row + 1; column < terms; column++)
            a[column] -= m[row][column] * factor;
    }
    UNROLLED for (int row = terms - 1; row >= 0; row--) {
        /* The newest unknown comes last, so that the rest need not wait for it. */
        UNROLLED for (int column = terms - 1; column > row; column--)
            a[row] -= m[row][column] * a[column];
        a[row] *= m[row][row];
    }
}

#endif
