"""A real agent's workers and a real pool, under orders that a test changes on their way."""

import contextlib
import dataclasses
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import joulepace
from joulepace.wire.agent_messages import Goodbye, Hello, Orders, Report
from joulepace.wire.pool_messages import Borrow, Lent, Loan
from joulepace.wire.power_limit import PowerLimit

from support.orders import StandInController
from support.processes import (
    JOULEPACE,
    SHORT_TIMEOUTS,
    WORKERS,
    children_of,
    eventually,
    is_alive,
)

pytestmark = pytest.mark.slow


class Lender(StandInController):
    """Stands in for a controller that lends each node's `workers` to one program."""

    def __init__(self, address):
        self.workers = {}
        self.fields = {}
        self.reports = {}
        self._names = {}
        self._borrow = None
        super().__init__(address, (Hello, Report, Goodbye, Borrow))

    def answer(self, envelope):
        message = envelope.message
        if isinstance(message, Borrow):
            self._borrow = message if message.offer else None
            total = sum(self.workers.values())
            return Lent(total, total, "127.0.0.1", timeouts=SHORT_TIMEOUTS)
        if isinstance(message, Hello):
            self._names[envelope.route] = message.name
        name, borrow, loans = self._names[envelope.route], self._borrow, ()
        if isinstance(message, Report):
            self.reports[name] = message
        if borrow and self.workers[name]:
            loans = (Loan(borrow.offer.for_node(name), self.workers[name], borrow.dismissed),)
        return dataclasses.replace(Orders(None, 0.1, loans, SHORT_TIMEOUTS), **self.fields)


@pytest.fixture
def lender(launcher):
    with contextlib.closing(Lender(launcher.address)) as lender:
        yield lender


@pytest.fixture
def connect(launcher, lender):
    """Start agents with so many workers, and return them with a pool."""
    with contextlib.ExitStack() as stack:

        def connect(**workers):
            lender.workers = workers
            agents = [launcher.agent(name, *WORKERS, count) for name, count in workers.items()]
            eventually(lambda: lender.reports.keys() == workers.keys())
            return agents, stack.enter_context(
                joulepace.Pool.connect(launcher.address, isolate=True)
            )

        yield connect


def pids_of(pool, count):
    loop = pool.loop(lambda start, stop: [os.getpid()] * (stop - start), schedule="static")
    return eventually(lambda: pids if len(pids := set(loop(64))) == count else None)


def priority_of(pid):
    return os.sched_getscheduler(pid), os.getpriority(os.PRIO_PROCESS, pid)


