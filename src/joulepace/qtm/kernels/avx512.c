/* Vectors of eight doubles, on the x86-64 processors that have them. */
#include "kernels.h"

#ifdef __x86_64__
#define LANES 8
#define TARGET __attribute__((target("avx512f")))
#include "line.h"
#include "plane.h"

const struct kernels *avx512_kernels(void) {
    static const struct kernels kernels = {"avx512f", fit_line, fit_plane};
    return __builtin_cpu_supports("avx512f") ? &kernels : NULL;
}
#else
const struct kernels *avx512_kernels(void) { return NULL; }
#endif
