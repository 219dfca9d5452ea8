"""An SPMD program that mixes a pool's loops with its own messages. Each rank checks its results."""

import dataclasses
import operator
import os
import sys
import time
import warnings

import numba
import numpy as np
import pytest
from mpi4py import MPI

import joulepace
from joulepace.pool.scheduling.selectors import SELECTORS
from joulepace.pool.scheduling.techniques import TECHNIQUES

comm = MPI.COMM_WORLD
warnings.simplefilter("error")


@dataclasses.dataclass
class Point:
    index: int


def forces(start, stop, x, softening=0.1):
    return np.tanh((x[None, :] - x[start:stop, None]) / softening).sum(axis=1)


def ranks(start, stop):
    return [comm.rank] * (stop - start)


def advance(start, stop, x):
    x[start:stop] += np.arange(start, stop)


def read_only_refused(array):
    """Fail as a Cython function does that only reads, but lacks `const`."""
    if not array.flags.writeable:
        raise ValueError("buffer source array is read-only")


def fails_late(start, stop):
    if stop > 50:
        raise KeyError(max(start, 50))
    return [0] * (stop - start)


def is_same_everywhere(value):
    return all(np.array_equal(value, other) for other in comm.allgather(value))


def steps(pool):
    """Keep a receive open that would take any of the pool's messages, if it could."""
    inbox = np.zeros(1)
    request = comm.Irecv(inbox, MPI.ANY_SOURCE, MPI.ANY_TAG)
    for schedule in (*TECHNIQUES, *SELECTORS):
        x = expected = np.linspace(-1, 1, 101)
        loop = pool.loop(forces, schedule=schedule)
        for _ in range(3):
            with pool.step():
                x = x + 1e-3 * loop(len(x), x, softening=0.2)
                assert comm.allreduce(x.sum()) == pytest.approx(comm.size * x.sum())
            expected = expected + 1e-3 * forces(0, len(x), expected, 0.2)
        assert np.array_equal(x, expected)
        assert is_same_everywhere((loop.stats.techniques, loop.stats.chunks))
    assert not request.Test()
    comm.Barrier()
    comm.Send(np.ones(1), (comm.rank + 1) % comm.size)
    request.Wait()
    assert inbox[0] == 1


def results(pool):
    assert set(pool.loop(ranks, schedule="static")(comm.size)) == set(range(comm.size))
    assert pool.loop(lambda a, b: sum(range(a, b)), reduce=operator.add)(1000) == 499500
    draws = pool.loop(lambda a, b, rng: rng.random(b - a), seed=7)(100)
    with joulepace.Pool(1) as serial:
        assert np.array_equal(draws, serial.loop(lambda a, b, rng: rng.random(b - a), seed=7)(100))
    unseeded = pool.loop(lambda a, b: [os.urandom(4).hex() for _ in range(a, b)])
    assert all(is_same_everywhere(unseeded(3)) for _ in range(30))
    assert pool.loop(lambda a, b: [Point(i) for i in range(a, b)], schedule="ss")(3)[2] == Point(2)
    assert pool.map(operator.truediv, [6, 8], [3, 2]) == [2, 4]
    assert isinstance(
        pool.map(operator.truediv, [1], [0], return_exceptions=True)[0], ZeroDivisionError
    )
    x = pool.shared(np.zeros(1000))
    for _ in range(3):
        assert pool.loop(advance, schedule="gss")(1000, x) is None
    assert np.array_equal(x, 3 * np.arange(1000))
    typed = numba.njit("f8[:](i8, i8, f8[:])")(lambda a, b, x: x[a:b] + 1)
    assert pool.loop(typed, schedule="static")(4, np.zeros(4)).tolist() == [1] * 4
    reported = []
    pool.loop(ranks, progress=lambda done, n: reported.append(done))(50)
    assert reported[-1] == 50


def mistakes(pool):
    with pytest.raises(KeyError, match="50") as failure:
        pool.loop(fails_late, schedule="fac2")(100)
    assert "in rank" in failure.value.__notes__[-1]
    with pytest.raises(
        joulepace.InputError, match=r"rank 0 calls ranks\(5\), and rank 1 calls ranks\(6\)"
    ):
        pool.loop(ranks)(5 + comm.rank)
    with pytest.raises(ValueError, match="read-only"):
        pool.loop(advance)(10, np.zeros(10))
    with pytest.warns(RuntimeWarning, match="different values of `x`"):
        pool.loop(forces)(10, np.full(10, float(comm.rank)))
    with pytest.warns(RuntimeWarning, match="different values of `the map's items`"):
        pool.map(str.upper, [f"file {comm.rank}"] * 4)
    pool.loop(lambda a, b, rank: [rank] * (b - a))(4, comm.rank)
    one = pool.loop(lambda a, b: [1] * (b - a))
    other = pool.loop(lambda a, b: [2] * (b - a))
    with pytest.raises(joulepace.InputError, match="another of that name"):
        (other if comm.rank else one)(4)
    moved = pool.shared(np.zeros(4))
    with pytest.raises(ValueError, match="read-only"):
        pool.loop(lambda a, b, v: advance(a, b, moved) or read_only_refused(v), schedule="static")(
            4, np.zeros(4)
        )
    assert moved.tolist() == [0, 1, 2, 3]
    lost = np.zeros(10)
    with pytest.warns(RuntimeWarning, match="changes `lost`"):
        pool.loop(lambda a, b: lost[a:b].fill(1))(10)
    counts = pool.shared(np.zeros(1))
    with pytest.raises(joulepace.InputError, match="the same element"):
        pool.loop(lambda a, b: counts.fill(a + 1), schedule="static")(10)
    with pytest.raises(joulepace.InputError, match="wf has 9 weights"):
        pool.loop(ranks, schedule="wf weights=1,1,1,1,1,1,1,1,1")(10)
    with pytest.raises(joulepace.InputError, match="no executor"):
        pool.executor()
    assert len(pool.loop(ranks)(7)) == 7


def a_slow_rank_gets_less(pool):
    def lagging(start, stop):
        time.sleep((0.2 if comm.rank == 1 else 0.001) * (stop - start))
        return ranks(start, stop)

    assert pool.loop(lagging, schedule="ss")(60).count(1) < 60 / comm.size / 2


def a_rank_that_leaves_is_an_error():
    with joulepace.Pool.mpi(comm=comm) as pool:
        if comm.rank != 1:
            with pytest.raises(joulepace.WorkerError, match="another rank has closed its pool"):
                pool.loop(ranks)(5)


assert comm.size > 1
with joulepace.Pool.mpi(comm=comm) as pool:
    for part in (steps, results, mistakes, a_slow_rank_gets_less):
        part(pool)
    assert np.array_equal(joulepace.qtm.run(pool=pool, steps=5).x, joulepace.qtm.run(steps=5).x)
a_rank_that_leaves_is_an_error()
half = comm.Split(comm.rank % 2)
with joulepace.Pool.mpi(comm=half, isolate=True) as pool:
    assert {rank % 2 for rank in pool.loop(ranks)(20)} == {comm.rank % 2}
if comm.allreduce(1) == comm.size and comm.rank == 0:
    print(comm.size, "ranks of", MPI.get_vendor()[0], file=sys.stdout)
