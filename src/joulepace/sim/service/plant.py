"""Simulates a cluster of boards: the engine's requests, with heat, sensors and power."""

import bisect
import copy
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

from joulepace.controller.governor.interval import NodeView, make_of
from joulepace.controller.governor.traffic import Sample, Traffic
from joulepace.sim.load import Load
from joulepace.sim.score import Energy
from joulepace.sim.service._engine import CORES, Engine
from joulepace.sim.service.boards import BACKGROUND_UTILISATION, DEFAULT_BOARD, SimBoard
from joulepace.sim.service.node import SimNode
from joulepace.sim.service.workloads import Workload
from joulepace.wire.power_limiter import NodeState
from joulepace.wire.speed_rule import RunQueue, SpeedRule

# These are assumptions.
SENSOR_RELATIVE_STDDEV = 0.02
# The logarithm of the cost of requests drifts, with this standard deviation and time constant.
COST_DRIFT_STDDEV = 0.02
COST_DRIFT_S = 60.0

# A node has a rule, a frequency in kHz, or None for the kernel's governor, or else the top.
NodeSetting = SpeedRule | int | None


@dataclass
class Usage:
    """This is what one node has used over some time."""

    span_s: float = 0.0
    boards_j: float = 0.0
    rails_j: float = 0.0
    busy_core_s: float = 0.0
    batch_core_s: float = 0.0

    def add(self, other: "Usage") -> None:
        self.span_s += other.span_s
        self.boards_j += other.boards_j
        self.rails_j += other.rails_j
        self.busy_core_s += other.busy_core_s
        self.batch_core_s += other.batch_core_s


class PlantReading(NamedTuple):
    """A reading describes the plant since the reading before.

    A policy gets only a sample and `nodes`, as it would from HAProxy and the agents.
    """

    # There is one for each service.
    samples: list[Sample]
    nodes: list[NodeView]
    energy: Energy
    # This is the mean number of changes of frequency for each node.
    switches: float
    # Requests left the first idle on the nodes that were up, and batch work took the second.
    idle_core_s: float
    batch_core_s: float

    @property
    def sample(self) -> Sample:
        """Return the first service's sample."""
        return self.samples[0]


class PlantSnapshot(NamedTuple):
    """A snapshot is all of a plant's state that changes as it runs."""

    engine: bytes
    now_s: float
    nodes: list[SimNode]
    rng_state: tuple[Any, ...]
    next_load_steps: tuple[int, ...]
    cost_drift: float


