"""Simulates a loop in two levels, with the real dispatcher and the real queue of each node."""

import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from random import Random

import numpy as np
from numpy.typing import NDArray

from joulepace.pool.scheduling._autotuner import Autotuner
from joulepace.pool.scheduling._dispatcher import Dispatcher
from joulepace.pool.scheduling._observer import CallRecord
from joulepace.pool.scheduling.chunk_limits import ChunkLimits
from joulepace.sim.loops.cluster import ClusterState, TransportCosts
from joulepace.worker.node.node_queue import NodeQueue


@dataclass(frozen=True)
class RelayCosts:
    """Holds the times that a node's relay adds."""

    # The relay takes this to hand out one range and take in its result.
    range_s: float
    # A message between it and a worker takes this long in either direction.
    delay_s: float
    # The pool takes this for each node in each call, to bring its workers up to date.
    opening_s: float = 0.0


class TwoLevelLoop:
    """Runs the calls of one loop under `auto`, on nodes that have `width` workers each."""

    def __init__(
        self, nodes: int, width: int, costs: TransportCosts, relay_costs: RelayCosts
    ) -> None:
        self._nodes = list(range(nodes))
        self._width = width
        self._costs = costs
        self._relay_costs = relay_costs
        autotuner = Autotuner("auto", ChunkLimits(), False, Random(0)).for_nodes()
        assert autotuner
        self._autotuner = autotuner

    def run(self, state: ClusterState, costs_s: NDArray[np.float64]) -> CallRecord:
        """Run one call, whose iterations take `costs_s` on a worker of speed 1."""
        technique = self._autotuner.choose(len(costs_s), self._nodes)
        assert technique
        dispatcher = self._autotuner.dispatcher(technique, self._nodes, 0.0)
        dispatcher.serve_nodes()
        # A real loop knows the mean time of an iteration from its first call, in one level.
        queues = [
            NodeQueue[None](
                range(node * self._width, (node + 1) * self._width), costs_s.mean(), 1, len(costs_s)
            )
            for node in self._nodes
        ]
        call = _Call(dispatcher, queues, self._costs, self._relay_costs, state, costs_s)
        return self._autotuner.on_parallel(dispatcher, *call.run())


class _Call:
    """Holds the events of one call. The dispatcher and each relay do one thing at a time."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        queues: list[NodeQueue[None]],
        costs: TransportCosts,
        relay_costs: RelayCosts,
        state: ClusterState,
        costs_s: NDArray[np.float64],
    ) -> None:
        self._dispatcher = dispatcher
        self._queues = queues
        self._costs = costs
        self._relay_costs = relay_costs
        self._speeds = state.speeds
        self._delays_s = itertools.cycle(state.delays_s)
        self._cumulative_s = np.append(0.0, costs_s.cumsum())
        self._events: list[tuple[float, int, Callable[[float], None]]] = []
        self._order = itertools.count()
        self._now_s = costs.call_s
        self._away_s = 0.0
        self._relay_free_s = [0.0] * len(queues)
        # Messages keep their order on each link, which is known by a node and a direction.
        self._last_arrival_s: dict[tuple[int, bool], float] = {}
        self._workers_with_arguments: set[int] = set()

    def run(self) -> tuple[float, float]:
        """Return the time of the call, and for how much of it the dispatcher waited."""
        self._assign()
        while not self._dispatcher.done:
            time_s, _, action = heapq.heappop(self._events)
            action(time_s)
        return self._now_s, self._away_s

    def _at(self, time_s: float, action: Callable[[float], None]) -> None:
        heapq.heappush(self._events, (time_s, next(self._order), action))

    def _send(self, link: tuple[int, bool], sent_s: float, action: Callable[[float], None]) -> None:
        arrival_s = max(sent_s + next(self._delays_s), self._last_arrival_s.get(link, 0.0))
        self._last_arrival_s[link] = arrival_s
        self._at(arrival_s, action)

    def _assign(self) -> None:
        for node, chunk in self._dispatcher.assign(self._now_s):
            self._now_s += self._costs.send_s
            if (node, True) not in self._last_arrival_s:
                self._now_s += self._relay_costs.opening_s
            self._send(
                (node, True), self._now_s, partial(self._on_chunk, node, chunk.start, chunk.stop)
            )

    def _on_answer(self, node: int, seconds: float | None, arrival_s: float) -> None:
        """Take a node's result, or with None its request."""
        self._away_s += max(arrival_s - self._now_s, 0.0)
        self._now_s = max(self._now_s, arrival_s) + self._costs.receive_s
        if seconds is None:
            self._dispatcher.on_request(node)
        else:
            self._dispatcher.on_result(node, [seconds], self._now_s)
        self._assign()

    def _on_chunk(self, node: int, start: int, stop: int, now_s: float) -> None:
        self._queues[node].add(start, stop)
        self._proceed(node, now_s)

    def _on_range(self, node: int, worker: int, seconds: float, now_s: float) -> None:
        self._queues[node].on_result(worker, seconds, None)
        self._proceed(node, now_s)

    def _proceed(self, node: int, now_s: float) -> None:
        """Do what `SharedCall.proceed` does. Half of a range's cost comes before it, half after."""
        costs, queue = self._costs, self._queues[node]
        half_s, delay_s = self._relay_costs.range_s / 2, self._relay_costs.delay_s
        now_s = max(now_s, self._relay_free_s[node]) + half_s
        for worker, start, stop in queue.assign():
            now_s += half_s
            work_s = costs.piece_s + self._cumulative_s[stop] - self._cumulative_s[start]
            other_s = costs.chunk_s + (
                0 if worker in self._workers_with_arguments else costs.setup_s
            )
            self._workers_with_arguments.add(worker)
            speed = self._speeds[worker]
            end_s = now_s + 2 * delay_s + (work_s + other_s) / speed
            self._at(end_s, partial(self._on_range, node, worker, work_s / speed))
        answers: list[float | None] = [
            chunk.computing_s / queue.width for chunk in queue.take_finished()
        ]
        if queue.should_ask():
            answers.append(None)
        for seconds in answers:
            now_s += costs.send_s
            self._send((node, False), now_s, partial(self._on_answer, node, seconds))
        self._relay_free_s[node] = now_s
