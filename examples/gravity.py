"""A cluster of stars under gravity, with one parallel loop in each time step.

python gravity.py                          # on this machine's cores
python gravity.py tcp://127.0.0.1:5570     # on a controller's agents
mpiexec -n 4 python gravity.py mpi         # on the ranks of an MPI job
"""

import sys

import numpy as np

import joulepace

STARS = 400
STEPS = 100
DT = 0.005
SOFTENING = 0.1


def pull(start, stop, x, mass):
    """Return the acceleration and the potential of each star in [start, stop)."""
    offset = x[None, :] - x[start:stop, None]
    distance = np.sqrt((offset**2).sum(axis=2) + SOFTENING**2)
    acceleration = (offset * (mass / distance**3)[:, :, None]).sum(axis=1)
    return acceleration, -(mass / distance).sum(axis=1)


def open_pool(where=None):
    if where is None:
        return joulepace.Pool()
    return joulepace.Pool.mpi() if where == "mpi" else joulepace.Pool.connect(where)


with open_pool(*sys.argv[1:]) as pool:
    rng = np.random.default_rng(0)
    x, v = rng.normal(0, 0.5, (STARS, 3)), rng.normal(0, 0.3, (STARS, 3))
    mass = pool.constant(np.full(STARS, 1 / STARS))  # goes to each worker only once
    loop = pool.loop(pull, name="gravity")

    acceleration, potential = loop(STARS, x, mass)
    for step in range(STEPS + 1):
        if step % 50 == 0:
            energy = (mass * ((v**2).sum(axis=1) + potential)).sum() / 2
            print(f"step {step}: energy {energy:.6f}")
        v += DT / 2 * acceleration
        x += DT * v
        acceleration, potential = loop(STARS, x, mass)
        v += DT / 2 * acceleration
    print(loop.stats)
