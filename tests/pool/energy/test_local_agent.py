"""These tests run a local pool on a board whose sysfs is a tree of ordinary files."""

import contextlib
import os
import pickle
import signal
import sys
import time
from pathlib import Path

import pytest

import joulepace
from joulepace.agent import state_dir
from joulepace.pool.energy import local_agent
from joulepace.wire.timeouts import DEFAULT_TIMEOUTS

from support.processes import children_of, eventually, is_alive
from support.sysfs import RAILS_UW, Tree

pytestmark = pytest.mark.slow

PROGRAM = """
import pathlib, sys, time, joulepace
from joulepace.pool.energy import local_agent
from joulepace.wire.timeouts import Timeouts
local_agent.TIMEOUTS = Timeouts(heartbeat_s=0.2, silence_s=2.0)
local_agent.ROOT = pathlib.Path(sys.argv[1])
loop = joulepace.Pool(1, objective="energy").loop(lambda a, b: time.sleep(0.01) or [0])
while True:
    loop(1)
"""


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.setattr(local_agent, "ROOT", tmp_path / "root")
    return Tree(tmp_path / "root")


def sleep_body(start, stop):
    time.sleep(0.005 * (stop - start))
    return [0] * (stop - start)


def limits_khz(tree):
    return [int(tree.read(cpu, f"scaling_{end}_freq")) for cpu in (0, 4) for end in ("min", "max")]


def is_slow(tree):
    asked = tree.read(4, "scaling_setspeed")
    return asked.isdecimal() and int(asked) < 1_500_000


@pytest.mark.parametrize("make_pool", [joulepace.Pool, joulepace.Pool.threads])
def test_under_time_it_measures_and_touches_nothing(tree, make_pool):
    before = tree.snapshot()
    with make_pool(2) as pool:
        short, long = pool.loop(sleep_body), pool.loop(sleep_body)
        for _ in range(3):
            with pool.step():
                short(2)
                long(20)
        short(2)
        assert tree.snapshot() == before
    power_w = sum(RAILS_UW.values()) / 1e6
    for stats in (short.stats, long.stats):
        assert (stats.basis, stats.nodes[0].name) == ("measured", "localhost")
        assert stats.energy_j == pytest.approx(power_w * stats.seconds, rel=0.01)
    assert pool.stats.energy_j > short.stats.energy_j + long.stats.energy_j
    assert (pool.stats.steps, pool.stats) == (4, pool.stats)


@pytest.mark.parametrize("make_pool", [joulepace.Pool, joulepace.Pool.threads])
def test_a_deadline_lowers_the_clock_until_the_pool_closes(tree, make_pool):
    before = limits_khz(tree), tree.governors()
    with make_pool(2, deadline_s=5.0) as pool:
        loop = pool.loop(sleep_body)
        eventually(lambda: loop(2) and is_slow(tree))
        assert pickle.loads(pickle.dumps(pool)).stats.objective == "time"
    assert (limits_khz(tree), tree.governors()) == before
    assert (pool.stats.objective, pool.stats.late_steps) == ("deadline", 0)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_the_board_is_restored_if_the_program_dies_or_freezes(tree, launcher, how):
    before = limits_khz(tree), tree.governors()
    program = launcher.spawn(sys.executable, "-P", "-c", PROGRAM, tree.root)
    eventually(lambda: (limits_khz(tree), tree.governors()) != before)
    children = children_of(program.pid)
    program.send_signal(how)
    eventually(
        lambda: (limits_khz(tree), tree.governors()) == before, 2 * DEFAULT_TIMEOUTS.silence_s
    )
    program.kill()
    eventually(lambda: not any(map(is_alive, children)))


def test_the_board_is_restored_if_the_local_agent_is_killed(tree, launcher):
    before = limits_khz(tree), tree.governors()
    program = launcher.spawn(sys.executable, "-P", "-c", PROGRAM, tree.root)
    eventually(lambda: (limits_khz(tree), tree.governors()) != before)
    for pid in children_of(program.pid):
        # The child that checks a loop's rows lives only for a moment.
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if "joulepace.agent.local" in Path(f"/proc/{pid}/cmdline").read_text():
                os.kill(pid, signal.SIGKILL)
    eventually(lambda: (limits_khz(tree), tree.governors()) == before)
    assert program.poll() is None


def test_a_board_that_an_agent_holds_is_not_steered(tree, caplog):
    before = tree.snapshot()
    with state_dir.cpufreq_lock(tree.root), joulepace.Pool(1, objective="edp") as pool:
        assert pool.loop(sleep_body)(20) == [0] * 20
        assert tree.snapshot() == before
    assert "localhost is not steered: another agent is steering" in caplog.text
    assert "or use Pool.connect" in pool.stats.problems[-1]


def test_a_machine_without_sensors_or_clocks_says_so_and_runs(caplog):
    with joulepace.Pool(1) as pool:
        loop = pool.loop(sleep_body)
        loop(1)
    assert (loop.stats.energy_j, loop.stats.basis, caplog.text) == (None, None, "")
    assert "energy is unknown" in loop.stats.problems[0]
    with joulepace.Pool(1, deadline_s=0.001) as pool:
        pool.loop(sleep_body)(1)
    assert "the objective deadline has no effect: there is no cpufreq policy" in caplog.text
    assert pool.stats.late_steps == 1