def is_stopped(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"


IDLE = (os.SCHED_IDLE, 19)


def test_workers_with_their_threads_and_children_go_idle_and_come_back(connect, lender):
    def start_others(start, stop):
        import subprocess

        thread = threading.Thread(target=time.sleep, args=[600], daemon=True)
        thread.start()
        return [(thread.native_id, subprocess.Popen(["sleep", "600"]).pid)]

    [agent], pool = connect(a=2)
    others = np.ravel(pool.loop(start_others)(1)).tolist()
    tasks = [*children_of(agent.pid), *others]
    lender.fields = {"batch": "idle"}
    eventually(lambda: {priority_of(task) for task in tasks} == {IDLE})
    assert priority_of(agent.pid) == priority_of(0)
    assert lender.reports["a"].workers_alive == 2
    lender.fields = {}
    eventually(lambda: {priority_of(pid) for pid in pids_of(pool, 2)} == {priority_of(0)})


def test_workers_are_replaced_if_their_priority_cannot_be_raised(launcher, lender, tmp_path):
    if os.geteuid() == 0 and not shutil.which("setpriv"):
        pytest.skip("needs setpriv")
    without = ["setpriv", "--bounding-set=-sys_nice"] if os.geteuid() == 0 else []
    lender.workers, lender.fields = {"a": 2}, {"batch": "idle"}
    options = ["--controller", launcher.address, "--name", "a", "--state-dir", tmp_path / "a"]
    agent = launcher.spawn(
        *without, *JOULEPACE, "agent", *options, "--mock", "odroid-xu3", *WORKERS, 2
    )
    with joulepace.Pool.connect(launcher.address, isolate=True) as pool:
        old = pids_of(pool, 2)
        assert {priority_of(pid) for pid in old} == {IDLE}
        lender.fields = {}
        eventually(lambda: old.isdisjoint(pids_of(pool, 2)))
        assert {priority_of(pid) for pid in pids_of(pool, 2)} == {priority_of(0)}
    assert "so it replaces them" in agent.output()


@pytest.mark.parametrize("fields", [{"batch": "paused"}, {"limit": PowerLimit("site", 0.1)}])
def test_a_pause_beyond_the_silence_loses_no_task(connect, lender, tmp_path, fields):
    def task():
        with (tmp_path / "runs").open("a") as file:
            file.write(f"{os.getpid()}\n")
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        return os.getpid()

    # The only worker has no relay at first, and so has to answer the heartbeats itself.
    _, pool = connect(a=1)
    with pool.executor() as executor:
        for _ in range(2):
            future = executor.submit(task)
            pid = int(
                eventually(lambda: (tmp_path / "runs").exists() and (tmp_path / "runs").read_text())
            )
            lender.fields = fields
            if "limit" in fields or not pid_has_link(pid):
                eventually(lambda pid=pid: is_stopped(pid))
            time.sleep(1.5 * SHORT_TIMEOUTS.silence_s)
            (tmp_path / "go").touch()
            lender.fields = {"batch": "idle", "lifts_limit": True}
            assert (future.result(60), (tmp_path / "runs").read_text()) == (pid, f"{pid}\n")
            for name in ("runs", "go"):
                (tmp_path / name).unlink()


def pid_has_link(pid):
    return any("ZMQ" in path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/comm"))


def test_workers_that_start_paused_join_and_die_with_their_agent(connect, lender):
    lender.fields = {"batch": "paused"}
    [agent], _ = connect(a=2)
    children = children_of(agent.pid)
    eventually(lambda: sorted(map(is_stopped, children)) == [False, True, True])
    eventually(lambda: lender.reports["a"].batch_cores == 0)
    agent.kill()
    eventually(lambda: not any(map(is_alive, children)))


def test_a_pause_ends_with_the_controller(connect, lender):
    _, pool = connect(a=2)
    pids = pids_of(pool, 2)
    lender.fields = {"batch": "paused"}
    eventually(lambda: all(map(is_stopped, pids)))
    lender.close()
    eventually(lambda: not any(map(is_stopped, pids)))
    assert {priority_of(pid) for pid in pids} == {IDLE}


@pytest.mark.parametrize(
    ("width", "left", "batch"), [(1, 0, "normal"), (2, 0, "paused"), (2, 1, "idle")]
)
@pytest.mark.parametrize("is_shared", [True, False])
def test_recalled_workers_finish_their_chunks_and_none_runs_twice(
    connect, lender, tmp_path, width, left, batch, is_shared
):
    def body(start, stop, counts):
        with (tmp_path / "log").open("a") as file:
            file.write(f"{start}\n")
        (tmp_path / f"in-{os.getpid()}").touch()
        deadline_s = time.monotonic() + 60
        while not (tmp_path / "go").exists() and time.monotonic() < deadline_s:
            time.sleep(0.01)
        time.sleep(0.01)
        if counts is not None:
            counts[start:stop] += 1

    lender.fields = {"batch": "normal" if batch == "normal" else "idle"}
    _, pool = connect(a=width, b=1)
    pids_of(pool, width + 1)
    counts = pool.shared(np.zeros(60, int)) if is_shared else None
    loop = pool.loop(body, schedule="ss", max_chunk=1)
    if not is_shared:
        # From its first result on, the pool knows that this body has effects, and repeats no chunk.
        (tmp_path / "go").touch()
        loop(1, None)
        for path in (tmp_path / "go", tmp_path / "log", *tmp_path.glob("in-*")):
            path.unlink()
    with ThreadPoolExecutor(1) as threads:
        call = threads.submit(loop, 60, counts)
        eventually(lambda: len(list(tmp_path.glob("in-*"))) == width + 1)
        lender.workers, lender.fields = {"a": left, "b": 1}, {"batch": batch}
        time.sleep(1)
        assert lender.reports["a"].workers_alive == width
        (tmp_path / "go").touch()
        eventually(lambda: lender.reports["a"].workers_alive == left, 40)
        lender.fields = {"batch": "idle" if batch == "paused" else batch}
        call.result(60)
    assert sorted(map(int, (tmp_path / "log").read_text().split())) == list(range(60))
    assert not is_shared or counts.tolist() == [1] * 60


@pytest.mark.parametrize("width", [1, 2])
def test_workers_that_are_recalled_between_calls_leave_no_chunk_in_doubt(connect, lender, width):
    [agent, _], pool = connect(a=width, b=1)
    pids_of(pool, width + 1)
    loop = pool.loop(lambda start, stop: None, schedule="static")
    loop(30)
    lender.workers = {"a": 0, "b": 1}
    eventually(lambda: not children_of(agent.pid), 40)
    loop(30)


def test_busy_workers_are_counted_apart(connect, lender, tmp_path):
    def spin(start, stop):
        while not (tmp_path / "go").exists():
            pass
        return [0]

    lender.fields = {"batch": "idle"}
    _, pool = connect(a=1)
    with ThreadPoolExecutor(1) as threads:
        call = threads.submit(pool.loop(spin), 1)
        try:
            eventually(lambda: lender.reports["a"].batch_cores > 0)
        finally:
            (tmp_path / "go").touch()
        assert list(call.result(60)) == [0]
    loop = pool.loop(lambda start, stop: [time.sleep(0.01)])
    eventually(lambda: len(loop(1)) and any(lender.reports["a"].niced))
