"""Runs many agents in one process. Each is the real `Session` on a made-up board.

Each has its own key and connection. They all join when the file `start` appears.

Usage: simulated_agents.py ADDRESS IDENTITIES NODES FIRST_NODE END_NODE
"""

import gc
import heapq
import logging
import math
import pickle
import random
import select
import sys
import time
from collections import deque
from pathlib import Path

import zmq
from scoreboard import Scoreboard

from joulepace.agent.rule_follower import RuleSummary
from joulepace.agent.session import ACCEPTED, Parts, Session
from joulepace.wire.agent_messages import ClusterInfo, Hello, Orders, RailReport, Report
from joulepace.wire.codec import Message, decode, encode
from joulepace.wire.keys import Identity
from joulepace.wire.power_limit import LimitReport
from joulepace.wire.sockets import Connection
from joulepace.wire.speed_rule import RunQueue, SpeedRule
from joulepace.wire.timeouts import DEFAULT_TIMEOUTS, Timeouts

RAIL_SHARES = {"a15": 0.8, "a7": 0.1, "gpu": 0.06, "mem": 0.04}
FREQS_KHZ = tuple(range(200_000, 2_000_001, 100_000))
TOP_KHZ = FREQS_KHZ[-1]
CORES = 4
CLUSTERS = (
    ClusterInfo("a7", (0, 1, 2, 3), FREQS_KHZ[:13], None),
    ClusterInfo("a15", (4, 5, 6, 7), FREQS_KHZ, FREQS_KHZ[4::2]),
)
ABILITIES = {"follows_rules": True, "keeps_limits": True, "keeps_pace": True}
# A request takes a core for this long at the top frequency.
WORK_S = 0.025
REST_W = 1.0
RISE_W = 6.0
# The agents are served in rounds this far apart, which spares the core that they share.
ROUND_S = 0.005
# One core cannot make and replace the sockets of a whole fleet that waits to be let in. So only
# this many agents of a process connect at a time, which is enough to keep the controller's queue of
# connections full. The others stand for those whose attempts its kernel drops.
MAX_CONNECTING = 300
STARTS_PER_ROUND = 20
_NOW, _EVENTS, _READABLE = int(zmq.NOBLOCK), int(zmq.EVENTS), int(zmq.POLLIN)


class Link(Connection):
    """This connection shares its context, since one for each would take two threads."""

    def __init__(self, context: zmq.Context, endpoint: str, identity: Identity) -> None:
        self.endpoint = endpoint
        self._identity = identity
        self._options = {}
        self._lazy = True
        self._context = context
        self._socket = self._new_socket()
        self._is_connected = False

    def fileno(self) -> int:
        return self._socket.fileno()

    def take(self) -> Message | None:
        if self._socket.get(_EVENTS) & _READABLE:
            return decode(self._socket.recv(_NOW), ACCEPTED)
        return None

    def send(self, message: Message) -> bool:
        if not self._is_connected:
            return super().send(message)
        try:
            self._socket.send(encode(message), _NOW)
        except zmq.Again:
            return False
        return True


class Keeper:
    """This stands for the `LimitKeeper`. It finds at once the ceiling that suits its limit."""

    problems = ()
    batch_share = None
    max_w = math.inf
    speed_share = 1.0

    def on_orders(self, orders: Orders, now_s: float) -> None:
        if orders.limit:
            self.max_w = orders.limit.max_w

    def on_time(self, now_s: float, has_batch: bool) -> float:
        return math.inf

    def report(self) -> LimitReport | None:
        if self.max_w == math.inf:
            return None
        shed = "nothing" if self.speed_share == 1 else "frequency"
        return LimitReport(self.max_w, shed, self.speed_share)


