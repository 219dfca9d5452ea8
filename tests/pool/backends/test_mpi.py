"""`Pool.mpi` under a real `mpiexec`."""

import json
import sys

import numpy as np
import pytest

from support.processes import JOULEPACE, mpiexec, run
from support.programs import write_program

pytestmark = pytest.mark.slow

PROGRAM = """
import os, sys, time, numpy as np, joulepace
from mpi4py import MPI

def rank(start, stop):
    return [MPI.COMM_WORLD.rank] * (stop - start)

def lagging(start, stop):
    time.sleep(2.5 * (MPI.COMM_WORLD.rank == 1))
    return rank(start, stop)

with joulepace.Pool.mpi() as pool:
    assert set(pool.loop(rank, schedule="static")(9)) == {0, 1, 2}
    x, table = np.random.default_rng(0).random((200, 1000)), pool.constant(np.arange(200))
    for schedule in ("auto", "af", "ss"):
        loop = pool.loop(lambda a, b, x: (x[a:b], table[a:b]), schedule=schedule)
        for _ in range(5):
            assert all(map(np.array_equal, loop(200, x), (x, table)))
    try:
        pool.loop(lambda start, stop: {}[start] if start == 0 else [0], schedule="static")(3)
    except KeyError as error:
        print(*error.__notes__)
with joulepace.Pool.mpi(isolate=True) as pool:
    while set(pool.loop(rank, schedule="static")(8)) != {1, 2}:
        pass
    print(pool.loop(lagging, schedule="static")(2), pool.map(abs, [-1]))
"""


def test_loops_errors_stragglers_and_a_second_pool():
    done = mpiexec(3, sys.executable, "-c", PROGRAM)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == "in rank 1, on iterations [0, 1)\n[2, 2] [1]\n"


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("pool.loop(lambda a, b: os._exit(3))(1)", ""),
        ("raise KeyError('on rank 0')", "KeyError: 'on rank 0'"),
    ],
)
def test_a_dead_rank_or_a_failed_program_ends_the_job(statement, message):
    program = f"import os, joulepace\npool = joulepace.Pool.mpi(isolate=True)\n{statement}"
    done = mpiexec(2, sys.executable, "-c", program)
    assert done.returncode != 0
    assert message in done.stderr


@pytest.mark.parametrize("ranks", [1, 3])
def test_qtm_gives_the_serial_result(ranks, tmp_path):
    words = ["qtm", "--steps", 20, "--schedule", "awf-c", "--out"]
    run(*words, tmp_path / "serial.npz")
    done = mpiexec(ranks, *JOULEPACE, *words, tmp_path / "mpi.npz", "--mpi", "--json")
    assert list(json.loads(done.stdout)["loops"][0]["techniques"]) == [
        "awf-c" if ranks > 1 else "serial"
    ]
    serial, parallel = (np.load(tmp_path / name) for name in ("serial.npz", "mpi.npz"))
    assert all(np.array_equal(serial[name], parallel[name]) for name in serial)


def test_a_local_pool_within_a_rank_may_load_mpi(tmp_path):
    main = """
    import model
    with joulepace.Pool(1, isolate=True) as pool:
        print(pool.map(model.ranks, [0]))
    """
    model = "from mpi4py import MPI\ndef ranks(_): return MPI.COMM_WORLD.size"
    done = mpiexec(2, *write_program(tmp_path, main, model=model))
    # Each worker is a job of its own.
    assert (done.returncode, done.stdout.count("[1]")) == (0, 2), done.stderr


@pytest.mark.parametrize("call", ["comm.allreduce(1)", "total = 1 + MPI.COMM_WORLD.Barrier()"])
def test_a_collective_that_the_workers_will_never_join_is_explained(call, tmp_path):
    main = f"""
    from mpi4py import MPI
    comm = MPI.COMM_WORLD
    def main():
        with joulepace.Pool.mpi() as pool:
            pool.loop(np.arange)(3)
        time.sleep(comm.size * 2)
        print("still running", flush=True)
        {call}
    main()
    """
    done = mpiexec(2, *write_program(tmp_path, main))
    assert (done.returncode, done.stdout) == (1, "still running\n")
    assert "main.py:16 would wait for ever" in done.stderr
    assert "Pool.mpi(comm=MPI.COMM_WORLD)" in done.stderr
