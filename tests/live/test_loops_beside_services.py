"""A program borrows workers from nodes that a service governs and parks, and a budget limits."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import joulepace
from joulepace.pool.backends import cluster

from support.processes import WORKERS, describe, eventually
from support.rack import TOP_KHZ, budget, parking, service

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(cluster, "TELL_WAIT_AFTER_S", 0.5)


def step_until(pool, condition):
    """Add to a shared array until the condition holds, and check that no row ran twice."""

    # A body at the top level would make workers at idle priority import this module, and pytest.
    def add_index(start, stop, totals):
        time.sleep(0.02)
        totals[start:stop] += np.arange(start, stop)
        return np.arange(start, stop)

    totals = pool.shared(np.zeros(8))
    loop = pool.loop(add_index, schedule="static")
    calls = []
    eventually(lambda: calls.append(list(loop(8, totals))) or condition(), what=describe(condition))
    assert calls == len(calls) * [list(range(8))]
    assert list(totals) == list(len(calls) * np.arange(8))


def test_workers_run_in_the_slack_and_leave_before_their_node_is_switched_off(rack, launcher):
    for name in "ab":
        rack.add(name, *WORKERS, 1)
    site = rack.open_site()
    rack.start("")
    for name in "ab":
        launcher.node(name)
    hold = launcher.folder / "hold"
    hold_path = str(hold)

    def count(start, stop, totals):
        time.sleep(0.05)
        while os.access(hold_path, os.F_OK):
            # Or the mock would take the wait for work, and stretch it tenfold on a parked node.
            os.kill(os.getpid(), signal.SIGCONT)
            os.close(os.open(f"{hold_path}-{start}", os.O_CREAT))
            time.sleep(0.2)
        totals[start:stop] += 1

    pool = joulepace.Pool.connect(launcher.address, isolate=True)
    with pool, ThreadPoolExecutor(1) as thread:
        getpid = pool.loop(lambda start, stop: [os.getpid()] * (stop - start), schedule="static")
        pids = eventually(lambda: len(found := set(getpid(4))) == 2 and found)
        totals, loop = pool.shared(np.zeros(2)), pool.loop(count, schedule="static")
        # On a busy machine idle workers get next to no time, so they learn the loop beforehand.
        calls = [loop(2, totals), loop(2, totals)]
        rack.reload(service(site) + parking("min_nodes = 2", True, True))
        eventually(lambda: {os.sched_getscheduler(pid) for pid in pids} == {os.SCHED_IDLE})
        seen = thread.submit(launcher.node, "a", lambda a: a.power_by_user_w.get("(loops)"))
        while not seen.done():
            calls.append(loop(2, totals))
        node = seen.result()
        assert sum(node.power_by_user_w.values()) == pytest.approx(node.power_w)
        hold.touch()
        call = thread.submit(loop, 2, totals)
        try:
            eventually(lambda: len(list(launcher.folder.glob("hold-*"))) == 2)
            rack.reload(service(site) + parking("", True, True))
            launcher.service(lambda blog: "stopping" in blog.parked.values())
            time.sleep(1)
            assert rack["a"].commands == rack["b"].commands == []
        finally:
            hold.unlink()
        calls.append(call.result())
        assert list(totals) == 2 * [len(calls)]
        eventually(lambda: rack["a"].commands or rack["b"].commands, timeout_s=120)
    rack.stop()


def test_a_program_whose_only_workers_are_parked_is_told_and_waits(
    rack, launcher, caplog, monkeypatch
):
    rack.add("a")
    rack.add("b", *WORKERS, 1)
    site = rack.open_site(("blog", "shop"))
    # The shop never parks, so only b can go.
    rack.start(service(site, "shop", ["a"]) + service(site) + parking("", True, True))
    eventually(lambda: rack.up() == ["a"])
    told = "parked until a service needs them: b"

    def program():
        # Opening the pool already waits for workers.
        with joulepace.Pool.connect(launcher.address) as pool:
            step_until(pool, lambda: told in caplog.text)

    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(program)
        try:
            eventually(lambda: told in caplog.text)
            # The program must outlast the wait after which a pool without workers gives up.
            with monkeypatch.context() as patch:
                patch.setattr(cluster, "LOAN_WAIT_S", 0.1)
                wait([call], 1)
        finally:
            rack.reload("")
        call.result()
    rack.stop()


def test_a_budget_stops_workers_before_it_slows_their_node_and_says_so(rack, launcher, caplog):
    board = rack.add("a", *WORKERS, 1, busy_share=1)
    rack.allow(100)
    rack.start(budget(100))
    launcher.node("a", lambda node: node.limit_w)
    with joulepace.Pool.connect(launcher.address) as pool, ThreadPoolExecutor(1) as thread:
        step_until(pool, lambda: True)
        rack.allow(9)
        eventually(lambda: board.freq_khz < TOP_KHZ)
        told = "the budget site has no watts to spare, so workers are paused on a"
        call = thread.submit(step_until, pool, lambda: told in caplog.text)
        try:
            eventually(lambda: told in caplog.text)
        finally:
            rack.allow(100)
        call.result()
    rack.stop()
