"""The local agent and its watchdog, driven over a socket as a pool drives them."""

import os
import signal
import socket
import subprocess
import sys

import pytest

from joulepace.agent.ceiling import Ceiling
from joulepace.agent.machine import PACKET_BYTES
from joulepace.hal import cpufreq
from joulepace.wire.agent_messages import Orders
from joulepace.wire.codec import decode, encode
from joulepace.wire.pool_messages import LentNodes, Readings
from joulepace.wire.timeouts import Timeouts

from support.processes import eventually
from support.sysfs import Tree

pytestmark = pytest.mark.slow

LOW_FREQS_KHZ = (1_400_000, 600_000)
HELD = ["userspace", "userspace"]
RESTORED = ["ondemand", "ondemand"]
SHORT = Timeouts(heartbeat_s=0.1, silence_s=1.0)
LONG = Timeouts(heartbeat_s=1.0, silence_s=600.0)
# This is less than the default silence, so only the ordered timeouts can meet it.
SHORT_LAPSE_LIMIT_S = 5


class LocalAgentProcess:
    def __init__(self, root, state_home):
        self.link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.link.settimeout(60)
        arguments = [str(theirs.fileno()), str(root), "1", "True"]
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "joulepace.agent.local", *arguments],
                pass_fds=[theirs.fileno()],
                env={**os.environ, "XDG_STATE_HOME": str(state_home)},
            )

    def is_leased(self):
        message = decode(self.link.recv(PACKET_BYTES), [LentNodes, Readings])
        return isinstance(message, Readings) and message.readings[0].leased

    def order(self, timeouts):
        self.link.send(encode(Orders(LOW_FREQS_KHZ, 0.05, timeouts=timeouts)))

    def hold(self, timeouts):
        while not self.is_leased():
            self.order(timeouts)


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path / "root")


@pytest.fixture
def agent(tree, tmp_path):
    agent = LocalAgentProcess(tree.root, tmp_path / "state")
    yield agent
    agent.link.close()
    agent.process.send_signal(signal.SIGCONT)
    agent.process.wait(60)


def test_the_lease_lapses_after_the_ordered_silence(agent, tree):
    agent.hold(SHORT)
    eventually(lambda: not agent.is_leased(), SHORT_LAPSE_LIMIT_S)
    assert tree.governors() == RESTORED


def test_the_watchdog_of_a_frozen_agent_follows_the_last_timeouts(agent, tree):
    agent.hold(LONG)
    agent.link.send(encode(Orders((1_400_000, 800_000), 0.05, timeouts=SHORT)))
    eventually(lambda: tree.read(4, "scaling_setspeed") == "800000")
    agent.process.send_signal(signal.SIGSTOP)
    eventually(lambda: tree.governors() == RESTORED, SHORT_LAPSE_LIMIT_S)


def test_the_watchdog_of_a_killed_agent_does_not_wait_for_a_long_silence(agent, tree):
    agent.hold(LONG)
    assert tree.governors() == HELD
    agent.process.kill()
    eventually(lambda: tree.governors() == RESTORED)


def test_inspecting_the_machine_loads_neither_the_lease_nor_the_watchdog():
    program = "import sys, joulepace.agent.machine; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", program], text=True).split()
    assert "joulepace.agent.machine" in loaded
    assert not {"joulepace.agent.lease", "joulepace.agent.watchdog"} & set(loaded)


def test_a_standing_power_limit_is_left_alone(tree, tmp_path):
    (tmp_path / "agent").mkdir()
    Ceiling.of_machine(cpufreq.find_clusters(tree.root), tree.root, tmp_path / "agent").set(0.5)
    before = tree.snapshot()
    agent = LocalAgentProcess(tree.root, tmp_path / "state")
    with agent.link:
        [node] = decode(agent.link.recv(PACKET_BYTES), [LentNodes]).nodes
        agent.order(LONG)
        assert not any(agent.is_leased() for _ in range(3))
    agent.process.wait(60)
    assert "a power limit stands" in node.refusal
    assert tree.snapshot() == before
