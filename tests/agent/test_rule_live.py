"""A real agent that follows a rule on its own thread, and stops when its lease does."""

import contextlib
import dataclasses
import signal
import time

import pytest

from joulepace.wire.agent_messages import Orders
from joulepace.wire.speed_rule import SpeedRule
from joulepace.wire.timeouts import Timeouts

from support.orders import OrderGiver
from support.processes import eventually, run, run_json
from support.sysfs import FREQS_KHZ, Tree, put

pytestmark = pytest.mark.slow

RULE = SpeedRule(600_000, 1_800_000, 300_000, knee_tasks=2, khz_per_task=150_000, period_s=0.02)
ORDERS = Orders((1_400_000, 1_000_000), 0.2, timeouts=Timeouts(0.2, 1.5), rule=RULE)


@pytest.fixture
def giver(launcher):
    with contextlib.closing(OrderGiver(launcher.address, ORDERS)) as giver:
        yield giver


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path / "root", runnable=4)


def test_an_agent_follows_and_reports_until_it_is_released(launcher, giver, tree):
    agent = launcher.agent("a", "--root", tree.root)
    for tasks, khz in [(4, 900_000), (0, 300_000), (30, 1_800_000)]:
        tree.set_runnable(tasks)
        eventually(lambda khz=khz: giver.reports and giver.reports[-1].mean_khz == khz)
        assert tree.read(4, "scaling_setspeed") == str(khz)
    assert giver.hello.follows_rules
    assert giver.reports[-1].run_queue.most == 30
    assert tree.read(0, "scaling_setspeed") == "200000"
    giver.orders = dataclasses.replace(ORDERS, freqs_khz=None, rule=None)
    eventually(lambda: not giver.reports[-1].leased)
    assert (giver.reports[-1].run_queue, tree.governors()) == (None, ["ondemand"] * 2)
    giver.orders = ORDERS
    tree.set_runnable(1)
    eventually(lambda: tree.read(4, "scaling_setspeed") == "600000")
    agent.terminate()
    assert (agent.wait(20), tree.governors()) == (0, ["ondemand"] * 2)


def test_an_agent_that_cannot_count_pins_the_frequency(launcher, giver, tree):
    tree.set_runnable(None)
    launcher.agent("a", "--root", tree.root)
    eventually(lambda: giver.reports)
    assert not giver.hello.follows_rules
    assert tree.read(4, "scaling_setspeed") == "1000000"


def test_an_agent_that_resumes_after_its_watchdog_leaves_the_limits_alone(launcher, giver, tree):
    def limits():
        return tree.read(4, "scaling_min_freq"), tree.read(4, "scaling_max_freq")

    for first_cpu in FREQS_KHZ:
        put(tree.policy(first_cpu) / "scaling_driver", "intel_pstate")
    own = limits()
    agent = launcher.agent("a", "--root", tree.root)
    eventually(lambda: limits() == ("900000", "900000"))
    agent.send_signal(signal.SIGSTOP)
    giver.close()
    tree.set_runnable(30)
    eventually(lambda: limits() == own)
    agent.send_signal(signal.SIGCONT)
    until_s = time.monotonic() + 0.5
    while time.monotonic() < until_s:
        assert limits() == own
        time.sleep(0.001)


def test_the_doctor_says_whether_a_rule_can_be_followed(tree):
    assert run_json("doctor", "--root", tree.root)["rule_obstacle"] is None
    tree.set_runnable(None)
    assert "cannot be followed, since /proc/stat" in run("doctor", "--root", tree.root).stdout
