/* Vectors of two doubles, which every x86-64 and 64-bit ARM processor has. */
#include "kernels.h"

#if defined(__x86_64__)
#define NAME "sse2"
#elif defined(__aarch64__)
#define NAME "neon"
#endif

#ifdef NAME
#define LANES 2
#include "line.h"
#include "plane.h"

const struct kernels *pair_kernels(void) {
    static const struct kernels kernels = {NAME, fit_line, fit_plane};
    return &kernels;
}
#else
const struct kernels *pair_kernels(void) { return NULL; }
#endif