class Absent:
    """This stands for the workers and the cgroups, of which there are none."""

    problems = ()
    workers_alive = 0

    def on_time(self, now_s: float, share: float | None) -> tuple[bool, float]:
        return False, math.inf

    def take(self, paths: object, now_s: float) -> tuple[dict, tuple]:
        return {}, ()

    def take_cores(self, now_s: float) -> float:
        return 0.0

    def reports(self) -> tuple:
        return ()

    def set_mode(self, mode: str, cgroups: object) -> None:
        pass

    def close(self) -> None:
        pass


class Board:
    """This stands for the `Lease` and the `Telemetry` of a board that serves requests."""

    problems = ()

    def __init__(self, node: int, scores: Scoreboard) -> None:
        self.held = self.needs_restore = False
        self.keeper = Keeper()
        self._node = node
        self._scores = scores
        self._rule: SpeedRule | None = None
        self._floor_khz = self._freq_khz = TOP_KHZ
        self._held_s = self._reported_s = time.monotonic()
        self._silence_s = math.inf
        self._energy_j = self._busy_share = self._tasks = 0.0
        self._run()

    def hold(self, freqs_khz, timeouts: Timeouts, rule: SpeedRule | None, allowed_khz) -> None:
        scores, node, now_s = self._scores, self._node, time.monotonic()
        if self.held:
            self._note_gap(now_s)
        scores.leased_s[node] = scores.leased_s[node] or now_s
        scores.rules[node] += rule != self._rule
        self.held = self.needs_restore = True
        self._held_s, self._silence_s, self._rule = now_s, timeouts.silence_s, rule
        self._floor_khz = rule.floor_khz if rule else freqs_khz[1]
        self._run()

    def release(self) -> None:
        if self.held:
            self._note_gap(time.monotonic())
        self.held = self.needs_restore = False
        self._rule, self._floor_khz = None, TOP_KHZ

    def take_rule_summary(self) -> RuleSummary:
        self._run()
        if self._rule is None:
            return RuleSummary()
        tasks = self._tasks
        queue = RunQueue(tasks, tasks**2 + tasks, 0.0, float(round(2 * tasks + 2)))
        return RuleSummary(queue, self._freq_khz)

    def report(self, leased: bool, problems: list[str]) -> Report:
        now_s = time.monotonic()
        power_w = REST_W + RISE_W * self._busy_share * (self._freq_khz / TOP_KHZ) ** 2
        self._energy_j += power_w * (now_s - self._reported_s)
        self._reported_s = now_s
        self._scores.reports[self._node] += 1
        return Report(
            power_w=power_w,
            energy_j=self._energy_j,
            gap_s=0.0,
            rails=tuple(
                RailReport(name, share * power_w, share * self._energy_j)
                for name, share in RAIL_SHARES.items()
            ),
            freqs_khz=(CLUSTERS[0].freqs_khz[-1], round(self._freq_khz, -5)),
            utilisation=(0.05 * random.random(), self._busy_share),
            temperature_c=50 + 10 * random.random(),
            leased=leased,
            problems=tuple(problems),
            refresh_s=0.033,
            niced=(0.0, 0.0),
        )

    def _note_gap(self, now_s: float) -> None:
        scores, node, gap_s = self._scores, self._node, now_s - self._held_s
        scores.longest_gap_s[node] = max(scores.longest_gap_s[node], gap_s)
        scores.lapses[node] += gap_s >= self._silence_s

    def _run(self) -> None:
        """Work out how it serves its requests under its rule and its limit."""
        scores, node, keeper = self._scores, self._node, self.keeper
        work_share = scores.rps[node] * WORK_S / CORES * (0.9 + 0.2 * random.random())
        # A rule speeds up as the queue grows, so it keeps the cores from filling.
        speed = max(self._floor_khz / TOP_KHZ, min(work_share / 0.8, 1.0) if self._rule else 0)
        allowed = max((keeper.max_w - REST_W) / (RISE_W * work_share or 1e-9), 0.1)
        keeper.speed_share = allowed if allowed < speed else 1.0
        speed = min(speed, allowed)
        self._freq_khz = round(speed * TOP_KHZ)
        self._busy_share = min(work_share / speed, 0.98)
        stretch = 1 / (1 - self._busy_share**CORES)
        self._tasks = CORES * self._busy_share * stretch
        scores.latency_s[node] = WORK_S / speed * stretch
        scores.limit_w[node] = keeper.max_w


