"""A site with no HTTP in it: model servers and users, stepped in simulated time."""

import heapq
import math
from collections.abc import Iterator, Sequence
from random import Random

from joulepace.sim.load import THINK_S
from joulepace.sim.server import Server


class SimulatedSite:
    """Closed-loop users, and a balancer that picks the server with the fewest requests."""

    def __init__(self, nodes: int, rng: Random) -> None:
        self.now_s = 0.0
        self.begun = 0
        self.in_flight = [0] * nodes
        # A job is the time at which it was sent.
        self.servers: list[Server[float]] = [Server(rng, 0.0) for _ in range(nodes)]
        self._rng = rng
        self._thinking_until_s: list[float] = []

    @property
    def users(self) -> int:
        return len(self._thinking_until_s) + sum(self.in_flight)

    def advance(self, to_s: float, users: int, freqs_khz: Sequence[int]) -> Iterator[float]:
        """Run until `to_s`, yielding the latency of each request as it ends."""
        thinking = self._thinking_until_s
        while self.users < users:
            self._think()
        while thinking and self.users > users:
            thinking.pop()
        while self.now_s < to_s:
            ends_s = map(Server.next_end_s, self.servers, freqs_khz)
            self.now_s = min(to_s, thinking[0] if thinking else math.inf, *ends_s)
            for node, server in enumerate(self.servers):
                for sent_s in server.advance(self.now_s, freqs_khz[node]):
                    self.in_flight[node] -= 1
                    self._think()
                    yield self.now_s - sent_s
            if thinking and thinking[0] <= self.now_s:
                heapq.heappop(thinking)
                self._send()

    def _think(self) -> None:
        heapq.heappush(self._thinking_until_s, self.now_s + self._rng.expovariate(1 / THINK_S))

    def _send(self) -> None:
        nodes = len(self.servers)
        in_turn = ((self.begun + offset) % nodes for offset in range(nodes))
        node = min(in_turn, key=self.in_flight.__getitem__)
        self.begun += 1
        self.in_flight[node] += 1
        self.servers[node].submit(self.now_s)
