"""Local workers that lag, freeze and die, and callers that compute beside them."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from subprocess import PIPE

import numpy as np
import pytest
import threadpoolctl

import joulepace
from joulepace.pool.backends import processes
from joulepace.worker.process import THREAD_VARIABLES

from support.processes import children_of, command_lines, eventually, is_alive

pytestmark = pytest.mark.slow


@pytest.fixture
def pool():
    with joulepace.Pool(workers=2) as pool:
        yield pool


def test_workers_counts_the_caller(pool):
    loop = pool.loop(lambda start, stop: [os.getpid()] * (stop - start), schedule="static")
    pids = {pid for _ in range(20) for pid in loop(10)}
    assert (len(pids), os.getpid() in pids) == (2, True)


def test_the_caller_computes_with_one_blas_thread_and_gets_its_threads_back(pool, monkeypatch):
    def threads(*_):
        return [max(each["num_threads"] for each in threadpoolctl.threadpool_info())]

    for name in THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    with threadpoolctl.threadpool_limits(2):
        assert pool.loop(threads, schedule="static")(2)[1] == 1
        assert threads() == [2]


def test_with_a_timeout_the_caller_never_computes(pool):
    loop = pool.loop(lambda a, b: [os.getpid()] * (b - a), schedule="static", timeout_s=60)
    assert len(set(loop(10)) - {os.getpid()}) == 2


@pytest.mark.parametrize("workers", [1, 2])
def test_a_timeout_names_what_was_running_and_leaves_the_pool_usable(workers):
    def body(start, stop, sleep_s):
        time.sleep(sleep_s * (start <= 3 < stop))
        return np.arange(start, stop)

    with joulepace.Pool(workers) as pool:
        with pytest.raises(TimeoutError, match=r"over 2.5 s, and iterations \[3, 4\)") as raised:
            pool.loop(body, schedule="ss", max_chunk=1, timeout_s=2.5)(4, 1000)
        assert isinstance(raised.value, joulepace.WorkerError)
        assert pool.loop(body)(4, 0).tolist() == [0, 1, 2, 3]


def test_a_straggler_is_overtaken_by_a_spare_and_ended(pool, tmp_path):
    def body(start, stop):
        if start == 0 and not (tmp_path / "pid").exists():
            (tmp_path / "pid").write_text(str(os.getpid()))
            time.sleep(1000)
        return np.arange(start, stop)

    assert pool.loop(body, schedule="static")(10).tolist() == list(range(10))
    assert not is_alive(int((tmp_path / "pid").read_text()))


def test_the_only_worker_is_replaced_when_it_freezes(monkeypatch, tmp_path):
    def body(start, stop):
        if not (tmp_path / "froze").exists():
            (tmp_path / "froze").touch()
            os.kill(os.getpid(), signal.SIGSTOP)
        return np.arange(start, stop)

    monkeypatch.setattr(processes, "MAX_STOPPED_S", 0.2)
    with joulepace.Pool(1, isolate=True) as pool:
        assert pool.loop(body)(3).tolist() == [0, 1, 2]


def test_a_chunk_that_kills_its_worker_never_reaches_the_caller(pool):
    caller = os.getpid()

    def body(start, stop):
        assert start or os.getpid() != caller
        return np.arange(start, stop) if start else os._exit(1)

    with pytest.raises(joulepace.WorkerError, match=r"3 workers died on iterations \[0, 5\)"):
        pool.loop(body, schedule="static")(10)


def test_an_exception_in_the_callers_chunk_waits_for_nobody(pool):
    def body(start, stop):
        return time.sleep(1000) if start == 0 else {}["missing"]

    with pytest.raises(KeyError) as raised:
        pool.loop(body, schedule="static")(10)
    assert raised.value.__notes__ == ["in the caller, on iterations [5, 10)"]
    assert pool.map(abs, [-1, -2]) == [1, 2]


@pytest.mark.filterwarnings("ignore:the loop body gives other rows")
def test_workers_are_served_while_the_caller_is_deep_in_an_iteration(pool, tmp_path):
    caller = os.getpid()

    def body(start, stop):
        (tmp_path / str(start)).touch()
        deadline_s = time.monotonic() + 30
        while os.getpid() == caller and not (tmp_path / "19").exists():
            assert time.monotonic() < deadline_s
        return [os.getpid() == caller]

    assert sum(pool.loop(body, schedule="ss")(20)) == 1


@pytest.mark.parametrize("how", ["loop", "map"])
def test_costly_items_after_many_cheap_ones_are_shared_out(how):
    def cost(index):
        time.sleep(0.005 * (index >= 10_000))
        return os.getpid()

    with joulepace.Pool(workers=4) as pool:
        loop = pool.loop(lambda start, stop: [cost(index) for index in range(start, stop)])
        pids = (loop(10_100) if how == "loop" else pool.map(cost, range(10_100)))[10_000:]
    assert max(map(pids.count, pids)) <= 60


def test_a_forked_child_is_told_off_and_leaves_the_workers_alone(pool):
    if not (child := os.fork()):
        try:
            pool.map(abs, [1])
        except joulepace.JoulepaceError as error:
            pool.close()
            with joulepace.Pool(2) as own:
                os._exit(0 if "after a fork" in str(error) and own.map(abs, [-1]) == [1] else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert pool.map(abs, [-1, -2]) == [1, 2]


def test_a_loop_within_a_body_runs_there(pool):
    inner = pool.loop(lambda start, stop: np.arange(start, stop))
    outer = pool.loop(lambda a, b: [inner(n).sum() for n in range(a, b)], schedule="static")
    assert outer(6) == [0, 0, 1, 3, 6, 10]


def test_an_idle_pool_sleeps(pool):
    def switches():
        lines = Path(f"/proc/{worker}/status").read_text().splitlines()
        return [line for line in lines if line.startswith("State") or "ctxt_switches" in line]

    worker = pool.loop(lambda start, stop: [os.getpid()], schedule="static")(2)[0]
    eventually(lambda: "sleeping" in switches()[0])
    before = switches()
    time.sleep(0.3)
    assert switches() == before


FORKING = """
import os, sys, time, joulepace
pool = joulepace.Pool(1, isolate=True)
print(pool.map(lambda _: os.getpid(), [0])[0], flush=True)
if not os.fork():
    sys.stdin.read()
