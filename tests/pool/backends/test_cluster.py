"""`Pool.connect`, with a real controller and real agents."""

import contextlib
import ctypes
import os
import signal
import sqlite3
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import scipy.integrate

import joulepace
from joulepace.pool.backends import cluster

from support.processes import (
    SHORT_TIMEOUTS,
    WORKERS,
    Launcher,
    children_of,
    eventually,
    is_alive,
    run,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def rack(tmp_path_factory):
    with contextlib.closing(Launcher(tmp_path_factory.mktemp("rack"))) as launcher:
        launcher.controller(timeouts=SHORT_TIMEOUTS)
        for name in "ab":
            launcher.agent(name, *WORKERS, 1)
        for name in "ab":
            launcher.node(name)
        yield launcher


@pytest.fixture(scope="module")
def pool(rack):
    with joulepace.Pool.connect(rack.address, isolate=True) as pool:
        yield pool


def pids_of(pool, count=2):
    """Once that many workers take part."""
    loop = pool.loop(lambda start, stop: [os.getpid()] * (stop - start), schedule="static")
    return eventually(lambda: pids if len(pids := set(loop(64))) == count else None)


def test_closures_constants_tuples_and_large_arrays(pool, rack):
    table, x = pool.constant(np.arange(300)), np.random.default_rng(0).random((300, 1000))
    loop = pool.loop(
        lambda a, b, x: (x[a:b] * 2, [{i: np.float32(i)} for i in table[a:b].tolist()])
    )
    doubled, records = loop(300, x)
    assert np.array_equal(doubled, 2 * x)
    assert (doubled.flags.writeable, repr(records[4])) == (True, repr({4: np.float32(4)}))
    assert pool.map(str.upper, "abc") == list("ABC")
    assert [node.workers_lent for node in rack.status().nodes] == [1, 1]


def test_the_users_own_module_is_sent_along(pool, tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("def triple(x):\n    return 3 * x\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert pool.map(__import__("only_here").triple, [1, 2]) == [3, 6]


def test_an_exception_keeps_its_type_and_names_the_node(pool):
    class OwnError(ValueError):
        pass

    def body(start, stop):
        error = OwnError("bad row")
        error.row = start
        raise error

    with pytest.raises(OwnError, match="bad row") as raised:
        pool.loop(body)(1)
    assert raised.value.row == 0
    assert raised.value.__notes__[0] in [f"in a worker on {n}, on iterations [0, 1)" for n in "ab"]
    assert "raise error" in str(raised.value.__cause__)
    with pytest.raises(joulepace.InputError, match="cannot come back from another machine"):
        pool.map(lambda _: object(), [0])


def test_a_worker_that_holds_the_gil_is_not_taken_for_dead(pool):
    def body(start, stop):
        ctypes.PyDLL(None).sleep(int(SHORT_TIMEOUTS.silence_s) + 2)
        return [os.getpid()]

    before = pids_of(pool)
    assert set(pool.loop(body, schedule="static")(2)) == before


def test_a_chunk_that_always_kills_is_named_and_the_workers_return(pool):
    with pytest.raises(joulepace.WorkerError, match=r"\[0, 1\), the last with exit status 7"):
        pool.loop(lambda start, stop: os._exit(7))(1)
    assert pids_of(pool)


def test_a_frozen_workers_chunk_runs_elsewhere_and_it_is_replaced(pool):
    frozen = pids_of(pool).pop()
    os.kill(frozen, signal.SIGSTOP)
    assert pool.loop(np.arange, schedule="static")(10).tolist() == list(range(10))
    assert frozen not in pids_of(pool)
    assert not is_alive(frozen)


def test_two_programs_share_the_workers(pool, rack):
    with joulepace.Pool.connect(rack.address, isolate=True) as other:
        assert pids_of(other, 1).isdisjoint(pids_of(pool, 1))
    assert pids_of(pool, 2)


def test_another_python_gets_names_and_is_refused_code(pool):
    pids_of(pool)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("joulepace.pool.shipping._sender.PYTHON", "cpython 9.9")
        assert pool.loop(np.arange)(3).tolist() == [0, 1, 2]
        with pytest.raises(joulepace.InputError, match=r"this program cpython 9\.9, so lambdas"):
            pool.loop(lambda start, stop: [0])(1)


def test_the_controller_keeps_a_named_loops_table(rack):
    tried = []
    for _ in range(2):
        with joulepace.Pool.connect(rack.address, workers=1) as pool:
            loop = pool.loop(np.arange, name="kept", schedule="q-learning")
            for _ in range(49):
                loop(100)
            tried.append(set(loop.stats.techniques.values()))
    # Only the first run makes the tour, which tries each technique seven times.
    assert [each == {7} for each in tried] == [True, False]
    with contextlib.closing(sqlite3.connect(rack.folder / "state.db")) as state:
        assert "kept" in str(state.execute("SELECT * FROM models").fetchall())


def test_under_keys_workers_join_in_mid_call_and_outlast_the_controller(launcher, tmp_path):
    def body(start, stop):
        (tmp_path / f"seen-{os.getpid()}").touch()
        time.sleep(0.1 * (len(list(tmp_path.glob("seen-*"))) < 2))
        return [os.getpid()] * (stop - start)

    run("keys", "init", tmp_path / "keys")
    for name, role in {"a": "agent", "b": "agent", "me": "client", "eye": "viewer"}.items():
        run(
            "keys",
            "add",
            tmp_path / "keys",
            name,
            "--role",
            role,
            "--out",
            tmp_path / f"{name}-key",
        )
    controller = launcher.controller("", "--keys", tmp_path / "keys")
    launcher.agent("a", "--keys", tmp_path / "a-key", *WORKERS, 1)
    with joulepace.Pool.connect(launcher.address, keys=tmp_path / "me-key", isolate=True) as pool:
        launcher.agent("b", "--keys", tmp_path / "b-key", *WORKERS, 1)
        pids = set(pool.loop(body, schedule="ss", max_chunk=1)(300))
        assert len(pids) == 2
        for name in ("a", "eye"):
            with pytest.raises(joulepace.JoulepaceError, match="takes a client's key"):
                joulepace.Pool.connect(launcher.address, keys=tmp_path / f"{name}-key")
        controller.kill()
        assert pids_of(pool) == pids


BORROWER = """
import pathlib, sys, time, joulepace
def body(start, stop):
    pathlib.Path("started").touch()
    time.sleep(150)
joulepace.Pool.connect(sys.argv[1]).loop(body)(1)
"""


def test_workers_end_with_the_program_that_borrowed_them(launcher, tmp_path):
    launcher.controller()
    agent = launcher.agent("a", *WORKERS, 1)
    program = launcher.spawn(sys.executable, "-c", BORROWER, launcher.address)
    eventually((tmp_path / "started").exists)
    [worker] = children_of(agent.pid)
    program.kill()
    eventually(lambda: not is_alive(worker))


def test_code_runs_only_with_workers_and_the_users_key(launcher, tmp_path, monkeypatch):
    launcher.controller()
    launcher.agent("a")
    launcher.node("a")
    monkeypatch.setattr(cluster, "LOAN_WAIT_S", 0.2)
    with pytest.raises(joulepace.WorkerError, match="start the agents with --workers"):
        joulepace.Pool.connect(launcher.address)
    monkeypatch.undo()
    agent = launcher.agent("b", *WORKERS, 1, XDG_STATE_HOME=str(tmp_path / "another-user"))
    with pytest.raises(joulepace.WorkerError, match=r"does not have this agent's .*user-key\.json"):
        joulepace.Pool.connect(launcher.address)
    assert children_of(agent.pid) == []
    assert Path(tmp_path, "another-user/joulepace/user-key.json").stat().st_mode & 0o077 == 0


def test_an_agent_that_is_root_must_name_its_workers_user(monkeypatch):
    from joulepace.agent.worker_supervisor import worker_user

    monkeypatch.setattr(os, "geteuid", lambda: 0)
    with pytest.raises(joulepace.InputError, match="--worker-user"):
        worker_user(None)
    assert (worker_user("root"), worker_user("nobody").pw_name) == (None, "nobody")


def test_a_lost_workers_writes_are_undone_and_overlapping_writes_are_refused(pool, tmp_path):
    def body(start, stop):
        counts[start:stop] += 1
        if start == 0 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)

    pids_of(pool)
    counts = pool.shared(np.zeros(10, int))
    pool.loop(body, schedule="static")(10)
    assert (counts.tolist(), (tmp_path / "died").exists()) == ([1] * 10, True)
    with pytest.raises(joulepace.InputError, match="two chunks have written to the same element"):
        pool.loop(lambda start, stop: np.add.at(counts, [0], 1), max_chunk=1)(10)


def test_a_result_of_scipy_comes_back(pool):
    def solve(rate):
        return scipy.integrate.solve_ivp(lambda t, y: -rate * y, (0, 1), [1.0])

    result, expected = pool.map(solve, [1, 2])[1], solve(2)
    assert (type(result), result.message) == (type(expected), expected.message)
    assert np.array_equal(result.y, expected.y)
