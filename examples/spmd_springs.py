"""A chain of springs under MPI, with a pool's loop beside the program's own collectives.

mpiexec -n 4 python -m mpi4py spmd_springs.py      # or: srun python -m mpi4py spmd_springs.py
"""

import numpy as np
from mpi4py import MPI

import joulepace

comm = MPI.COMM_WORLD


def forces(start, stop, x):
    index = np.arange(start, stop)
    return x[index - 1] - 2 * x[index] + x[(index + 1) % len(x)]


x = comm.bcast(np.sin(np.linspace(0, 2 * np.pi, 1000, endpoint=False)) if comm.rank == 0 else None)
v = np.zeros_like(x)
with joulepace.Pool.mpi(comm=comm) as pool:
    loop = pool.loop(forces)
    for _ in range(1000):
        v += 0.5 * loop(len(x), x)  # every rank gets all rows
        x += 0.5 * v
squares = comm.allreduce((x[comm.rank :: comm.size] ** 2).sum())
if comm.rank == 0:
    print(f"after half a period, the amplitude is {np.sqrt(2 * squares / len(x)):.4f}")
