"""Cython functions as bodies, compiled as a user would."""

import subprocess
import sys

import pytest

from support.programs import run_program

pytest.importorskip("Cython")

KERNELS = """
# cython: freethreading_compatible=True
from libc.stdint cimport int64_t

cdef api void invert(Py_ssize_t start, Py_ssize_t stop, const double *x, double *out) nogil:
    for i in range(start, stop):
        out[i] = 1 / x[i]

cdef api int64_t count(int start, int stop, const unsigned char *flags, float weight) nogil:
    cdef int64_t total = 0
    for i in range(start, stop):
        total += <int64_t>(flags[i] * weight)
    return total

cdef api void takes_object(int start, int stop, object anything):
    pass

def doubled(int start, int stop, double[::1] x):
    with nogil:
        for i in range(start, stop):
            x[i] *= 2
"""

MAIN = """
import operator, pytest, scipy, kernels
functions = kernels.__pyx_capi__
for workers in (1, 2):
    with joulepace.Pool.threads(workers) as pool:
        invert, out = pool.loop(functions["invert"], schedule="static"), np.zeros(4)
        for zero in range(4):
            with pytest.raises(ZeroDivisionError):
                invert(4, np.arange(4.0) - zero, out)
        invert(4, np.full(4, 2.0), out)
        pool.loop(kernels.doubled)(4, out)
        count = pool.loop(scipy.LowLevelCallable.from_cython(kernels, "count"), reduce=operator.add)
        with pytest.raises(joulepace.InputError, match="because of its type `PyObject"):
            pool.loop(functions["takes_object"])
        print(out, count(100, np.ones(100, np.uint8), 2), said)
"""


@pytest.mark.slow
def test_capsules_and_defs_run_and_their_exceptions_come_back(tmp_path):
    (tmp_path / "kernels.pyx").write_text(KERNELS)
    command = [sys.executable, "-m", "Cython.Build.Cythonize", "-3", "-i", "-q", "kernels.pyx"]
    subprocess.run(["env", "CFLAGS=-O0", *command], cwd=tmp_path, check=True, capture_output=True)
    assert run_program(tmp_path, MAIN) == "[1. 1. 1. 1.] 200 []\n" * 2
