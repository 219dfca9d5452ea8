"""Imitates the stats socket of one HAProxy with a frontend and a backend for each service.

A real one would need more cores than the controller to carry these services' requests. Each
service's rate swings on a period of its own, and its latency is what its nodes' rules lead to.

Usage: simulated_balancer.py NODES
"""

import contextlib
import math
import random
import socket
import sys
import time
from pathlib import Path

from scoreboard import NODES_PER_SERVICE, Scoreboard, node_name, service_name

from joulepace.controller.sources.haproxy.stats import AVERAGE_SAMPLES

MEAN_RPS_PER_NODE = 40
SWING_SHARE = 0.4
STEP_S = 0.5
# The tables are as wide as those of HAProxy 2.6, since that decides what it costs to read them.
STAT_COLUMNS = "pxname,svname,scur,qcur,stot,req_tot,hrsp_5xx,eresp,econ,qtime,ctime,rtime"
STAT_HEAD = f"# {STAT_COLUMNS},{','.join(f'other_{index}' for index in range(116))},\n"
STAT_REST = ",0," * 58 + ",\n"
STATE_COLUMNS = (
    "be_id srv_name srv_op_state srv_admin_state srv_uweight srv_iweight srv_check_state"
)
STATE_HEAD = f"1\n# {STATE_COLUMNS} {' '.join(f'other_{index}' for index in range(18))}\n"
STATE_REST = " 0" * 18 + "\n"
ADMIN_BITS = {"ready": 0, "maint": 1, "drain": 8}


class Backend:
    """This is one service's traffic, and the state of its servers."""

    def __init__(self, service: int, board: Scoreboard) -> None:
        self.name = service_name(service)
        self._service = service
        self._board = board
        nodes = range(service * NODES_PER_SERVICE, (service + 1) * NODES_PER_SERVICE)
        self._nodes = {node_name(node): node for node in nodes}
        self._admin = dict.fromkeys(nodes, 0)
        self._weights = dict.fromkeys(nodes, 1)
        self._served = dict.fromkeys(nodes, 0)
        self._random = random.Random(service)
        self._period_s = self._random.uniform(30, 90)
        self._phase = self._random.uniform(0, math.tau)
        self._finished = self._in_flight = 0
        self._average_ms = 0.0

    def step(self, age_s: float, span_s: float) -> None:
        swing = SWING_SHARE * math.sin(self._phase + math.tau * age_s / self._period_s)
        rps = MEAN_RPS_PER_NODE * NODES_PER_SERVICE * (1 + swing) * self._random.gauss(1, 0.05)
        ready = [node for node, bits in self._admin.items() if not bits]
        each = round(rps * span_s / len(ready))
        for node, bits in self._admin.items():
            self._board.rps[node] = 0.0 if bits else rps / len(ready)
            self._served[node] += 0 if bits else each
        latency_s = sum(self._board.latency_s[node] for node in ready) / len(ready)
        latency_s *= self._random.gauss(1, 0.05)
        self._finished += each * len(ready)
        self._in_flight = round(rps * latency_s)
        kept = (1 - 1 / AVERAGE_SAMPLES) ** (each * len(ready))
        self._average_ms = kept * self._average_ms + (1 - kept) * 1000 * latency_s

    def proxy_rows(self) -> str:
        counts = f"{self._in_flight},0,{self._finished + self._in_flight},{self._finished}"
        rest = f"{counts},0,0,0,0,0,{round(self._average_ms)}{STAT_REST}"
        return f"{self.name},FRONTEND,{rest}{self.name},BACKEND,{rest}"

    def server_rows(self) -> str:
        return "".join(
            f"{self.name},{name},{int(not self._admin[node])},0,{self._served[node]}"
            f",0,0,0,0,0,0,0{STAT_REST}"
            for name, node in self._nodes.items()
        )

    def state_rows(self) -> str:
        return "".join(
            f"{self._service} {name} 2 {self._admin[node]} {self._weights[node]} 1 6{STATE_REST}"
            for name, node in self._nodes.items()
        )

    def set_server(self, name: str, setting: str, value: str) -> None:
        if setting == "state":
            self._admin[self._nodes[name]] = ADMIN_BITS[value]
        elif setting == "weight":
            self._weights[self._nodes[name]] = int(value)


def answer(command: str, backends: dict[str, Backend], proxies: str) -> str:
    match command.replace("/", " ").split():
        case ["show", "info"]:
            return "Version: 2.6.12\nPid: 1\nUptime_sec: 1\n" + "Other: 0\n" * 70 + "\n"
        case ["show", "stat", "-1", "3", "-1"]:
            return proxies
        case ["show", "stat", service, "4", "-1"]:
            return STAT_HEAD + backends[service_name(int(service))].server_rows()
        case ["show", "servers", "state", backend]:
            return STATE_HEAD + backends[backend].state_rows()
        case ["set", "server", backend, server, setting, value]:
            backends[backend].set_server(server, setting, value)
            return "\n"
    raise ValueError(f"unexpected command {command!r}")


def main(nodes: int) -> None:
    board = Scoreboard(Path(), nodes)
    found = (Backend(service, board) for service in range(nodes // NODES_PER_SERVICE))
    backends = {backend.name: backend for backend in found}
    listener = socket.create_server("stats", family=socket.AF_UNIX, backlog=1024)
    started_s = stepped_s = time.monotonic() - STEP_S
    while True:
        link, _ = listener.accept()
        if (now_s := time.monotonic()) - stepped_s >= STEP_S:
            for backend in backends.values():
                backend.step(now_s - started_s, now_s - stepped_s)
            stepped_s = now_s
            proxies = STAT_HEAD + "".join(backend.proxy_rows() for backend in backends.values())
        with link, contextlib.suppress(OSError):
            commands = filter(None, link.recv(4096).decode().split(";"))
            link.sendall("".join(answer(each, backends, proxies) for each in commands).encode())


if __name__ == "__main__":
    main(int(sys.argv[1]))
