/* No vector instructions. 32-bit ARM has none for doubles. */
#define LANES 1
#include "line.h"
#include "plane.h"

const struct kernels *scalar_kernels(void) {
    static const struct kernels kernels = {"scalar", fit_line, fit_plane};
    return &kernels;
}