class Fleet:
    """This does for many sessions what an agent's main loop does for one."""

    def __init__(self, address: str, identities: dict[int, Identity], scores: Scoreboard) -> None:
        context = zmq.Context()
        context.set(zmq.MAX_SOCKETS, 2 * len(identities))
        self._scores = scores
        self._links = {node: Link(context, address, each) for node, each in identities.items()}
        self._names = {node: identity.name for node, identity in identities.items()}
        self._sessions: dict[int, Session] = {}
        self._poller = select.epoll()
        self._nodes_by_descriptor: dict[int, int] = {}
        self._watched: dict[int, zmq.Socket] = {}
        self._due_s: dict[int, float] = {}
        self._timers: list[tuple[float, int]] = []
        self._waiting = deque(identities)
        self._connecting: set[int] = set()

    def run(self) -> None:
        started_s = time.monotonic()
        while True:
            time.sleep(ROUND_S)
            for descriptor, _ in self._poller.poll(0, len(self._links)):
                self._serve(self._nodes_by_descriptor[descriptor])
            now_s = time.monotonic()
            while self._timers and self._timers[0][0] <= now_s:
                due_s, node = heapq.heappop(self._timers)
                if due_s == self._due_s[node]:
                    self._serve(node)
            room = MAX_CONNECTING - len(self._connecting)
            for _ in range(min(room, STARTS_PER_ROUND, len(self._waiting))):
                self._start(self._waiting.popleft(), started_s)

    def _start(self, node: int, started_s: float) -> None:
        """Start an agent with the queued `Hello`s and the deadline of one that began with all."""
        name, board, absent = self._names[node], Board(node, self._scores), Absent()
        parts = Parts(board, board, absent, absent, board.keeper, absent)
        hello = Hello(name, name, "run", "Odroid XU3", "measured", CLUSTERS, **ABILITIES)
        now_s = time.monotonic()
        due_s = now_s - (now_s - started_s) % DEFAULT_TIMEOUTS.silence_s
        session = self._sessions[node] = Session(hello, self._links[node], parts, due_s)
        while due_s <= now_s:
            due_s = session.on_time(due_s)
        self._connecting.add(node)
        self._serve(node)

    def _deliver(self, node: int, message: Message) -> None:
        # The controller answers with `Rejoin` once it has taken a node for silent.
        (self._scores.orders if isinstance(message, Orders) else self._scores.rejoins)[node] += 1
        self._connecting.discard(node)
        self._sessions[node].on_message(message, time.monotonic())

    def _serve(self, node: int) -> None:
        session, link = self._sessions[node], self._links[node]
        while True:
            while message := link.take():
                self._deliver(node, message)
            due_s = session.on_time(time.monotonic())
            # A send may use up the signal that a message has come.
            if not (message := link.take()):
                break
            self._deliver(node, message)
        if due_s != self._due_s.get(node):
            self._due_s[node] = due_s
            heapq.heappush(self._timers, (due_s, node))
        # A session that hears nothing replaces its socket.
        if self._watched.get(node) is not link._socket:
            self._watched[node] = link._socket
            self._nodes_by_descriptor[link.fileno()] = node
            self._poller.register(link.fileno(), select.EPOLLIN | select.EPOLLET)


def main(address: str, identities_file: str, nodes: str, first: str, end: str) -> None:
    logging.basicConfig(level=logging.WARNING)
    identities = pickle.loads(Path(identities_file).read_bytes())
    own = {node: identities[node] for node in range(int(first), int(end))}
    fleet = Fleet(address, own, Scoreboard(Path(), int(nodes)))
    # A real agent's collector has only one session to walk.
    gc.disable()
    Path(f"ready-{first}").touch()
    while not Path("start").exists():
        time.sleep(0.01)
    fleet.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
