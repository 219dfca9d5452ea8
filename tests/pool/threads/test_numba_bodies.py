"""Numba functions as bodies, which threads enter without the interpreter."""

import ctypes
import functools
import operator
import sys
import threading
import time

import numpy as np
import pytest

import joulepace
from joulepace.pool.scheduling.techniques import TECHNIQUES

from support.processes import eventually
from support.programs import run_program

numba = pytest.importorskip("numba")
pytestmark = pytest.mark.slow


@pytest.fixture
def pool():
    with joulepace.Pool.threads(3) as pool:
        yield pool


@numba.njit
def count(start, stop, counts, step=1):
    counts[start:stop] += step


@pytest.mark.parametrize("schedule", [*TECHNIQUES, "auto", "sarsa"])
def test_every_schedule_computes_each_row_once_in_many_calls(pool, schedule):
    counts = np.zeros(300, np.int64)
    loop = pool.loop(count, schedule=schedule)
    for call in range(2000):
        loop(300, counts)
        if call % 500 == 0:
            # The threads fall asleep.
            time.sleep(0.003)
    assert (counts == 2000).all()


@pytest.mark.parametrize("schedule", TECHNIQUES)
def test_a_thread_takes_chunks_while_another_holds_the_gil(schedule):
    # These say that the call has begun, and that the GIL is held. Each chunk waits for the second.
    flags = np.zeros(2, np.int64)
    finished_while_held = []

    def hold_the_gil():
        while not flags[0]:
            time.sleep(0.001)
        interval_s = sys.getswitchinterval()
        sys.setswitchinterval(100)
        flags[1] = 1
        deadline_s = time.monotonic() + 20
        while 0 in done.tobytes() and time.monotonic() < deadline_s:
            pass
        finished_while_held.append(done.tobytes().count(1))
        sys.setswitchinterval(interval_s)

    done = np.zeros(64, np.uint8)
    holder = threading.Thread(target=hold_the_gil)
    holder.start()
    with joulepace.Pool.threads(2) as pool:
        pool.loop(wait_and_mark, schedule=schedule)(64, flags, done)
    holder.join()
    # The caller may stop for the GIL between two chunks, but never with a chunk in hand.
    assert finished_while_held == [64]


sched_yield = ctypes.CFUNCTYPE(ctypes.c_int)(("sched_yield", ctypes.CDLL(None)))


@numba.njit
def wait_and_mark(start, stop, flags, done):
    flags[0] = 1
    while not flags[1]:
        sched_yield()
    done[start:stop] = 1


def test_rows_of_any_kind_come_back_in_order(pool):
    @numba.njit
    def rows(start, stop, x, pair, weights):
        return x[start:stop] * pair[0], x[start:stop], [weights[0] + i for i in range(start, stop)]

    x = np.arange(200.0).reshape(100, 2)[:, ::-1]
    args = x, (2.0, "text"), numba.typed.List([5])
    references = sys.getrefcount(x)
    found = pool.loop(rows, schedule="af")(100, *args)
    assert all(map(np.array_equal, found, rows(0, 100, *args)))
    assert sys.getrefcount(x) == references


def test_keywords_defaults_and_new_types_are_followed(pool):
    loop = pool.loop(count, schedule="gss")
    whole, real = np.zeros(9, np.int32), np.zeros((9, 2))
    loop(9, whole)
    loop(9, step=0.5, counts=real)
    loop(9, whole, 2)
    assert (set(whole), set(real.flat)) == ({3}, {0.5})
    with pytest.raises(TypeError):
        loop(9, whole, stride=2)


def test_a_fixed_signature_converts_as_a_direct_call_does(pool):
    @numba.njit("f8(i4, i4, f8[:], f4)")
    def total(start, stop, x, scale):
        return x[start:stop].sum() * scale

    x = np.arange(1000.0)
    assert pool.loop(total, reduce=operator.add)(1000, x, 2) == 999_000
    with pytest.raises(TypeError, match="No matching definition"):
        pool.loop(total, reduce=operator.add)(1000, x.astype(int), 2)


def test_exceptions_are_those_of_a_direct_call(pool):
    @numba.njit
    def fails(start, stop, first_bad):
        if stop > first_bad:
            raise KeyError("index", max(start, first_bad))

    loop = pool.loop(fails, schedule="ss")
    for _ in range(50):
        with pytest.raises(KeyError) as failure:
            loop(1000, 700)
        assert failure.value.args == ("index", 700)
    assert failure.value.__notes__ == ["in a thread of the pool, on iterations [700, 701)"]
    assert loop(1000, 1000) is None
    with pytest.raises(numba.TypingError, match="nonsense"):
        pool.loop(numba.njit(lambda start, stop, x: x.nonsense))(4, np.zeros(4))


def test_an_exception_in_object_mode_comes_back(pool):
    @numba.njit
    def fails(start, stop):
        with numba.objmode():
            operator.truediv(1, start)

    with pytest.raises(ZeroDivisionError):
        pool.loop(fails, schedule="static")(3)


def test_a_cfunc_and_a_seed_work_and_threads_within_threads_are_refused(pool):
    @numba.cfunc("void(i8, i8, CPointer(f8))")
    def fill(start, stop, x):
        for i in range(start, stop):
            x[i] = i

    x = np.zeros(50)
    pool.loop(fill)(50, x)
    assert x.tolist() == list(range(50))
    draw = lambda start, stop, rng: rng.random(stop - start)  # noqa: E731
    assert np.array_equal(pool.loop(numba.njit(draw), seed=1)(99), pool.loop(draw, seed=1)(99))
    with pytest.raises(joulepace.InputError, match="parallel=True"):
        pool.loop(numba.njit(parallel=True)(draw))


def test_a_body_from_numbas_cache_is_entered_directly_too(tmp_path):
    kernels = """
    import numba
    @numba.njit(cache=True)
    def doubled(start, stop, x):
        return 2 * x[start:stop]
    """
    main = """
    import kernels, threading
    calls = []
    threading.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_name))
    with joulepace.Pool.threads(2) as pool:
        rows = pool.loop(kernels.doubled, schedule="static")(3, np.ones(3))
    print(rows, len(kernels.doubled.stats.cache_hits), "doubled" in calls)
    """
    assert run_program(tmp_path, main, kernels=kernels) == "[2. 2. 2.] 0 False\n"
    assert run_program(tmp_path, main, kernels=kernels) == "[2. 2. 2.] 1 False\n"


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::numba.NumbaPendingDeprecationWarning")
def test_plain_lists_further_arguments_and_partials_are_entered_directly(pool):
    @numba.njit
    def fill(start, stop, out, *terms):
        for i in range(start, stop):
            out[i] = i + len(terms)

    for terms in ((), (1, 2), (1, "a", 2.0)):
        out = [0] * 4
        pool.loop(fill, schedule="static")(4, out, *terms)
        assert out == [index + len(terms) for index in range(4)]
    flags, done = np.zeros(2, np.int64), np.zeros(3, np.uint8)
    # This could not run while the body held the GIL.
    threading.Timer(0.05, lambda: eventually(lambda: flags[0]) and flags.fill(1)).start()
    pool.loop(functools.partial(wait_and_mark, done=done), schedule="static")(3, flags)
    assert done.all()
