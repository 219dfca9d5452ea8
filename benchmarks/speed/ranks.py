"""Runs under `mpiexec -n 2`, and times one sample of the body that each line of input names.

Between samples its ranks sleep, so that they take no core from the other contenders.
"""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import bodies
import numpy as np
from rounds import seconds_per_call

import joulepace

# Open MPI refuses root unless it is told twice.
ENV = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
POLL_S = 0.02


@contextlib.contextmanager
def job(kind: str) -> Iterator[Callable[[str, float], float]]:
    """Start a "bare" or a "pooled" MPI job, and yield a function that times a sample of a body."""
    command = ["mpiexec", "-n", "2", sys.executable, __file__, kind]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | ENV
    ) as process:

        def sample(body: str, sample_s: float) -> float:
            assert process.stdin
            assert process.stdout
            print(body, sample_s, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield sample


def requests() -> Iterator[tuple[str, float]]:
    """Yield the name of a body and the length of a sample, from each line of input."""
    for line in sys.stdin:
        body, sample_s = line.split()
        yield body, float(sample_s)


def pooled() -> None:
    """Run each requested body through `Pool.mpi`."""
    with joulepace.Pool.mpi() as pool:
        for body, sample_s in requests():
            loop = pool.loop(getattr(bodies, body), schedule="static")
            print(seconds_per_call(lambda: loop(bodies.N, bodies.X), sample_s), flush=True)  # noqa: B023


def bare() -> None:
    """Broadcast, compute a half, and gather, on buffers that are made once."""
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    x = bodies.X.copy()
    result = np.empty(bodies.N)
    start, stop = bodies.HALVES[comm.rank]
    gathered = [result, [b - a for a, b in bodies.HALVES]]

    def call(body: Any) -> bool:
        comm.Bcast(x)
        # A negative first element ends the sample.
        if x[0] < 0:
            return False
        comm.Gatherv(body(start, stop, x), gathered)
        return True

    if comm.rank != 0:
        while True:
            while not comm.Iprobe():
                time.sleep(POLL_S)
            if not (name := comm.recv()):
                return
            while call(getattr(bodies, name)):
                pass
    for name, sample_s in requests():
        comm.send(name, 1)
        body = getattr(bodies, name)
        x[0] = 0
        seconds = seconds_per_call(lambda: call(body), sample_s)  # noqa: B023
        x[0] = -1
        call(body)
        print(seconds, flush=True)
    comm.send(None, 1)


if __name__ == "__main__":
    {"bare": bare, "pooled": pooled}[sys.argv[1]]()
