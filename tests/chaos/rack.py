"""The hosts that the faults hit. They live in the suite's own namespaces, and end with them."""

import ctypes
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

from joulepace.common.errors import JoulepaceError
from joulepace.sim.testbed.processes import find_program
from joulepace.wire import keys

from chaos import web
from chaos.boards import MockBoard, TreeBoard
from chaos.budget_file import BudgetFile
from chaos.configuration import CONTROLLER_ADDRESS, ENDPOINT, Configuration
from chaos.host import Host, mount_tmpfs
from chaos.links import Links
from chaos.plan import AGENTS, BORROWERS, GOVERNED, LENT, PROGRAMS, TREES, WITH_IDLE_WORKERS
from chaos.switches import Switches
from support.network import Network
from support.plugs import Shelly
from support.processes import JOULEPACE, WORKERS

FOLDER = Path("/run/rack")
AUTOGROUPS = Path("/proc/sys/kernel/sched_autogroup_enabled")
CLONE_NEWNET = 0x40000000
# After a link has been mended, TCP may take this long to send again what it had lost.
RESEND_S = 4.0
# A controller that takes this long to answer lacks CPU time. It then answers a new client before
# it has read all reports, and is taken to be behind with those for the second time.
SLOW_ANSWER_S = 0.3
BEHIND_S = 2.0


def _faketime():
    for library in Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"):
        return library
    raise JoulepaceError("faketime is not installed; run `apt-get install faketime`")


def _hide_autogroups():
    """Keep the agents from lowering their workers' autogroups, in the suite's mount namespace.

    The hosts stand for separate machines, so one's idle workers must not starve for the others.
    """
    if AUTOGROUPS.exists():
        (FOLDER / "zero").write_text("0\n")
        subprocess.run(["mount", "--bind", FOLDER / "zero", AUTOGROUPS], check=True)


class Rack:
    """A controller, HAProxy, agents and loop programs, and the faults that are active on them."""

    def __init__(self, logs):
        haproxy = find_program("haproxy", "haproxy")
        faketime = _faketime()
        find_program("ip", "iproute2")
        mount_tmpfs(FOLDER.parent, 64 << 20)
        # A killed process leaves libfaketime's files there.
        mount_tmpfs(Path("/dev/shm"), 64 << 20)
        # An agent may make a cgroup for its idle workers, and must not find this machine's.
        mount_tmpfs(Path("/sys/fs/cgroup"), 1 << 20)
        self.switches = Switches(FOLDER / "switches")
        _hide_autogroups()
        self.network = Network()
        self.links = Links(self.network)
        # The web servers of these nodes fail, though the nodes are on.
        self.failing = set()
        self._mended_s = {}
        self._behind_until_s = 0.0
        # These are the faults that are active.
        self.faults = []
        self.hosts = {"haproxy": Host("haproxy", FOLDER / "haproxy", logs)}
        for name in ("controller", *AGENTS, *PROGRAMS):
            self.network.add_host(name)
            self.hosts[name] = Host(name, FOLDER / name, logs, self.network.on(name), faketime)
        # The plug listens on the controller's loopback.
        self._enter_namespace("controller")
        self.plug = Shelly()
        # All hosts can reach the namespace of the network's bridge.
        self._enter_namespace("hub")
        self.controller = self.hosts["controller"]
        self.haproxy = self.hosts["haproxy"]
        self.state_file = self.controller.disk / "state.db"
        self.identity = keys.create_controller_key(self.controller.folder / "keys")
        self._configure_agents_and_programs()
        self._configure_controller()
        (self.haproxy.folder / "cfg").write_text(web.haproxy_configuration(CONTROLLER_ADDRESS))
        self.haproxy.configure([haproxy, "-db", "-f", "cfg"])

    def start(self):
        """Start the web servers and their users, the boards, and every host's process."""
        web.start(lambda node: not (node in self.failing or self.switches.is_off(node)))
        for host in self.hosts_with_boards():
            threading.Thread(target=_keep_board_running, args=(host.board,), daemon=True).start()
        for host in self.hosts.values():
            host.start()

    def hosts_with_boards(self):
        return [host for host in self.hosts.values() if host.board]

    def add_fault(self, fault):
        self.faults.append(fault)

    def remove_fault(self, fault):
        self.faults.remove(fault)
        if fault.kind in ("lossy-link", "slow-link"):
            self._mended_s[fault.host] = time.monotonic()

    def has_fault(self, host, *kinds):
        """Return whether a fault of one of these kinds is active on the named host."""
        return any(fault.host == host and fault.kind in kinds for fault in self.faults)

    def outages(self, *names):
        """Return a (host, cause) for everything that keeps one of these hosts from taking part."""
        causes = {(name, "halted") for name in names if not self.hosts[name].is_running}
        return causes | {(name, "cut off") for name in names if self.has_fault(name, "partition")}

    def has_bad_link(self, *names):
        """Return whether the messages of one of these hosts may come late, or not at all."""
        return any(
            self.has_fault(name, "lossy-link", "slow-link")
            or time.monotonic() < self._mended_s.get(name, 0.0) + RESEND_S
            for name in names
        )

    def is_hindered(self, *names):
        """Return whether one of these hosts has an outage or a bad link, or is behind."""
        is_behind = "controller" in names and time.monotonic() < self._behind_until_s
        return is_behind or self.has_bad_link(*names) or bool(self.outages(*names))

    def on_answer(self, took_s):
        """Note how long the controller has taken to answer."""
        if took_s > SLOW_ANSWER_S:
            self._behind_until_s = time.monotonic() + BEHIND_S

    def _enter_namespace(self, host):
        """Move this thread to a host's network namespace."""
        with Path(f"/run/netns/{self.network.on(host)[-1]}").open() as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
                raise OSError(os.strerror(ctypes.get_errno()))

    def _configure_agents_and_programs(self):
        for name in (*AGENTS, *BORROWERS):
            role = "agent" if name in AGENTS else "client"
            keys.issue(self.controller.folder / "keys", name, role, FOLDER / name / "keys")
        for name in AGENTS:
            host = self.hosts[name]
            board = _make_board(host)
            command = [*JOULEPACE, "agent", "--controller", ENDPOINT, "--keys", "keys"]
            command += ["--state-dir", host.disk, *board.options]
            if name in (*LENT, *WITH_IDLE_WORKERS):
                command += [*WORKERS, 1]
            host.configure(command, board)
        for name in PROGRAMS:
            host = self.hosts[name]
            command = [sys.executable, "-P", "-m", "chaos.program", name, ENDPOINT]
            host.configure(command, _make_board(host) if name == "local" else None)

    def _configure_controller(self):
        self.budget_file = BudgetFile(self.controller.folder / "budget.txt")
        self.configuration = Configuration(
            self.controller.folder / "controller.toml",
            self.state_file,
            self.switches,
            self.plug.url,
            self.budget_file.path,
        )
        self.controller.configure([*JOULEPACE, "controller", self.configuration.path])


def _make_board(host):
    if host.name in TREES:
        return TreeBoard(host.folder / "root", host.name in LENT, host.name in GOVERNED)
    return MockBoard(host.disk, "raspberry-pi-4" if host.name == "app3" else "odroid-xu3")


def _keep_board_running(board):
    while True:
        time.sleep(0.1)
        board.advance(0.1)
