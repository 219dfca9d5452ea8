"""Loops that steer mock boards through a real controller and real agents."""

import contextlib
import os
import signal
import time

import numpy as np
import pytest

import joulepace
from joulepace.wire.timeouts import DEFAULT_TIMEOUTS

from support.processes import JOULEPACE, WORKERS, Launcher, eventually, run, run_json

pytestmark = pytest.mark.slow

TOP_KHZ = (1_400_000, 2_000_000)
SERVICE = """
[[service]]
name = "blog"
target_ms = 80
nodes = ["governed"]
[service.haproxy]
socket = "missing.sock"
frontend = "web"
backend = "nodes"
"""


@pytest.fixture(scope="module")
def rack(tmp_path_factory):
    with contextlib.closing(Launcher(tmp_path_factory.mktemp("rack"))) as launcher:
        launcher.controller(SERVICE)
        for name in "ab":
            launcher.agent(name, *WORKERS, 1)
        for name in "ab":
            launcher.node(name)
        yield launcher


def is_slow(node):
    return node.leased and node.freqs_khz[1] <= 1_000_000


def is_restored(node):
    return not node.leased and node.freqs_khz == TOP_KHZ


def nap(start, stop):
    time.sleep(0.002 * (stop - start))
    return [os.getpid()] * (stop - start)


def step_until(loop, condition):
    eventually(lambda: all(loop(4) for _ in range(10)) and condition(), 60)


def test_qtm_slows_down_under_a_deadline_with_the_same_result(rack, tmp_path):
    lowest_khz = dict.fromkeys("ab", TOP_KHZ[1])
    case = {"particles": 301, "steps": 4000}

    def watch(done, steps):
        if done % 200 == 0 and max(lowest_khz.values()) > 1_000_000:
            # As a program with a period of its own would.
            time.sleep(0.2)
            for name in "ab":
                lowest_khz[name] = min(lowest_khz[name], rack.node(name).freqs_khz[1])

    with joulepace.Pool.connect(rack.address, deadline_s=1.0) as pool:
        result = joulepace.qtm.run(pool=pool, progress=watch, **case)
    assert max(lowest_khz.values()) <= 1_000_000
    serial = joulepace.qtm.run(**case)
    for name in ("x", "velocity", "density", "phase"):
        assert np.array_equal(getattr(result, name), getattr(serial, name))
    assert (result.basis, [node.name for node in result.nodes]) == ("modelled", ["a", "b"])
    # Two mock XU3s draw between 6.6 and 12 W each.
    assert 13 < result.energy_j / result.seconds < 24
    assert 0 < sum(loop.energy_j for loop in result.loops) < result.energy_j
    for name in "ab":
        rack.node(name, is_restored)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_every_board_is_restored_when_the_program_is_killed_or_frozen(rack, launcher, how):
    words = ["--controller", rack.address, "--deadline", 1, "--particles", 301, "--steps", 10**6]
    program = launcher.spawn(*JOULEPACE, "qtm", *words)
    for name in "ab":
        rack.node(name, is_slow)
    assert program.poll() is None
    program.send_signal(how)
    sent_s = time.monotonic()
    for name in "ab":
        rack.node(name, is_restored)
    assert time.monotonic() - sent_s < 3 * DEFAULT_TIMEOUTS.silence_s
    program.kill()
    rack.node("a", lambda node: not node.workers_lent)


def test_workers_slow_down_with_their_board_and_load_it(rack):
    def timed(start, stop):
        time.sleep(0.01)
        return [0]

    with joulepace.Pool.connect(rack.address, deadline_s=5.0, workers=1) as pool:
        loop = pool.loop(timed, schedule="static")
        eventually(lambda: loop(1) and any(map(is_slow, rack.status().nodes[:2])), 60)
        started_s = time.monotonic()
        loop(1)
        assert time.monotonic() - started_s >= 0.02
        eventually(lambda: loop(1) and any(node.utilisation[1] for node in rack.status().nodes[:2]))


def test_the_time_objective_reports_joules_and_touches_no_frequency(rack):
    with joulepace.Pool.connect(rack.address, isolate=True) as pool:
        loop = pool.loop(nap)
        step_until(loop, lambda: loop.stats.seconds > 1)
        assert all(is_restored(rack.node(name)) for name in "ab")
    assert all(6.5 < node.energy_j / loop.stats.seconds < 12 for node in loop.stats.nodes)
    told = run_json("qtm", "--controller", rack.address, "--steps", 20, "--objective", "EDP")
    assert (told["objective"], told["basis"]) == ("edp", "modelled")
    assert told["energy_j"] == pytest.approx(sum(node["energy_j"] for node in told["nodes"]))
    assert all(len(loop["nodes"]) == 2 for loop in told["loops"])
    assert " J, modelled" in run("qtm", "--controller", rack.address, "--steps", 20).stdout


def test_a_governed_node_is_refused_with_the_reason(rack, caplog):
    agent = rack.agent("governed", *WORKERS, 1)
    rack.node("governed")
    with joulepace.Pool.connect(rack.address, deadline_s=5.0) as pool:
        loop = pool.loop(nap, schedule="static")
        step_until(loop, lambda: is_slow(rack.node("a")))
        # Its worker is at idle priority, so on a busy machine another may take over its chunk.
        eventually(lambda: len(set(loop(3))) == 3)
        assert rack.node("governed").asked_khz is None
        reason = "governed is not steered: it is governed for the service blog, which comes first"
        assert reason in pool.stats.problems
        assert reason in caplog.text
    agent.terminate()
    agent.wait()


def test_a_node_that_two_programs_share_is_steered_by_neither(launcher):
    launcher.controller()
    launcher.agent("a", *WORKERS, 2)
    launcher.node("a")
    with joulepace.Pool.connect(launcher.address, deadline_s=5.0) as pool:
        loop = pool.loop(nap)
        step_until(loop, lambda: is_slow(launcher.node("a")))
        with joulepace.Pool.connect(launcher.address):
            step_until(loop, lambda: is_restored(launcher.node("a")))
            assert "a is not steered: another program has workers there too" in pool.stats.problems
        step_until(loop, lambda: is_slow(launcher.node("a")))


def test_resting_workers_take_over_when_the_others_are_lost(launcher):
    launcher.controller()
    agents = [launcher.agent(name, *WORKERS, 1) for name in "ab"]
    for name in "ab":
        launcher.node(name)
    with joulepace.Pool.connect(launcher.address, isolate=True) as pool:
        loop = pool.loop(nap, schedule="static")
        eventually(lambda: len(set(loop(2))) == 2)
        pool._runtime.backend.set_idle_workers({("b", 0)})
        [working] = set(loop(2))
        agent_pid = agents[0].pid

        def kill_own_board(start, stop):
            if os.getpid() == working:
                os.kill(agent_pid, signal.SIGKILL)
                time.sleep(60)
            return list(range(start, stop))

        assert pool.loop(kill_own_board)(4) == [0, 1, 2, 3]
