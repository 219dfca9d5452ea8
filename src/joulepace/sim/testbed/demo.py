"""In the demo's first half, a real controller and real agents govern a simulated site."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

from joulepace.controller.governor.policies.parameters import LearningSettings
from joulepace.controller.governor.traffic import LatencyTarget
from joulepace.sim.score import Score, Scorecard
from joulepace.sim.series import Moment, Series, series_of
from joulepace.sim.service.plant import Plant
from joulepace.sim.service.scenario import Scenario
from joulepace.sim.service.workloads import WORKLOADS
from joulepace.sim.testbed.fake_haproxy import FakeHaproxy
from joulepace.sim.testbed.mock_fleet import MockFleet, open_fleet
from joulepace.sim.trace import Trace
from joulepace.wire.status import LearnedState

NODES = 4
TARGET = LatencyTarget(WORKLOADS["wordpress"].target_ms)
INTERVAL_S = 0.2
BASELINE = "schedutil"
STEP_S = 0.005
# This is the relative load through one day, which lasts `DAY_S`.
DAY_SHAPE = [0.3, 0.5, 0.7, 1.0, 0.7, 0.5]
DAY_S = 6.0
DAYS_BY_POLICY = {BASELINE: 1, "isit-tql": 4, "model": 2}
DURATION_S = sum(DAYS_BY_POLICY.values()) * DAY_S


@dataclass(frozen=True)
class DemoResult:
    """This is how one policy did in the demo. Its fields are keys of `demo --json`."""

    policy: str
    # Every day has the same load.
    days: tuple[Score, ...]
    learned: tuple[LearnedState, ...]
    series: Series


def run_governing(progress: Callable[[float], object]) -> list[DemoResult]:
    """Run each policy for its days. `progress` gets the seconds since its last call."""
    load = Trace(DAY_SHAPE * sum(DAYS_BY_POLICY.values()), DAY_S / len(DAY_SHAPE))
    plant = Scenario(
        WORKLOADS["wordpress"], TARGET, load, intervals=0, nodes=NODES, peak=0.65
    ).plant(0)
    service = {"target_ms": TARGET.target_ms, "interval_s": INTERVAL_S}
    results = []
    with (
        open_fleet(NODES) as (fleet, _),
        contextlib.closing(FakeHaproxy(fleet.stats_socket, fleet.log_port)) as balancer,
    ):
        for policy, count in DAYS_BY_POLICY.items():
            with fleet.controller(policy, BASELINE, service):
                days = [_run_day(fleet, plant, balancer, progress) for _ in range(count)]
                learned = fleet.status().services[0].learned
            moments = [moment for _, day_moments in days for moment in day_moments]
            series = series_of(moments, INTERVAL_S, LearningSettings())
            results.append(DemoResult(policy, tuple(score for score, _ in days), learned, series))
    return results


def _run_day(
    fleet: MockFleet, plant: Plant, balancer: FakeHaproxy, progress: Callable[[float], object]
) -> tuple[Score, list[Moment]]:
    """Simulate the site for a day at the boards' frequencies, and load the boards to match."""
    clusters = fleet.clusters
    scorecard = Scorecard(TARGET, INTERVAL_S)
    started_s = fleet.wait_for_interval(INTERVAL_S)
    start_energy = fleet.energy()
    site_started_s = plant.now_s
    time_s = 0.0
    while time_s < DAY_S:
        time.sleep(STEP_S)
        before_s = time_s
        time_s = min(time.monotonic() - started_s, DAY_S)
        freqs_khz: list[int | None] = [cluster.current_khz() for cluster in clusters]
        reading = plant.run(site_started_s + time_s, freqs_khz)
        balancer.publish(reading.sample)
        scorecard.add_traffic(before_s, reading.sample.traffic)
        scorecard.add_freqs(before_s, freqs_khz)
        for cluster, view, node in zip(clusters, reading.nodes, plant.nodes, strict=True):
            cluster.add_work((view.utilisation or 0.0) * view.cores * (time_s - before_s))
            cluster.set_runnable(node.in_flight)
        progress(time_s - before_s)
    end_energy = fleet.energy()
    # The site stands still until its next day, and the boards must not see a standing queue.
    for cluster in clusters:
        cluster.set_runnable(0)
    return scorecard.score(0, DAY_S, start_energy, end_energy), scorecard.moments(DAY_S)
