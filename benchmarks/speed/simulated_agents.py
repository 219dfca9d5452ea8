"""Runs many agents in one process. Each has its own key, and reports at 1 Hz.

Usage: simulated_agents.py ADDRESS KEY_FOLDER...
"""

import contextlib
import heapq
import random
import sys
import time
from pathlib import Path

import zmq

from joulepace.agent.session import ACCEPTED
from joulepace.wire.agent_messages import (
    ClusterInfo,
    Hello,
    Orders,
    RailReport,
    Report,
)
from joulepace.wire.codec import decode, encode
from joulepace.wire.keys import load_identity
from joulepace.wire.timeouts import DEFAULT_TIMEOUTS

RAILS_W = {"a15": 1.5, "a7": 0.25, "gpu": 0.1, "mem": 0.05}
FREQS_KHZ = tuple(range(200_000, 2_000_001, 100_000))
CLUSTERS = (
    ClusterInfo("a7", (0, 1, 2, 3), FREQS_KHZ[:13], None),
    ClusterInfo("a15", (4, 5, 6, 7), FREQS_KHZ, FREQS_KHZ[4::2]),
)
# An answer is read up to one heartbeat after it came, so a lease counts as lapsed that much sooner.
LAPSE_S = DEFAULT_TIMEOUTS.silence_s - DEFAULT_TIMEOUTS.heartbeat_s
LAPSED = "lapsed"


class SimulatedAgent:
    """This agent speaks the control protocol, with made-up readings and no board."""

    def __init__(self, context: zmq.Context, address: str, keys: Path) -> None:
        identity = load_identity(keys)
        self._socket = context.socket(zmq.DEALER)
        self._socket.curve_publickey = identity.public.encode()
        self._socket.curve_secretkey = identity.secret.encode()
        self._socket.curve_serverkey = identity.controller.encode()
        self._socket.connect(address)
        self._hello = Hello(identity.name, identity.name, "run", "Odroid XU3", "measured", CLUSTERS)
        self._orders: Orders | None = None
        self._started_s = self._answered_s = time.monotonic()

    def beat(self, now_s: float) -> None:
        """Read the controller's answers, and send a report or a `Hello`."""
        with contextlib.suppress(zmq.Again):
            while True:
                answer = decode(self._socket.recv(zmq.NOBLOCK), ACCEPTED)
                self._orders = answer if isinstance(answer, Orders) else None
                self._answered_s = now_s
        if self._orders and now_s - self._answered_s >= LAPSE_S:
            print(LAPSED, flush=True)
            self._orders = None
        self._socket.send(encode(self._report(self._orders) if self._orders else self._hello))

    def _report(self, orders: Orders) -> Report:
        age_s = time.monotonic() - self._started_s
        rails = [
            RailReport(name, power_w * random.uniform(0.9, 1.1), power_w * age_s)
            for name, power_w in RAILS_W.items()
        ]
        return Report(
            power_w=sum(rail.power_w for rail in rails),
            energy_j=sum(rail.energy_j for rail in rails),
            gap_s=0.0,
            rails=tuple(rails),
            freqs_khz=orders.freqs_khz or tuple(cluster.freqs_khz[-1] for cluster in CLUSTERS),
            utilisation=(random.random(), random.random()),
            temperature_c=random.uniform(50, 60),
            leased=orders.freqs_khz is not None,
            problems=(),
            refresh_s=0.033,
        )


def main(address: str, *folders: str) -> None:
    context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, len(folders) + 1)
    agents = [SimulatedAgent(context, address, Path(folder)) for folder in folders]
    # Real boards are out of step. In step, their reports would share the controller's wake-ups.
    due = sorted((time.monotonic() + random.random(), index) for index in range(len(agents)))
    while True:
        due_s, index = due[0]
        time.sleep(max(0, due_s - time.monotonic()))
        agents[index].beat(time.monotonic())
        heapq.heapreplace(due, (due_s + DEFAULT_TIMEOUTS.heartbeat_s, index))


if __name__ == "__main__":
    main(*sys.argv[1:])
