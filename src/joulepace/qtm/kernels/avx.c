/* Vectors of four doubles, on the x86-64 processors that have them. */
#include "kernels.h"

#ifdef __x86_64__
#define LANES 4
#define TARGET __attribute__((target("avx")))
#include "line.h"
#include "plane.h"

const struct kernels *avx_kernels(void) {
    static const struct kernels kernels = {"avx", fit_line, fit_plane};
    return __builtin_cpu_supports("avx") ? &kernels : NULL;
}
#else
const struct kernels *avx_kernels(void) { return NULL; }
#endif
