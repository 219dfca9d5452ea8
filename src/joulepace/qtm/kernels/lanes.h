/* `lanes`: one double for each of LANES particles. The including file sets LANES and any TARGET. */
#ifndef JOULEPACE_LANES_H
#define JOULEPACE_LANES_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifndef TARGET
#define TARGET
#endif
/* Inlining makes sizes constant, and unrolling by them keeps small arrays in registers. */
#define INLINE static inline __attribute__((always_inline)) TARGET
#define UNROLLED _Pragma("GCC unroll 16")

#if LANES == 1
typedef double lanes;
#define LANE(vector, lane) (vector)

INLINE lanes if_greater(lanes a, lanes b, lanes then, lanes otherwise) {
    return a > b ? then : otherwise;
}
#else
typedef double lanes __attribute__((vector_size(LANES * sizeof(double))));
typedef int64_t lane_bits __attribute__((vector_size(sizeof(lanes))));
#define LANE(vector, lane) (vector)[lane]

INLINE lanes if_greater(lanes a, lanes b, lanes then, lanes otherwise) {
    lane_bits holds = (lane_bits)(a > b);
    return (lanes)((holds & (lane_bits)then) | (~holds & (lane_bits)otherwise));
}
#endif

INLINE lanes larger(lanes a, lanes b) { return if_greater(a, b, a, b); }

/* Taking away zero changes no value, not even -0, and so costs nothing. */
INLINE lanes repeated(double value) { return value - (lanes){0}; }

INLINE lanes consecutive(const double *values) {
    lanes vector;
    memcpy(&vector, values, sizeof vector);
    return vector;
}

INLINE lanes gathered(const double *values, const ptrdiff_t indices[LANES]) {
    lanes vector = {0};
    UNROLLED for (int lane = 0; lane < LANES; lane++) LANE(vector, lane) = values[indices[lane]];
    return vector;
}

INLINE lanes root(lanes vector) {
    for (int lane = 0; lane < LANES; lane++) LANE(vector, lane) = sqrt(LANE(vector, lane));
    return vector;
}

#endif
