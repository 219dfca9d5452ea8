"""The live testbed: HAProxy, back ends, agents, a controller and clients, all on loopback."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random

from joulepace.controller.governor.policies.parameters import LearningSettings
from joulepace.controller.governor.traffic import LatencyTarget
from joulepace.sim.load import Load
from joulepace.sim.score import Energy, Score, Scorecard
from joulepace.sim.series import Series, series_of
from joulepace.sim.testbed import haproxy, sites
from joulepace.sim.testbed.clients import Clients
from joulepace.sim.testbed.mock_fleet import MockFleet, open_rig
from joulepace.sim.testbed.processes import find_program, free_port
from joulepace.wire.status import LearnedState


@dataclass(frozen=True)
class TestbedPlan:
    # "modelled", "wordpress" or "inference".
    workload: str
    onnx_path: Path | None
    shape: Sequence[float]
    # As a share of the site's capacity at full speed.
    peak: float
    duration_s: float
    think_s: float
    objective: LatencyTarget
    interval_s: float
    nodes: int
    open_loop: bool
    use_log: bool
    freqs_mhz: Sequence[float] | None
    seed: int


@dataclass(frozen=True)
class TestbedResult:
    policy: str
    whole: Score
    last_third: Score
    # In the interval that holds the highest load.
    peak_latency_ms: float | None
    mean_freq_khz: int
    learned: tuple[LearnedState, ...]
    series: Series


def run_testbed(
    plan: TestbedPlan, policies: Sequence[str], progress: Callable[[str, float], object]
) -> list[TestbedResult]:
    """Each policy starts blank. `progress` gets its name, and the seconds replayed so far."""
    program = find_program("haproxy", "haproxy")
    with open_rig(plan.nodes) as rig, contextlib.ExitStack() as stack:
        if plan.workload == "modelled":
            site = sites.start_modelled(rig, plan.seed)
        else:
            site = sites.start_real(rig, plan.onnx_path, stack)
        port, path = free_port(), rig.folder / "haproxy.cfg"
        path.write_text(haproxy.configuration(port, rig.stats_socket.name, rig.log_port, site))
        rig.children.start("haproxy", [program, "-db", "-f", path])
        peak_rps, step_s = (
            plan.peak * site.cores / site.request_s,
            plan.duration_s / len(plan.shape),
        )
        load = Load.scaled(plan.shape, peak_rps, step_s, plan.think_s + site.request_s)
        return [_Replay(plan, rig, port, load, progress).run(policy) for policy in policies]


class _Replay:
    def __init__(
        self,
        plan: TestbedPlan,
        rig: MockFleet,
        port: int,
        load: Load,
        progress: Callable[[str, float], object],
    ) -> None:
        self._plan = plan
        self._rig = rig
        self._port = port
        self._load = load
        self._progress = progress
        self._scorecard = Scorecard(plan.objective, plan.interval_s)
        self._freqs_khz: list[int] = []

    def run(self, policy: str) -> TestbedResult:
        plan, load, scorecard = self._plan, self._load, self._scorecard
        service = {
            "policy": policy,
            "target_ms": plan.objective.target_ms,
            "statistic": plan.objective.statistic,
            "interval_s": plan.interval_s,
            "freqs_mhz": plan.freqs_mhz,
            # Open-loop clients keep spare connections, whose number says nothing about the load.
            "load": "requests" if plan.open_loop else "connections",
        }
        with self._rig.controller(service, plan.use_log):
            start, turn, end = asyncio.run(self._replay(policy))
            learned = self._rig.status().services[0].learned
        peak_step = load.rates_rps.index(max(load.rates_rps))
        return TestbedResult(
            policy,
            whole=scorecard.score(0, plan.duration_s, start, end),
            last_third=scorecard.score(plan.duration_s * 2 / 3, plan.duration_s, turn, end),
            peak_latency_ms=scorecard.latency_ms_at((peak_step + 0.5) * load.step_s),
            mean_freq_khz=sum(self._freqs_khz) // len(self._freqs_khz),
            learned=learned,
            series=series_of(
                scorecard.moments(plan.duration_s), plan.interval_s, LearningSettings()
            ),
        )

    async def _replay(self, policy: str) -> list[Energy]:
        """Returns the energy so far at the start, at two thirds and at the end."""
        plan, rig = self._plan, self._rig
        started_s = rig.wait_for_interval(plan.interval_s)
        energies = [rig.energy()]
        clients = Clients(
            self._port, self._load, self._scorecard, Random(plan.seed), plan.think_s, started_s
        )
        task = asyncio.create_task(clients.run_open() if plan.open_loop else clients.run_closed())
        for mark_s in (plan.duration_s * 2 / 3, plan.duration_s):
            while clients.now_s < mark_s:
                # Out of step with the samples, so that the mean frequency has no bias.
                await clients.sleep_until(min(mark_s, clients.now_s + 0.137))
                rig.children.check()
                freqs_khz = [cluster.current_khz() for cluster in rig.clusters]
                self._freqs_khz += freqs_khz
                self._scorecard.add_freqs(clients.now_s, freqs_khz)
                self._progress(policy, clients.now_s)
            energies.append(await asyncio.to_thread(rig.energy))
        await task
        return energies
