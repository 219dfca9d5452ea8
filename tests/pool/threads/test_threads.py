"""`Pool.threads` with bodies in Python: results, failures, and what a thread has to be given."""

import decimal
import gc
import itertools
import operator
import os
import pickle
import signal
import sys
import threading
import time

import numpy as np
import pytest

import joulepace
from joulepace.pool.scheduling.selectors import SELECTORS
from joulepace.pool.scheduling.techniques import TECHNIQUES

from support.processes import eventually
from support.programs import run_program

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def pool():
    with joulepace.Pool.threads(3) as pool:
        yield pool


def squares(start, stop, x, *, power=2):
    return x[start:stop] ** power


def thread_ids(start, stop):
    return [threading.get_ident()] * (stop - start)


@pytest.mark.parametrize("schedule", [*TECHNIQUES, *SELECTORS])
def test_every_schedule_computes_each_row_once(pool, schedule):
    def count(start, stop, counts):
        counts[start:stop] += 1
        return np.arange(start, stop)

    loop = pool.loop(count, schedule=schedule)
    for n in (1, 2, 5, 100, 4000, 4000, 4000):
        counts = np.zeros(n)
        assert loop(n, counts).tolist() == list(range(n))
        assert (counts == 1).all()
    assert loop.stats.calls == 7


def test_the_body_gets_the_callers_own_objects_in_each_thread(pool):
    lock = threading.Lock()
    seen = pool.loop(lambda a, b, given: [(given, threading.get_ident())], schedule="static")(
        3, lock
    )
    assert all(given is lock for given, _ in seen)
    assert len({thread for _, thread in seen}) == 3


def test_reductions_and_draws_have_the_bits_of_any_other_pool(pool):
    def results(pool):
        x = np.random.default_rng(0).random(10_000)
        total = pool.loop(lambda a, b: x[a:b].sum(), reduce=operator.add)(len(x))
        draws = pool.loop(lambda a, b, rng: rng.random(b - a), seed=3)(500)
        return total, draws.tolist(), pool.loop(squares)(9, pool.constant(x), power=3).tolist()

    with joulepace.Pool(1) as serial:
        assert results(pool) == results(serial)


def test_a_users_technique_and_selector_work(pool):
    class Sevens(joulepace.Technique):
        pieces = 2

        def start(self):
            self.timings = []

        def size(self, turn):
            return 7

        def record(self, timing):
            self.timings.append(timing)

    class Chooser(joulepace.Selector):
        def choose(self):
            return technique

        def learn(self, run):
            self.run = run

    technique, selector = Sevens(), Chooser()
    pool.loop(thread_ids, schedule=selector)(70)
    assert sorted(timing.start for timing in technique.timings) == list(range(0, 70, 7))
    assert {tuple(size for size, _ in timing.pieces) for timing in technique.timings} == {(3, 4)}
    assert (selector.run.chunks, selector.run.workers) == (10, 3)


@pytest.mark.parametrize("failing_turn", [0, 5])
def test_a_failing_technique_leaves_the_pool_usable(pool, failing_turn):
    class Failing(joulepace.Technique):
        def size(self, turn):
            return 1 // (turn.issued != failing_turn)

    with pytest.raises(ZeroDivisionError):
        pool.loop(thread_ids, schedule=Failing())(50)
    assert len(pool.loop(thread_ids, schedule="gss")(50)) == 50


def test_the_exception_is_the_one_that_a_serial_loop_meets_first(pool):
    def body(start, stop):
        time.sleep(0.05 if start == 1 else 0)
        return [{0: 0}[start]]

    loop = pool.loop(body, schedule="static")
    with pytest.raises(KeyError, match="1") as failure:
        loop(3)
    assert failure.value.__notes__ == ["in a thread of the pool, on iterations [1, 2)"]
    assert loop(1) == [0]


def test_the_callers_context_reaches_every_thread(pool):
    def settings(start, stop):
        return [(np.geterr()["divide"], decimal.getcontext().prec)]

    with np.errstate(divide="raise"), decimal.localcontext(prec=5):
        assert pool.loop(settings, schedule="static")(3) == [("raise", 5)] * 3


def test_state_that_threads_would_get_wrong_is_named(pool):
    local, scratch, generator = threading.local(), np.zeros(2), np.random.default_rng(0)
    local.scale = 2

    def uses_scratch(start, stop):
        scratch[:] = stop
        return [0] * (stop - start)

    bodies = {
        "uses `local`": lambda a, b: [getattr(local, "scale", 1)] * (b - a),
        "writes to `scratch`": uses_scratch,
        "random generator `generator`": lambda a, b: generator.random(b - a),
        "random generator `numpy.random`": lambda a, b: np.random.random(b - a),
    }
    for message, body in bodies.items():
        with pytest.warns(RuntimeWarning, match=message):
            pool.loop(body)(30)