class Plant:
    """The plant is the system under control: simulated boards behind a balancer, and their load."""

    def __init__(
        self,
        workload: Workload,
        load: Load,
        open_loop: bool,
        slowness: Sequence[float],
        seed: int,
        governor: str | None = None,
        boards: Sequence[SimBoard] = (),
        others: Sequence[tuple[Workload, Load]] = (),
        round_robin: bool = False,
    ) -> None:
        """Make one node for each factor in `slowness`. `governor` names one of the kernel's.

        The nodes are XU3s unless `boards` says otherwise. The `others` are further services on all
        of them, with open arrivals. The balancer picks the least busy node, or goes `round_robin`.
        """
        self.now_s = 0.0
        workloads = [workload, *(other for other, _ in others)]
        self.loads = [load, *(other for _, other in others)]
        pairs = zip(boards or [DEFAULT_BOARD] * len(slowness), slowness, strict=True)
        self.nodes = [
            SimNode(f"node-{number}", board, factor * board.slowness, (1,) * len(workloads))
            for number, (board, factor) in enumerate(pairs, 1)
        ]
        self._governor = governor
        self._governor_floor_khz = 0
        self._held_khz = math.inf
        self._niced_tasks = 0
        self._open_loop = open_loop
        self._rng = Random(f"plant {seed}")
        # The limiters' readings have noise of their own, so that a budget changes no other.
        self._limiter_rng = Random(f"limiter {seed}")
        self._next_load_steps = [0] * len(workloads)
        self._cost_drift = 0.0
        self._settings: Sequence[NodeSetting] = ()
        self._usages = [Usage() for _ in self.nodes]
        first_sizes = workload.sizes(self._rng)
        self._engine = Engine(
            workloads,
            [first_sizes, *(other.sizes(Random(f"sizes {seed}")) for other in workloads[1:])],
            [(node.board.freqs_khz, node.board.idle_w, node.board.core_w) for node in self.nodes],
            0 if open_loop else load.users_for(max(load.rates_rps)),
            governor,
            self._rng.getrandbits(64),
            round_robin,
        )

    def run(self, until_s: float, settings: Sequence[NodeSetting]) -> PlantReading:
        """Run each node under its setting, and read the plant."""
        self.advance(until_s, settings)
        return self.read()

    def advance(self, until_s: float, settings: Sequence[NodeSetting]) -> list[Usage]:
        """Run each node under its setting, step any limiters, and return what each has used."""
        span_s = until_s - self.now_s
        decay = math.exp(-span_s / COST_DRIFT_S)
        innovation = self._rng.gauss(0, COST_DRIFT_STDDEV * math.sqrt(1 - decay**2))
        self._cost_drift = decay * self._cost_drift + innovation
        self._settings = settings
        for index, (node, setting) in enumerate(zip(self.nodes, settings, strict=True)):
            self._set_node(index, node, setting)
        self._apply_loads(until_s)
        self._engine.run(until_s)
        usages = [self._use(index, node, span_s) for index, node in enumerate(self.nodes)]
        for total, usage in zip(self._usages, usages, strict=True):
            total.add(usage)
        self.now_s = until_s
        return usages

    def read(self) -> PlantReading:
        """Return what has happened since the last reading."""
        usages, self._usages = self._usages, [Usage() for _ in self.nodes]
        views = []
        switches = idle_core_s = 0.0
        services = range(len(self.loads))
        in_flight = [0] * len(services)
        for index, (node, usage) in enumerate(zip(self.nodes, usages, strict=True)):
            view, switched = self._view(index, node, usage)
            open_requests = [self._engine.server(index, service)[0] for service in services]
            in_flight = [total + more for total, more in zip(in_flight, open_requests, strict=True)]
            node.set_in_flight(sum(open_requests))
            if view:
                views.append(view)
                switches += switched / len(self.nodes)
                idle_core_s += CORES * usage.span_s - usage.busy_core_s
        return PlantReading(
            [self._sample(service, in_flight[service]) for service in services],
            views,
            Energy(sum(each.boards_j for each in usages), sum(each.rails_j for each in usages)),
            switches,
            idle_core_s,
            sum(usage.batch_core_s for usage in usages),
        )

    def server(self, index: int, service: int) -> tuple[int, int, float]:
        """Return a service's open requests on a node, and its requests and core seconds so far."""
        return self._engine.server(index, service)

    def is_up(self, node: SimNode) -> bool:
        """Return whether a node is powered and has booted."""
        return node.up_at_s <= self.now_s

    def slow_down(self, factor: float) -> None:
        """Multiply the cost of requests on every node."""
        for node in self.nodes:
            node.slow_down(factor)

    def limit_clock(self, freq_khz: int) -> None:
        """Let no node hold more than this frequency, as under a limit on turbo."""
        self._held_khz = freq_khz

    def raise_governor_floor(self, freq_khz: int) -> None:
        """Keep the kernel's governor at or above this frequency, as `scaling_min_freq` does."""
        self._governor_floor_khz = freq_khz

    def set_tasks(self, niced: int = 0, workers: int = 1 << 20) -> None:
        """Add niced tasks to each node, and let the service have at most so many of its own.

        They change only what a rule counts. The niced ones take no core and no power.
        """
        self._niced_tasks = niced
        self._engine.set_tasks(niced, workers)

    def snapshot(self) -> PlantSnapshot:
        """Return the present state, to which `restore` can go back any number of times."""
        return PlantSnapshot(
            self._engine.snapshot(),
            self.now_s,
            [copy.copy(node) for node in self.nodes],
            self._rng.getstate(),
            tuple(self._next_load_steps),
            self._cost_drift,
        )

    def restore(self, snapshot: PlantSnapshot) -> None:
        """Go back to a snapshot of this plant."""
        self._engine.restore(snapshot.engine)
        self.now_s = snapshot.now_s
        self.nodes = [copy.copy(node) for node in snapshot.nodes]
        self._rng.setstate(snapshot.rng_state)
        self._next_load_steps = list(snapshot.next_load_steps)
        self._cost_drift = snapshot.cost_drift

    def _set_node(self, index: int, node: SimNode, setting: NodeSetting) -> None:
        freqs_khz, is_up = node.board.freqs_khz, self.is_up(node)
        held_index = max(bisect.bisect_right(freqs_khz, self._held_khz) - 1, 0)
        batch_share = node.batch_share if is_up else 0.0
        self._engine.set_node(
            index,
            min(node.cap_index, held_index),
            node.slowness * math.exp(self._cost_drift),
            batch_share,
            node.weights if is_up else (0,) * len(node.weights),
        )
        if is_up and isinstance(setting, SpeedRule):
            self._engine.follow_rule(index, setting)
        elif is_up and setting is None and self._governor:
            # To the kernel, batch work is load like any other.
            self._engine.release(index, freqs_khz[-1] if batch_share else self._governor_floor_khz)
        else:
            self._engine.pin(index, setting if isinstance(setting, int) else freqs_khz[-1])

    def _apply_loads(self, until_s: float) -> None:
        """Run the engine up to each change of load before `until_s`, and make that change."""
        steps = self._next_load_steps
        while True:
            changes = [
                (step * load.step_s, service)
                for service, (step, load) in enumerate(zip(steps, self.loads, strict=True))
                if step < len(load.rates_rps)
            ]
            change_s, service = min(changes, default=(math.inf, 0))
            if change_s >= until_s:
                return
            self._engine.run(max(self.now_s, change_s))
            rate_rps = self.loads[service].rates_rps[steps[service]]
            if self._open_loop or service > 0:
                self._engine.set_rate(rate_rps, service)
            else:
                self._engine.set_users(self.loads[service].users_for(rate_rps))
            steps[service] += 1

    def _use(self, index: int, node: SimNode, span_s: float) -> Usage:
        """Work out a node's energy in the step that has just run, and let its limiter see that."""
        big_j, busy_core_s, batch_core_s, khz_s = self._engine.take_energy(index)
        board, setting = node.board, self._settings[index]
        if not self.is_up(node):
            power_w = node.down_w(self.now_s)
            rails_w = max(power_w - board.base_w, 0.0)
            node.heat(rails_w, span_s)
            return Usage(span_s, power_w * span_s, rails_w * span_s)
        # The other cores serve nothing. A rule or a governor leaves them at their lowest frequency,
        # and pinning holds them at their top, except on a node that is parked.
        is_pinned = isinstance(setting, int) or not (setting or self._governor)
        is_fast = is_pinned and any(node.weights)
        rails_w = big_j / span_s + (board.fast_rails_w if is_fast else board.slow_rails_w)
        rails_w += node.leakage_w
        node.heat(rails_w, span_s)
        if node.limiter:
            power_w = rails_w * self._limiter_rng.gauss(1, SENSOR_RELATIVE_STDDEV) + board.base_w
            busy_share = (busy_core_s + batch_core_s) / span_s / CORES
            speed = khz_s / span_s / board.freqs_khz[-1]
            node.limiter.step(NodeState(power_w, busy_share, speed, node.has_batch, span_s))
        return Usage(
            span_s, (rails_w + board.base_w) * span_s, rails_w * span_s, busy_core_s, batch_core_s
        )

    def _view(self, index: int, node: SimNode, usage: Usage) -> tuple[NodeView | None, int]:
        """Return what a node's agent would show, if it runs, and its changes of frequency."""
        busy_core_s, switched, clock_khz, mean_khz = self._engine.take_node(index)
        counts = self._engine.take_run_queue(index)
        # Noise is drawn for every node, so that parking one does not change that of the others.
        power_noise = self._rng.gauss(1, SENSOR_RELATIVE_STDDEV)
        busy_noise = self._rng.gauss(1, SENSOR_RELATIVE_STDDEV)
        if node.up_at_s > self.now_s - usage.span_s:
            return None, 0
        board, span_s = node.board, usage.span_s
        # The kernel shows a cap by heat or by a budget to the agent, but not a limit on turbo.
        is_capped = counts and node.cap_index < len(board.freqs_khz) - 1
        cap_khz = board.freqs_khz[node.cap_index] if is_capped else None
        view = NodeView(
            node.name,
            min(mean_khz, cap_khz or mean_khz) if counts else clock_khz,
            self._settings[index] is not None,
            usage.rails_j / span_s * power_noise + board.base_w,
            min(1.0, busy_noise * busy_core_s / span_s / CORES + BACKGROUND_UTILISATION),
            CORES,
            board.name,
            follows_rules=True,
            run_queue=RunQueue(*counts) if counts else None,
            clock_khz=clock_khz,
            niced_cores=self._niced_tasks + usage.batch_core_s / span_s,
            cap_khz=cap_khz,
            top_khz=board.freqs_khz[-1],
            lowest_khz=board.freqs_khz[0],
            make=make_of(board.name, CORES, board.freqs_khz[-1]),
        )
        return view, switched

    def _sample(self, service: int, in_flight: int) -> Sample:
        users, arrivals, refused, answered_ms = self._engine.take_traffic(service)
        traffic = Traffic(Counter(answered_ms), Counter({0: refused} if refused else {}))
        # Open arrivals bring a connection each.
        connections = in_flight if self._open_loop or service > 0 else users
        return Sample(connections, in_flight, arrivals, traffic)
