"""These tests cover links that go dead without closing, clocks that jump, and missing CPUs."""

import contextlib
import os
import socket
import socketserver
import threading
import time
from pathlib import Path

import pytest

import joulepace
from joulepace.common.address import host_port

from support.processes import JOULEPACE, SHORT_TIMEOUTS, WORKERS, children_of, eventually

pytestmark = pytest.mark.slow


class Relay(socketserver.ThreadingTCPServer):
    """A TCP relay. After `go_silent`, its connections stay open and carry nothing."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self._port = port
        self._silent = set()
        self.links = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def go_silent(self):
        self._silent = set(self.links)

    def finish_request(self, near, address):
        with (
            contextlib.suppress(OSError),
            socket.create_connection(("127.0.0.1", self._port)) as far,
        ):
            self.links.append(near)
            threading.Thread(target=self._copy, args=(far, near, near), daemon=True).start()
            self._copy(near, far, near)

    def _copy(self, source, target, link):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if link not in self._silent:
                    target.sendall(data)


def test_an_agent_leaves_a_link_that_has_gone_dead_and_joins_again(launcher):
    launcher.controller(timeouts=SHORT_TIMEOUTS)
    launcher.status()
    with Relay(host_port(launcher.address, "tcp").port) as relay:
        agent = launcher.agent("a", "--controller", f"127.0.0.1:{relay.server_address[1]}")
        energy_j = launcher.node("a").energy_j
        eventually(lambda: "joined" in agent.output())
        relay.go_silent()
        eventually(lambda: agent.output().count("joined") == 2)
        assert launcher.node("a", lambda node: node.online).energy_j >= energy_j
        assert len(relay.links) == 2
        relay.shutdown()


def test_a_jump_of_the_wall_clock_drops_nobody(launcher, tmp_path):
    library = next(Path("/usr/lib").glob("*/faketime/libfaketime.so.1"), None)
    if not library:
        pytest.skip("needs: apt-get install faketime")
    offset = tmp_path / "offset"
    offset.write_text("+0")
    env = {"LD_PRELOAD": str(library), "FAKETIME_TIMESTAMP_FILE": str(offset)}
    env |= {"FAKETIME_NO_CACHE": "1", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
    (tmp_path / "c.toml").write_text(f'listen = "{launcher.address}"')
    controller = launcher.spawn(*JOULEPACE, "controller", "c.toml", **env)
    agent = launcher.agent("a", **env)
    launcher.node("a")
    for jump in ("-1h", "+400d"):
        (tmp_path / "next").write_text(jump)
        (tmp_path / "next").replace(offset)
        before_j = launcher.node("a").energy_j
        after_j = launcher.node(
            "a", lambda node, before_j=before_j: node.energy_j > before_j
        ).energy_j
        assert after_j - before_j < 1000
    launcher.agent("b")
    later = time.strftime("%Y-", time.localtime(time.time() + 400 * 86_400))
    assert later in eventually(lambda: "b joined" in controller.output() and controller.output())
    assert (agent.output().count("joined"), "silent" in controller.output()) == (1, False)


def test_workers_go_only_to_cpus_that_the_kernel_offers(launcher):
    """An offline CPU is missing from the affinity mask, as all but one are here."""
    cpu = max(os.sched_getaffinity(0))
    launcher.controller()
    words = ["--controller", launcher.address, "--mock", "odroid-xu4", "--state-dir", "a"]
    agent = launcher.spawn("taskset", "-c", cpu, *JOULEPACE, "agent", *words, *WORKERS, "all")
    with joulepace.Pool.connect(launcher.address):
        assert [os.sched_getaffinity(pid) for pid in children_of(agent.pid)] == [{cpu}]