def test_the_initializer_runs_in_every_thread():
    local = threading.local()
    with joulepace.Pool.threads(3, initializer=setattr, initargs=(local, "scale", 2)) as pool:
        assert pool.loop(lambda a, b: [local.scale], schedule="static")(3) == [2] * 3
        with pool.executor() as executor:
            assert executor.submit(lambda: local.scale).result() == 2
    calls = itertools.count()
    with pytest.raises(ZeroDivisionError):
        joulepace.Pool.threads(3, initializer=lambda: 1 / (next(calls) != 2))


def test_a_body_may_call_loops_and_several_threads_may_share_the_pool(pool):
    inner = pool.loop(np.arange, schedule="gss")
    outer = pool.loop(lambda a, b: [inner(i + 1).sum() for i in range(a, b)], schedule="static")
    with pool.executor() as executor:
        assert list(executor.map(outer, [4] * 20)) == [[0, 1, 3, 6]] * 20


def test_maps_progress_and_statistics(pool, tmp_path):
    assert pool.map(operator.add, "ab", "cd") == ["ac", "bd"]
    assert isinstance(pool.map(int, ["1", "x"], return_exceptions=True)[1], ValueError)
    reported = []
    loop = pool.loop(thread_ids, schedule="ss", progress=lambda done, n: reported.append(done))
    loop(5000)
    assert (reported[-1], reported) == (5000, sorted(set(reported)))
    assert loop.stats.chunks == 5000
    pool.save_stats(tmp_path / "stats.json")
    assert pickle.loads(pickle.dumps(pool.loop(squares)))(2, np.arange(2)).tolist() == [0, 1]


def test_what_a_thread_cannot_do_is_refused(pool):
    with pytest.raises(joulepace.InputError, match="a thread cannot be ended"):
        pool.loop(thread_ids, timeout_s=1)
    loop = pool.loop(thread_ids)
    pool.close()
    with pytest.raises(joulepace.JoulepaceError, match="the pool is closed"):
        loop(3)


def test_the_threads_end_with_a_pool_that_is_dropped():
    ids = set(joulepace.Pool.threads(3).loop(thread_ids, schedule="static")(3))
    gc.collect()
    eventually(
        lambda: ids & {thread.ident for thread in threading.enumerate()} == {threading.get_ident()}
    )


@pytest.mark.slow
@pytest.mark.parametrize("is_stuck", [False, True])
def test_ctrl_c_ends_a_call_and_the_pool_goes_on(pool, is_stuck):
    released = threading.Event()

    def body(start, stop):
        if start == 0:
            time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGINT)
        while start < 2 and not released.wait(60 if is_stuck else 0.001):
            pass

    with pytest.raises(KeyboardInterrupt) as interruption:
        pool.loop(body, schedule="static")(3)
    assert hasattr(interruption.value, "__notes__") == is_stuck
    assert len(set(pool.loop(thread_ids, schedule="static")(3))) == 3
    released.set()


@pytest.mark.slow
def test_the_gil_stays_as_it_was(tmp_path):
    main = """
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)
    with joulepace.Pool.threads(2) as threads, joulepace.Pool(2) as processes:
        for pool in threads, processes:
            joulepace.qtm.run(pool=pool, steps=2)
    import joulepace.cli.main, joulepace.pool.backends.cluster, joulepace.sim.loops.cluster
    print(has_gil(), said)
    if not has_gil():
        exec(compile("def body(a, b): return [0.123] * (b - a)", "", "exec"))
        assert sys._is_immortal(joulepace.Pool.threads(2).loop(body)(1)[0])
    """
    is_free_threaded = "t" in sys.abiflags
    assert run_program(tmp_path, main) == f"{not is_free_threaded} []\n"


@pytest.mark.slow
def test_auto_finds_out_soon_that_threads_slow_each_other_down(pool):
    def body(start, stop):
        is_alone = stop - start == 300
        end_s = time.thread_time() + (stop - start) * (1e-5 if is_alone else 1e-4)
        while time.thread_time() < end_s:
            pass

    loop = pool.loop(body)
    for _ in range(100):
        loop(300)
    assert loop.stats.techniques["serial"] > 50
