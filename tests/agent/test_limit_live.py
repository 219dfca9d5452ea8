"""A real agent under a power limit: how it ends, and what `restore` and `doctor` do."""

import contextlib
import dataclasses
import os
import signal

import pytest

from joulepace import board_configs
from joulepace.hal.mock import mock_clusters
from joulepace.wire.agent_messages import Orders
from joulepace.wire.power_limit import PowerLimit
from joulepace.wire.timeouts import Timeouts

from support.orders import OrderGiver
from support.processes import eventually, run, run_json
from support.sysfs import FREQS_KHZ, Tree, put
from support.watchdog import watchdog_of

pytestmark = pytest.mark.slow

TOPS = [1_400_000, 2_000_000]
LOWEST = [200_000, 200_000]
# The tree's sensors show 1.9 W on an idle board. So this does not bind, but a full load would.
ORDERS = Orders(tuple(TOPS), 0.1, timeouts=Timeouts(0.2, 1.5), limit=PowerLimit("site", 2.5))


@pytest.fixture
def giver(launcher):
    with contextlib.closing(OrderGiver(launcher.address, ORDERS)) as giver:
        yield giver


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path / "root")


@pytest.fixture
def flags(tree, tmp_path):
    return "--root", tree.root, "--state-dir", tmp_path / "a"


@pytest.fixture
def agent(launcher, giver, tree):
    agent = launcher.agent("a", "--root", tree.root)
    eventually(lambda: (limit := last_limit(giver)) and limit.speed_share == 1)
    assert maxima(tree) == TOPS
    return agent


def last_limit(giver):
    return giver.reports[-1].limit if giver.reports else None


def maxima(tree):
    return [int(tree.read(first, "scaling_max_freq")) for first in FREQS_KHZ]


def is_safe(tree):
    return tree.governors() == ["ondemand"] * 2 and maxima(tree)[1] < TOPS[1]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_an_agent_leaves_the_safe_ceiling_until_restore(agent, giver, tree, flags, number):
    assert (giver.hello.keeps_limits, giver.hello.unmetered_w > 0) == (True, True)
    agent.send_signal(number)
    agent.wait(20)
    eventually(lambda: is_safe(tree))
    assert "2.5 W, for the budget site" in run("doctor", *flags).stdout
    assert "Kept" in run("restore", *flags, "--keep-limit").stdout
    assert (
        run_json("restore", *flags, env={**os.environ, "SERVICE_RESULT": "signal"})["lifted"]
        is None
    )
    assert is_safe(tree)
    assert "Lifted a power limit of about 2.5 W" in run("restore", "--root", tree.root).stdout
    assert maxima(tree) == TOPS
    assert run("restore", *flags).stdout == "Nothing to restore.\n"
    assert "power limit" not in run("doctor", *flags).stdout


def test_the_stop_command_sets_the_safe_ceiling_if_the_watchdog_died_too(agent, tree, flags):
    os.kill(watchdog_of(agent), signal.SIGKILL)
    agent.kill()
    agent.wait(20)
    run("restore", *flags, "--keep-limit")
    assert is_safe(tree)


def test_a_frozen_agents_safe_ceiling_is_not_taken_for_the_users(agent, giver, tree):
    giver.orders = dataclasses.replace(ORDERS, freqs_khz=None)
    eventually(lambda: not giver.reports[-1].leased)
    agent.send_signal(signal.SIGSTOP)
    eventually(lambda: is_safe(tree))
    agent.send_signal(signal.SIGCONT)
    eventually(lambda: maxima(tree) == TOPS)


def test_restore_lifts_the_limit_of_a_running_agent(agent, giver, tree, flags):
    giver.close()
    put(tree.root / "sys/class/hwmon/hwmon2/power1_input", 9_000_000)
    eventually(lambda: maxima(tree) == LOWEST and is_safe(tree))
    assert "site" in run_json("restore", *flags)["lifted"]
    assert (maxima(tree), agent.poll()) == (TOPS, None)
    assert "another agent is steering" in run("restore", *flags, status=1).stderr


def test_a_mocks_power_follows_its_ceiling(launcher, giver, tmp_path):
    giver.orders = dataclasses.replace(ORDERS, freqs_khz=None, limit=None)
    tree = Tree(tmp_path / "host")
    clusters = mock_clusters(board_configs.load_mock("odroid-xu3"), tmp_path / "a")
    clusters[0].add_work(0)
    agent = launcher.agent("a")
    free_w = eventually(lambda: giver.reports and giver.reports[-1].power_w)
    giver.orders = dataclasses.replace(giver.orders, limit=PowerLimit("site", 0.1))
    eventually(lambda: list(giver.reports[-1].freqs_khz) == LOWEST)
    eventually(lambda: giver.reports[-1].power_w < 0.9 * free_w)
    agent.terminate()
    assert (agent.wait(20), [cluster.current_khz() for cluster in clusters]) == (0, LOWEST)
    run("restore", "--root", tree.root, "--state-dir", tmp_path / "a")
    assert [cluster.current_khz() for cluster in clusters] == TOPS
