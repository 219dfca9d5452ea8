"""A simulated cluster of XU3s: the engine, plus heat, sensors, and nodes that power off."""

import copy
import math
from collections import Counter
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from joulepace import board_configs
from joulepace.controller.governor.interval import NodeView
from joulepace.controller.governor.traffic import Sample, Traffic
from joulepace.hal.board import round_up
from joulepace.hal.mock import HEATING_C_PER_W, IDLE_C, THERMAL_LAG_S
from joulepace.hal.power_model import cluster_power_w
from joulepace.sim.load import Load
from joulepace.sim.score import Energy
from joulepace.sim.service._engine import CORES, Engine
from joulepace.sim.service.workloads import Workload

SPEC = board_configs.load("odroid-xu3")
LITTLE, BIG = SPEC.cluster
FREQS_KHZ = [mhz * 1000 for mhz in BIG.freqs_mhz]
ACTIONS_KHZ = [mhz * 1000 for mhz in BIG.actions_mhz or ()]
TOP = len(FREQS_KHZ) - 1

# The mainline device tree's first trip point: at 70 C, two steps down until it is 10 C cooler.
TRIP_C, RELEASE_C, THROTTLED = 70.0, 60.0, TOP - 2
# The rest are assumptions. A board in a rack runs a little warmer than one on a desk.
RACK_C = 3.0
OFF_W = 0.3
BOOT_S = 30.0
# Leakage adds this for each degree above idle.
LEAKAGE_W_PER_C = 0.004
BACKGROUND_UTILISATION = 0.01
SENSOR_NOISE = 0.02
# The cost of requests wanders by this deviation, with this memory.
WANDER, WANDER_S = 0.02, 60.0

_OTHER_RAILS_W = cluster_power_w(LITTLE, LITTLE.freqs_mhz[-1] * 1000, 0) + sum(
    SPEC.constant_rails_w.values()
)


@dataclass
class SimNode:
    name: str
    # Times the workload's costs.
    slowness: float = 1.0
    # Whether the balancer sends it requests.
    serving: bool = True
    # It is off while this is infinite, and boots until then.
    up_at_s: float = 0.0
    temperature_c: float = IDLE_C + RACK_C
    throttled: bool = False
    # It is off for good.
    lost: bool = False
    in_flight: int = 0


class NodeReading(NamedTuple):
    """`sample` and `nodes` are all that a policy gets, as from HAProxy and the agents."""

    sample: Sample
    nodes: list[NodeView]
    energy: Energy
    # For each node, on average.
    switches: float


class Plant:
    def __init__(
        self,
        workload: Workload,
        load: Load,
        open_loop: bool,
        nodes: int,
        seed: int,
        governor: str | None = None,
    ) -> None:
        self.now_s = 0.0
        self.nodes = [SimNode(f"node-{number}") for number in range(1, nodes + 1)]
        self._load = load
        self._open_loop = open_loop
        self._rng = Random(f"plant {seed}")
        self._steps = 0
        self._wander = 0.0
        idle_w = [cluster_power_w(BIG, khz, BACKGROUND_UTILISATION) for khz in FREQS_KHZ]
        core_w = [
            cluster_power_w(BIG, khz, 1 / CORES) - cluster_power_w(BIG, khz, 0) for khz in FREQS_KHZ
        ]
        self._engine = Engine(
            workload,
            workload.sizes(self._rng),
            FREQS_KHZ,
            idle_w,
            core_w,
            nodes,
            0 if open_loop else load.users_for(max(load.rates_rps)),
            governor,
            self._rng.getrandbits(64),
        )

    def run(self, until_s: float, freqs_khz: list[int | None]) -> NodeReading:
        """Each node runs at its frequency. None is the top, or else the kernel's governor."""
        span_s = until_s - self.now_s
        kept = math.exp(-span_s / WANDER_S)
        self._wander = kept * self._wander + self._rng.gauss(0, WANDER * math.sqrt(1 - kept**2))
        for index, (node, freq_khz) in enumerate(zip(self.nodes, freqs_khz, strict=True)):
            self._engine.set_node(
                index,
                FREQS_KHZ.index(round_up(FREQS_KHZ, freq_khz)) if freq_khz else TOP,
                THROTTLED if node.throttled else TOP,
                node.slowness * math.exp(self._wander),
                node.serving and node.up_at_s <= self.now_s,
            )
        self._offer_load(until_s)
        self._engine.run(until_s)
        reading = self._read(span_s, freqs_khz)
        self.now_s = until_s
        return reading

    def snapshot(self) -> tuple[bytes, dict[str, object]]:
        mutable = {"nodes": [copy.copy(node) for node in self.nodes], "_rng": copy.copy(self._rng)}
        return self._engine.snapshot(), {**vars(self), **mutable}

    def restore(self, snapshot: tuple[bytes, dict[str, object]]) -> None:
        self._engine.restore(snapshot[0])
        vars(self).update(snapshot[1])
        # The snapshot may be restored again.
        self.nodes, self._rng = [copy.copy(node) for node in self.nodes], copy.copy(self._rng)

    def _offer_load(self, until_s: float) -> None:
        load = self._load
        while self._steps < len(load.rates_rps) and self._steps * load.step_s < until_s:
            self._engine.run(max(self.now_s, self._steps * load.step_s))
            if self._open_loop:
                self._engine.set_rate(load.rates_rps[self._steps])
            else:
                self._engine.set_users(load.users_for(load.rates_rps[self._steps]))
            self._steps += 1

    def _read(self, span_s: float, freqs_khz: list[int | None]) -> NodeReading:
        views = []
        boards_j = rails_j = switches = 0.0
        for index, node in enumerate(self.nodes):
            busy_core_s, big_j, switched, ran_khz, node.in_flight = self._engine.take_node(index)
            # Drawn for every node, so that parking one does not change what the others meet.
            power_noise, busy_noise = (self._rng.gauss(1, SENSOR_NOISE) for _ in range(2))
            if node.up_at_s == math.inf:
                boards_j += OFF_W * span_s
                _heat(node, 0.0, span_s)
                continue
            leakage_w = LEAKAGE_W_PER_C * (node.temperature_c - IDLE_C)
            rails_w = big_j / span_s + _OTHER_RAILS_W + leakage_w
            _heat(node, rails_w, span_s)
            rails_j += rails_w * span_s
            boards_j += (rails_w + SPEC.base_w) * span_s
            switches += switched / len(self.nodes)
            if node.up_at_s <= self.now_s:
                busy = min(1.0, busy_noise * busy_core_s / span_s / CORES + BACKGROUND_UTILISATION)
                power_w = rails_w * power_noise + SPEC.base_w
                leased = freqs_khz[index] is not None
                views.append(NodeView(node.name, ran_khz, leased, power_w, busy, CORES, SPEC.name))
        users, arrivals, refused, answered_ms = self._engine.take_traffic()
        in_flight = sum(node.in_flight for node in self.nodes)
        traffic = Traffic(Counter(answered_ms), Counter({0: refused} if refused else {}))
        # Open arrivals bring a connection each.
        sample = Sample(in_flight if self._open_loop else users, in_flight, arrivals, traffic)
        return NodeReading(sample, views, Energy(boards_j, rails_j), switches)


def _heat(node: SimNode, rails_w: float, span_s: float) -> None:
    settled_c = IDLE_C + RACK_C + HEATING_C_PER_W * rails_w
    node.temperature_c += (settled_c - node.temperature_c) * -math.expm1(-span_s / THERMAL_LAG_S)
    node.throttled = node.temperature_c >= (RELEASE_C if node.throttled else TRIP_C)
