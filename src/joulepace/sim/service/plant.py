"""Simulates a cluster of XU3s: the engine's requests, with heat, sensors and power."""

import copy
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

from joulepace import board_configs
from joulepace.controller.governor.interval import NodeView
from joulepace.controller.governor.traffic import Sample, Traffic
from joulepace.hal.mock import HEATING_C_PER_W, IDLE_C, THERMAL_LAG_S
from joulepace.hal.power_model import cluster_power_w
from joulepace.sim.load import Load
from joulepace.sim.score import Energy
from joulepace.sim.service._engine import CORES, Engine
from joulepace.sim.service.workloads import Workload
from joulepace.wire.speed_rule import RunQueue, SpeedRule

SPEC = board_configs.load("odroid-xu3")
LITTLE, BIG = SPEC.cluster
FREQS_KHZ = [mhz * 1000 for mhz in BIG.freqs_mhz]
ACTIONS_KHZ = [mhz * 1000 for mhz in BIG.actions_mhz or ()]
TOP_INDEX = len(FREQS_KHZ) - 1

# The mainline device tree's first trip point takes two steps down at 70 C, until it is 10 C cooler.
TRIP_C = 70.0
RELEASE_C = 60.0
THROTTLED_INDEX = TOP_INDEX - 2
# The rest are assumptions. A board in a rack runs this much warmer than one in the open.
RACK_RISE_C = 3.0
OFF_W = 0.3
BOOT_S = 30.0
# Leakage adds this for each degree above idle.
LEAKAGE_W_PER_C = 0.004
BACKGROUND_UTILISATION = 0.01
SENSOR_RELATIVE_STDDEV = 0.02
# The logarithm of the cost of requests drifts, with this standard deviation and time constant.
COST_DRIFT_STDDEV = 0.02
COST_DRIFT_S = 60.0

# The little cores serve nothing. A rule or a governor leaves them at their lowest frequency, and
# pinning the big ones holds them at their top.
_CONSTANT_RAILS_W = sum(SPEC.constant_rails_w.values())
_SLOW_LITTLE_W = cluster_power_w(LITTLE, LITTLE.freqs_mhz[0] * 1000, 0)
_FAST_LITTLE_W = cluster_power_w(LITTLE, LITTLE.freqs_mhz[-1] * 1000, 0)

# A node has a rule, a frequency in kHz, or None for the kernel's governor, or else the top.
NodeSetting = SpeedRule | int | None


@dataclass
class SimNode:
    """This is the state of one simulated board, apart from the requests that the engine holds."""

    name: str
    # This multiplies the workload's costs.
    slowness: float = 1.0
    # This says whether the balancer sends it requests.
    serving: bool = True
    # It is off while this is infinite, and otherwise boots until then.
    up_at_s: float = 0.0
    temperature_c: float = IDLE_C + RACK_RISE_C
    throttled: bool = False
    # A lost node is off for good.
    lost: bool = False
    in_flight: int = 0

    def set_serving(self, serving: bool) -> None:
        """Tell the balancer whether to send it requests."""
        self.serving = serving

    def set_in_flight(self, requests: int) -> None:
        """Note how many requests it is running or has queued."""
        self.in_flight = requests

    def power_off(self, for_good: bool = False) -> None:
        """Switch it off."""
        self.up_at_s = math.inf
        self.lost = self.lost or for_good

    def wake(self, now_s: float) -> None:
        """Start booting, unless it is lost, up or booting already."""
        if not self.lost:
            self.up_at_s = min(self.up_at_s, now_s + BOOT_S)

    def slow_down(self, factor: float) -> None:
        """Multiply the cost of its requests."""
        self.slowness *= factor

    def heat(self, rails_w: float, span_s: float) -> None:
        """Move its temperature towards that at which this power settles, and throttle if hot."""
        settled_c = IDLE_C + RACK_RISE_C + HEATING_C_PER_W * rails_w
        share = -math.expm1(-span_s / THERMAL_LAG_S)
        self.temperature_c += (settled_c - self.temperature_c) * share
        self.throttled = self.temperature_c >= (RELEASE_C if self.throttled else TRIP_C)


class PlantReading(NamedTuple):
    """A reading describes one run of the plant.

    A policy gets only `sample` and `nodes`, as it would from HAProxy and the agents.
    """

    sample: Sample
    nodes: list[NodeView]
    energy: Energy
    # This is the mean number of changes of frequency for each node.
    switches: float


