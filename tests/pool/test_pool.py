"""`Pool` with real worker processes. Bodies are local functions, as from a script or a notebook."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import joulepace
from joulepace.pool.scheduling.selectors import SELECTORS
from joulepace.pool.scheduling.techniques import TECHNIQUES, THESIS_TECHNIQUES

from support.processes import children_of, eventually, is_alive


@pytest.fixture(scope="module")
def workers():
    with joulepace.Pool(workers=3, isolate=True) as pool:
        yield pool


@pytest.fixture(scope="module")
def with_caller():
    with joulepace.Pool(workers=2) as pool:
        yield pool


@pytest.fixture(scope="module")
def serial():
    return joulepace.Pool(workers=1)


@pytest.fixture(params=["serial", "with_caller", "workers"])
def pool(request):
    return request.getfixturevalue(request.param)


def still_works(pool):
    return pool.loop(lambda start, stop: np.arange(start, stop))(9).tolist() == list(range(9))


@pytest.mark.parametrize("schedule", [*TECHNIQUES, *SELECTORS, "AWF-B"])
def test_rows_come_back_in_order(pool, schedule):
    loop = pool.loop(lambda start, stop, x, shift: x[start:stop] + shift, schedule=schedule)
    for n in (1, 2, 3, 100, 1001):
        x = np.arange(2 * n, dtype=np.float32).reshape(n, 2)
        result = loop(n, x, n)
        assert result.dtype == np.float32
        assert np.array_equal(result, x + n)
    assert loop.stats.calls == 5


def test_tuples_lists_masks_and_nothing(pool):
    loop = pool.loop(
        lambda start, stop: (np.arange(start, stop), [str(i) for i in range(start, stop)])
    )
    numbers, words = loop(np.int64(5))
    assert (numbers.tolist(), words) == ([0, 1, 2, 3, 4], list("01234"))
    assert len(loop(0)) == 0
    masked = pool.loop(lambda start, stop: np.ma.masked_equal(np.arange(start, stop), 3))(5)
    assert masked.tolist() == [0, 1, 2, None, 4]


def test_map(pool):
    assert pool.map(np.square, range(10)) == [n * n for n in range(10)]
    assert pool.map(lambda word: (word, None), iter("ab")) == [("a", None), ("b", None)]
    assert pool.map(len, []) == []
    rows = pool.map(np.zeros, [2, 3])
    rows[0] += 1
    assert [row.tolist() for row in rows] == [[1, 1], [0, 0, 0]]


@pytest.mark.filterwarnings("ignore:the loop body gives other rows")
def test_every_worker_computes_with_one_blas_thread(workers):
    def body(start, stop):
        return [(os.getpid(), os.environ["OPENBLAS_NUM_THREADS"])] * (stop - start)

    pids, threads = zip(*workers.loop(body, schedule="static")(3), strict=True)
    assert len(set(pids) - {os.getpid()}) == 3
    assert set(threads) == {os.environ.get("OPENBLAS_NUM_THREADS", "1")}


@pytest.mark.parametrize("isolate", [False, True])
def test_one_worker_is_the_caller_unless_isolated(isolate):
    with joulepace.Pool(workers=1, isolate=isolate) as pool:
        assert (pool.map(lambda _: os.getpid(), [0]) == [os.getpid()]) is not isolate


def test_each_loop_has_its_own_learner_and_stats(workers):
    first, second = (
        workers.loop(lambda a, b: np.arange(a, b), name=name, schedule="sarsa") for name in "xy"
    )
    for _ in range(49):
        first(30)
    second(30)
    assert first.stats.techniques == dict.fromkeys(THESIS_TECHNIQUES, 7)
    assert (second.stats.name, second.stats.techniques, second.stats.chunks) == (
        "y",
        {"static": 1},
        3,
    )


def test_chunk_limits_hold_for_every_call_of_the_body(pool):
    loop = pool.loop(lambda a, b: [b - a] * (b - a), schedule="af", min_chunk=4, max_chunk=10)
    sizes = loop(203)
    assert max(sizes) <= 10
    assert min(sizes[:-3]) >= 4


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.zeros(8),
        lambda: np.zeros(16)[::2],
        lambda: [np.zeros(8)],
        lambda: {0: np.zeros(8)},
    ],
)
def test_arguments_are_read_only_inside_and_untouched_outside(pool, make):
    def body(start, stop, x):
        (x if isinstance(x, np.ndarray) else x[0])[start:stop] = 1

    x = make()
    with pytest.raises(ValueError, match="read-only"):
        pool.loop(body)(8, x)
    x[0] += 2
    assert np.max(x[0]) == 2


@pytest.mark.filterwarnings("ignore:the body changes `buffer`")
def test_a_result_belongs_to_the_caller(pool):
    buffer = np.zeros(100)

    def body(start, stop, value):
        buffer[: stop - start] = np.arange(start, stop) + value
        return buffer[: stop - start]

    loop = pool.loop(body, schedule="af")
    first = loop(100, 0)
    loop(100, 5)
    first += 1
    assert first.tolist() == list(range(1, 101))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda start, stop: np.zeros(stop - start + 1), r"returned \d+ rows for \[\d+, \d+\)"),
        (lambda start, stop: [0] * (stop - start) if start else None, "a list and nothing"),
        (lambda start, stop: np.float64(1), "returned a value of type float64"),
        (lambda start, stop: np.zeros((stop - start, start + 1)), "one form for every range"),
    ],
)
def test_wrong_rows_are_explained(pool, body, message):
    with pytest.raises(joulepace.InputError, match=message):
        pool.loop(body, max_chunk=3)(9)


def test_an_exception_keeps_its_type_traceback_and_range_and_waits_for_nobody(workers):
    def body(start, stop):
        if start <= 7 < stop:
            raise KeyError("seven")
        time.sleep(1000)

    with pytest.raises(KeyError, match="seven") as raised:
        workers.loop(body, schedule="static")(9)
    assert raised.value.__notes__ == ["in a worker, on iterations [6, 9)"]
    assert 'raise KeyError("seven")' in str(raised.value.__cause__)
    assert still_works(workers)


def test_what_cannot_travel_is_explained(workers):
    class AwkwardError(Exception):
        def __init__(self, first, second):
            super().__init__(first + second)

    def awkward(start, stop):
        raise AwkwardError("a", "b")

    with pytest.raises(AwkwardError, match="ab"):
        workers.loop(awkward)(1)
    with pytest.raises(joulepace.WorkerError, match="SystemExit: 3"):
        workers.loop(lambda start, stop: sys.exit(3))(1)
    with pytest.raises(joulepace.InputError, match="cannot be sent to workers"):
        workers.loop(lambda start, stop, lock: [0])(1, threading.Lock())
    assert still_works(workers)


def test_a_dead_workers_chunk_runs_again(workers, tmp_path):
    def body(start, stop):
        if start <= 7 < stop and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return np.arange(start, stop)

    assert workers.loop(body, schedule="gss")(50).tolist() == list(range(50))
    assert (tmp_path / "died").exists()


def test_a_worker_killed_between_loops_is_replaced(workers):
    os.kill(workers.map(lambda _: os.getpid(), [0])[0], signal.SIGKILL)
    assert still_works(workers)


def test_a_chunk_that_always_kills_is_named(workers):
    def body(start, stop):
        return os._exit(4) if start <= 7 < stop else np.arange(start, stop)

    with pytest.raises(joulepace.WorkerError, match=r"\[6, 9\), the last with exit status 4"):
        workers.loop(body, schedule="static")(9)
    assert still_works(workers)


@pytest.mark.filterwarnings("ignore:the body changes `buffer`")
def test_rows_in_a_list_are_copies_too(pool):
    buffer = np.zeros((4, 1))

    def body(start, stop):
        buffer[:] = start
        return list(buffer[: stop - start])

    assert np.ravel(pool.loop(body, min_chunk=4, max_chunk=4)(8)).tolist() == [0] * 4 + [4] * 4


def test_a_mapped_function_may_change_its_item(pool):
    assert pool.map(lambda row: np.multiply(row, 2, out=row), [np.ones(1)]) == [2]


def test_workers_follow_the_callers_folder_path_and_float_errors(pool, tmp_path, monkeypatch):
    (tmp_path / "late_module.py").write_text("VALUE = 5")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert pool.map(os.path.exists, ["late_module.py"]) == [True]
    assert pool.map(lambda name: __import__(name).VALUE, ["late_module"]) == [5]
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        pool.map(np.log, [0.0])


@pytest.mark.parametrize("action", ["raise", "ignore"])
def test_settings_that_change_after_many_brief_calls_count_at_once(with_caller, action):
    loop = with_caller.loop(lambda start, stop, x: 1 / x[start:stop], schedule="static")
    with np.errstate(divide="ignore" if action == "raise" else "raise"):
        for _ in range(200):
            loop(2, np.ones(2))
    with np.errstate(divide=action), contextlib.ExitStack() as stack:
        if action == "raise":
            stack.enter_context(pytest.raises(FloatingPointError))
        assert loop(2, np.array([0.0, 1.0])).tolist() == [np.inf, 1]


def test_a_body_may_be_a_method_of_what_holds_the_pool(pool):
    class Model:
        def __init__(self):
            self.table = np.rec.fromarrays([np.arange(5)], names="a")
            self.loop = pool.loop(self.body)

        def body(self, start, stop):
            return self.table.a[start:stop]

    assert Model().loop(5).tolist() == [0, 1, 2, 3, 4]


def test_large_arrays_travel_whole(workers):
    x = np.random.default_rng(0).random((3000, 100)).T
    assert np.array_equal(workers.loop(lambda start, stop, x: x[start:stop])(100, x), x)


@pytest.mark.slow
def test_the_pool_survives_ctrl_c_at_any_moment():
    def interrupt(number, frame):
        raise KeyboardInterrupt

    def keep_calling():
        signal.setitimer(signal.ITIMER_VIRTUAL, rng.uniform(0.001, 0.02))
        for _ in range(5000):
            loop(4, *arrays)

    rng, arrays = np.random.default_rng(0), list(np.ones((20, 9000)))
    usual = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        with joulepace.Pool(workers=2) as pool:
            loop = pool.loop(lambda start, stop, *arrays: np.arange(start, stop), schedule="gss")
            for _ in range(8):
                with pytest.raises(KeyboardInterrupt):
                    keep_calling()
                assert still_works(pool)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, usual)


def test_threads_can_share_a_pool(workers):
    loop = workers.loop(lambda start, stop, value: [value] * (stop - start))
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda n: loop(20, n), range(12))) == [[n] * 20 for n in range(12)]


def test_it_needs_no_memfd_create_which_conda_forges_python_lacks(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    # An argument of this size goes through a memory file of its own.
    large = np.arange(1_000_000.0)
    with joulepace.Pool(2) as pool:
        loop = pool.loop(lambda start, stop, x: x[start:stop], schedule="static")
        assert np.array_equal(loop(len(large), large), large)


def test_closing_ends_the_workers():
    with joulepace.Pool(workers=2, isolate=True) as pool:
        loop = pool.loop(lambda start, stop: [os.getpid()], schedule="static")
        pids = loop(2)
    assert not any(map(is_alive, pids))
    with pytest.raises(joulepace.JoulepaceError, match="closed"):
        loop(2)


def test_a_worker_that_cannot_start_is_an_error_and_no_hang(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    with pytest.raises(joulepace.WorkerError, match="failed to start, with exit status 1"):
        joulepace.Pool(workers=2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda pool: joulepace.Pool(workers=0), "workers: 0 is not valid"),
        (lambda pool: pool.loop(len, schedule="awfb"), 'did you mean "awf-b"'),
        (lambda pool: pool.loop(len, min_chunk=5, max_chunk=4), "must not be below"),
        (lambda pool: pool.loop(3), "must be a function"),
        (lambda pool: pool.loop(len)(-1), "n: -1 is not valid"),
        (lambda pool: pool.loop(len)(2**63), r"it must be a whole number, from 0 to 2\*\*62"),
        (lambda pool: pool.loop(len)(np.zeros(3)), "it must be a whole number"),
    ],
)
def test_bad_arguments(workers, call, message):
    with pytest.raises(joulepace.InputError, match=message):
        call(workers)


STUCK = """
import ctypes, pathlib, signal, joulepace
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's & leaves it ignored.
def body(start, stop):
    pathlib.Path(f"started-{start}").touch()
    ctypes.PyDLL(None).sleep(150)  # Holds the GIL.
with joulepace.Pool(workers=2, isolate=True) as pool:
    pool.loop(body, schedule="static")(2)
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_busy_workers_end_with_their_parent(launcher, tmp_path, number):
    parent = launcher.spawn(sys.executable, "-c", STUCK)
    eventually(lambda: len(list(tmp_path.glob("started-*"))) == 2)
    pids = children_of(parent.pid)
    assert len(pids) == 2
    parent.send_signal(number)
    parent.wait(20)
    eventually(lambda: not any(map(is_alive, pids)))


@pytest.mark.slow
def test_a_script_with_its_own_module_no_guard_and_no_close(tmp_path):
    (tmp_path / "helper.py").write_text("def double(x):\n    print('seen', x)\n    return 2 * x\n")
    (tmp_path / "script.py").write_text(
        "import helper, joulepace\nprint(joulepace.Pool(2).map(helper.double, [4]))\n"
    )
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "seen 4\n[8]\n", "")
