/* The loops of native_loops.py in C: each as a body for us, and as a loop under OpenMP. */
#include <math.h>
#include <omp.h>
#include <stdint.h>

#define ITERATION(name) \
    static inline double name(int64_t i, int64_t n, const double *x, const int64_t *sizes)

/* `static` is compiled in, since a schedule that is chosen at run time costs a little more. */
#define LOOP(name) \
    void name##_body( \
        int64_t start, int64_t stop, int64_t n, const double *x, const int64_t *sizes, double *out \
    ) { \
        for (int64_t i = start; i < stop; i++) out[i] = name(i, n, x, sizes); \
    } \
    void name##_openmp( \
        int kind, int chunk, int64_t n, const double *x, const int64_t *sizes, double *out \
    ) { \
        if (kind == omp_sched_static && !chunk) { \
            _Pragma("omp parallel for num_threads(2) schedule(static)") \
            for (int64_t i = 0; i < n; i++) out[i] = name(i, n, x, sizes); \
        } else { \
            omp_set_schedule(kind, chunk); \
            _Pragma("omp parallel for num_threads(2) schedule(runtime)") \
            for (int64_t i = 0; i < n; i++) out[i] = name(i, n, x, sizes); \
        } \
    }

ITERATION(tiny) { return x[i] + 1; }

ITERATION(stencil) { return 0.25 * (x[i] + x[i + 2]) + 0.5 * x[i + 1]; }

ITERATION(sines) { return sin(20 * x[i]); }

static inline double pull(double own, const double *x, int64_t count) {
    double sum = 0;
    for (int64_t j = 0; j < count; j++) {
        double distance = x[j] - own;
        sum += distance / (distance * distance + 0.01);
    }
    return sum;
}

ITERATION(all_pairs) { return pull(x[i], x, n); }

ITERATION(neighbours) { return pull(x[i], x, sizes[i]); }

ITERATION(mandelbrot) {
    double total = 0, c_imag = 1.1 * i / n;
    for (int column = 0; column < 64; column++) {
        double c_real = -2 + 2.5 * column / 64, real = 0, imag = 0;
        for (int step = 0; step < 200 && real * real + imag * imag < 4; step++) {
            double next_real = real * real - imag * imag + c_real;
            imag = 2 * real * imag + c_imag;
            real = next_real;
            total++;
        }
    }
    return total;
}

LOOP(tiny)
LOOP(stencil)
LOOP(sines)
LOOP(all_pairs)
LOOP(neighbours)
LOOP(mandelbrot)