os._exit(0)
"""


def test_workers_do_not_live_on_through_a_forked_child():
    with subprocess.Popen([sys.executable, "-c", FORKING], stdin=PIPE, stdout=PIPE) as parent:
        worker = int(parent.stdout.readline())
        eventually(lambda: not is_alive(worker))


BIG = """
import pathlib, time, numpy as np, joulepace
def body(start, stop, x):
    pathlib.Path(f"started-{start}").touch()
    time.sleep(150)
joulepace.Pool(workers=3).loop(body, schedule="static")(3, np.ones(2_000_000))
"""


def test_shared_memory_has_no_name_and_so_goes_with_sigkill(launcher, tmp_path):
    parent = launcher.spawn(sys.executable, "-c", BIG)
    eventually(lambda: len(list(tmp_path.glob("started-*"))) == 3)
    pids = children_of(parent.pid)
    maps = [line for pid in pids for line in Path(f"/proc/{pid}/maps").read_text().splitlines()]
    shared = [line for line in maps if "joulepace" in line.split()[-2] or line.split()[1] == "rw-s"]
    assert len(shared) == 4
    assert all(line.endswith("/memfd:joulepace (deleted)") for line in shared)
    parent.kill()
    eventually(lambda: not any(map(is_alive, pids)))


def test_quick_interrupts_leave_no_process_behind():
    def interrupt(number, frame):
        raise KeyboardInterrupt

    before, rng = set(children_of(os.getpid())), np.random.default_rng(0)
    usual = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with joulepace.Pool(workers=3) as pool:
            loop = pool.loop(lambda start, stop: [time.sleep(10)], schedule="static")
            for _ in range(40):
                arguments = threading.main_thread().ident, signal.SIGUSR1
                timer = threading.Timer(rng.uniform(0, 0.004), signal.pthread_kill, arguments)
                with contextlib.suppress(KeyboardInterrupt):
                    timer.start()
                    loop(3)
                timer.join()
    finally:
        signal.signal(signal.SIGUSR1, usual)
    left = set(children_of(os.getpid())) - before
    eventually(lambda: not command_lines(left), 5, what=f"the end of {command_lines(left)}")


def test_under_a_quota_no_worker_is_added_and_none_spins(monkeypatch):
    for module in ("pool", "backends.processes"):
        monkeypatch.setattr(f"joulepace.pool.{module}.usable_cpus", lambda: 1)
    assert joulepace.Pool().map(lambda _: os.getpid(), range(4)) == [os.getpid()] * 4
    with joulepace.Pool(2) as pool:
        (words,) = pool.map(lambda _: sys.orig_argv, [0])
    # A worker's last argument says whether it spins.
    assert words[-1] == "0"