class PlantSnapshot(NamedTuple):
    """A snapshot is all of a plant's state that changes as it runs."""

    engine: bytes
    now_s: float
    nodes: list[SimNode]
    rng_state: tuple[Any, ...]
    next_load_step: int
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
    ) -> None:
        """Make one node for each factor in `slowness`. `governor` names one of the kernel's."""
        self.now_s = 0.0
        self.nodes = [
            SimNode(f"node-{number}", factor) for number, factor in enumerate(slowness, 1)
        ]
        self._load = load
        self._governor = governor
        self._governor_floor_khz = 0
        self._held_index = TOP_INDEX
        self._niced_tasks = 0
        self._open_loop = open_loop
        self._rng = Random(f"plant {seed}")
        self._next_load_step = 0
        self._cost_drift = 0.0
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
            len(self.nodes),
            0 if open_loop else load.users_for(max(load.rates_rps)),
            governor,
            self._rng.getrandbits(64),
        )

    def run(self, until_s: float, settings: Sequence[NodeSetting]) -> PlantReading:
        """Run each node under its setting."""
        span_s = until_s - self.now_s
        decay = math.exp(-span_s / COST_DRIFT_S)
        innovation = self._rng.gauss(0, COST_DRIFT_STDDEV * math.sqrt(1 - decay**2))
        self._cost_drift = decay * self._cost_drift + innovation
        for index, (node, setting) in enumerate(zip(self.nodes, settings, strict=True)):
            self._engine.set_node(
                index,
                min(THROTTLED_INDEX if node.throttled else TOP_INDEX, self._held_index),
                node.slowness * math.exp(self._cost_drift),
                node.serving and self.is_up(node),
            )
            if isinstance(setting, SpeedRule):
                self._engine.follow_rule(index, setting)
            elif setting is None and self._governor:
                self._engine.release(index, self._governor_floor_khz)
            else:
                self._engine.pin(index, setting or FREQS_KHZ[-1])
        self._apply_load(until_s)
        self._engine.run(until_s)
        reading = self._read(span_s, settings)
        self.now_s = until_s
        return reading

    def is_up(self, node: SimNode) -> bool:
        """Return whether a node is powered and has booted."""
        return node.up_at_s <= self.now_s

    def set_serving(self, name: str, serving: bool) -> None:
        """Tell the balancer whether to send requests to a node."""
        self._node(name).set_serving(serving)

    def power_off(self, name: str) -> None:
        """Switch a node off."""
        self._node(name).power_off()

    def wake(self, name: str) -> None:
        """Start booting a node, unless it is lost, up or booting already."""
        self._node(name).wake(self.now_s)

    def lose(self, name: str) -> None:
        """Switch a node off for good."""
        self._node(name).power_off(for_good=True)

    def slow_down(self, factor: float) -> None:
        """Multiply the cost of requests on every node."""
        for node in self.nodes:
            node.slow_down(factor)

    def limit_clock(self, freq_khz: int) -> None:
        """Let no node hold more than this frequency, as under a limit on turbo."""
        self._held_index = FREQS_KHZ.index(freq_khz)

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
            self._next_load_step,
            self._cost_drift,
        )

    def restore(self, snapshot: PlantSnapshot) -> None:
        """Go back to a snapshot of this plant."""
        self._engine.restore(snapshot.engine)
        self.now_s = snapshot.now_s
        self.nodes = [copy.copy(node) for node in snapshot.nodes]
        self._rng.setstate(snapshot.rng_state)
        self._next_load_step = snapshot.next_load_step
        self._cost_drift = snapshot.cost_drift

    def _node(self, name: str) -> SimNode:
        return next(node for node in self.nodes if node.name == name)

    def _apply_load(self, until_s: float) -> None:
        """Run the engine up to each change of load before `until_s`, and make that change."""
        load = self._load
        while self._next_load_step < len(load.rates_rps):
            change_s = self._next_load_step * load.step_s
            if change_s >= until_s:
                return
            self._engine.run(max(self.now_s, change_s))
            rate_rps = load.rates_rps[self._next_load_step]
            if self._open_loop:
                self._engine.set_rate(rate_rps)
            else:
                self._engine.set_users(load.users_for(rate_rps))
            self._next_load_step += 1

    def _read(self, span_s: float, settings: Sequence[NodeSetting]) -> PlantReading:
        views = []
        boards_j = rails_j = switches = 0.0
        for index, node in enumerate(self.nodes):
            busy_core_s, big_j, switched, clock_khz, mean_khz, in_flight = self._engine.take_node(
                index
            )
            counts = self._engine.take_run_queue(index)
            node.set_in_flight(in_flight)
            # Noise is drawn for every node, so that parking one does not change that of the others.
            power_noise = self._rng.gauss(1, SENSOR_RELATIVE_STDDEV)
            busy_noise = self._rng.gauss(1, SENSOR_RELATIVE_STDDEV)
            if node.up_at_s == math.inf:
                boards_j += OFF_W * span_s
                node.heat(0.0, span_s)
                continue
            leakage_w = LEAKAGE_W_PER_C * (node.temperature_c - IDLE_C)
            setting = settings[index]
            is_pinned = isinstance(setting, int) or not (setting or self._governor)
            little_w = _FAST_LITTLE_W if is_pinned else _SLOW_LITTLE_W
            rails_w = big_j / span_s + little_w + _CONSTANT_RAILS_W + leakage_w
            node.heat(rails_w, span_s)
            rails_j += rails_w * span_s
            boards_j += (rails_w + SPEC.base_w) * span_s
            switches += switched / len(self.nodes)
            if self.is_up(node):
                busy = min(1.0, busy_noise * busy_core_s / span_s / CORES + BACKGROUND_UTILISATION)
                power_w = rails_w * power_noise + SPEC.base_w
                leased = settings[index] is not None
                # The kernel shows a cap by heat to the agent, but not a limit on turbo.
                cap_khz = FREQS_KHZ[THROTTLED_INDEX] if node.throttled and counts else None
                view = NodeView(
                    node.name,
                    min(mean_khz, cap_khz or mean_khz) if counts else clock_khz,
                    leased,
                    power_w,
                    busy,
                    CORES,
                    SPEC.name,
                    follows_rules=True,
                    run_queue=RunQueue(*counts) if counts else None,
                    clock_khz=clock_khz,
                    niced_cores=self._niced_tasks,
                    cap_khz=cap_khz,
                )
                views.append(view)
        users, arrivals, refused, answered_ms = self._engine.take_traffic()
        in_flight = sum(node.in_flight for node in self.nodes)
        traffic = Traffic(Counter(answered_ms), Counter({0: refused} if refused else {}))
        # Open arrivals bring a connection each.
        connections = in_flight if self._open_loop else users
        sample = Sample(connections, in_flight, arrivals, traffic)
        return PlantReading(sample, views, Energy(boards_j, rails_j), switches)
