"""The hosts that the faults hit. They live in the suite's own namespaces, and end with them."""

import ctypes
import json
import os
import sys
import threading
import time
from pathlib import Path

from joulepace.common.errors import JoulepaceError
from joulepace.sim.testbed.processes import find_program
from joulepace.wire import keys

from chaos import web
from chaos.boards import MockBoard, TreeBoard
from chaos.host import Host, mount_tmpfs
from chaos.plan import AGENTS, BORROWERS, LENT, PROGRAMS, SERVICES, TREES
from support.network import Network
from support.processes import JOULEPACE, WORKERS

FOLDER = Path("/run/rack")
# The first host that is added to the network gets this address.
CONTROLLER_ADDRESS = "10.77.0.2"
ENDPOINT = f"tcp://{CONTROLLER_ADDRESS}:5570"
HTTP_PORT = 9570
CLONE_NEWNET = 0x40000000


def _faketime():
    for library in Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"):
        return library
    raise JoulepaceError("faketime is not installed; run `apt-get install faketime`")


class Rack:
    """A controller, HAProxy, agents and loop programs, and the faults that are active on them."""

    def __init__(self, logs):
        haproxy = find_program("haproxy", "haproxy")
        faketime = _faketime()
        find_program("ip", "iproute2")
        mount_tmpfs(FOLDER.parent, 64 << 20)
        # A killed process leaves libfaketime's files there.
        mount_tmpfs(Path("/dev/shm"), 64 << 20)
        self.switches = FOLDER / "off"
        self.switches.mkdir(parents=True)
        self.network = Network()
        # These are the faults that are active.
        self.faults = []
        self.hosts = {"haproxy": Host("haproxy", FOLDER / "haproxy", logs)}
        for name in ("controller", *AGENTS, *PROGRAMS):
            self.network.add_host(name)
            self.hosts[name] = Host(name, FOLDER / name, logs, self.network.on(name), faketime)
        self._enter_bridge_namespace()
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
        web.start(self.switches)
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

    def has_fault(self, host, *kinds):
        """Return whether a fault of one of these kinds is active on the named host."""
        return any(fault.host == host and fault.kind in kinds for fault in self.faults)

    def outages(self, *names):
        """Return a (host, cause) for everything that keeps one of these hosts from taking part."""
        causes = {(name, "halted") for name in names if not self.hosts[name].is_running}
        return causes | {(name, "cut off") for name in names if self.has_fault(name, "partition")}

    def powered_off(self):
        """Return the names of the nodes that the controller has powered off."""
        return {path.name for path in self.switches.iterdir()}

    def _enter_bridge_namespace(self):
        """Move this thread to the namespace of the network's bridge, which all hosts can reach."""
        with Path(f"/run/netns/{self.network.on('hub')[-1]}").open() as namespace:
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
            if name in LENT:
                command += [*WORKERS, 1]
            host.configure(command, board)
        for name in PROGRAMS:
            host = self.hosts[name]
            command = [sys.executable, "-P", "-m", "chaos.program", name, ENDPOINT]
            host.configure(command, _make_board(host) if name == "local" else None)

    def _configure_controller(self):
        text = f'listen = "{ENDPOINT}"\nkeys = "keys"\nstate = "{self.state_file}"\n'
        text += f'http = "{CONTROLLER_ADDRESS}:{HTTP_PORT}"\n'
        for service, nodes in SERVICES.items():
            text += f"""
[[service]]
name = "{service}"
target_ms = 500
interval_s = 1
nodes = {json.dumps([*nodes, f"{web.SPARE}-{service}"])}
[service.haproxy]
socket = "tcp://{web.ADDRESS}:{web.STATS_PORT}"
frontend = "{service}-in"
backend = "{service}"
log = "udp://{CONTROLLER_ADDRESS}:{web.LOG_PORT}"
[service.parking]
"""
            if service == "powered":
                text += f'power_off = ["touch", "{self.switches}/{{node}}"]\n'
                text += f'wake = ["rm", "-f", "{self.switches}/{{node}}"]\n'
        (self.controller.folder / "controller.toml").write_text(text)
        self.controller.configure([*JOULEPACE, "controller", "controller.toml"])


def _make_board(host):
    if host.name in TREES:
        return TreeBoard(host.folder / "root", pins_limits=host.name in LENT)
    return MockBoard(host.disk)


def _keep_board_running(board):
    while True:
        time.sleep(0.1)
        board.advance(0.1)
