"""The demo's first half: a real controller and agents govern a simulated site."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from joulepace.controller.governor.traffic import Objective
from joulepace.sim.fake_haproxy import FakeHaproxy
from joulepace.sim.load import Load
from joulepace.sim.rig import Rig, big_cluster, open_rig
from joulepace.sim.score import Score, Scorecard
from joulepace.sim.server import capacity_rps
from joulepace.sim.simulated_site import SimulatedSite
from joulepace.wire.messages import LearnedState

NODES = 4
OBJECTIVE = Objective(target_ms=80.0)
INTERVAL_S = 0.2
# The site's clock runs this much faster, so that a short interval still holds many requests.
SPEED = 10
STEP_S = 0.005
DAY = Load.scaled([0.3, 0.5, 0.7, 1.0, 0.7, 0.5], 0.7 * capacity_rps(NODES), duration_s=6.0)
LEARNING_DAYS = 6
DURATION_S = (1 + LEARNING_DAYS) * DAY.duration_s


@dataclass(frozen=True)
class Governed:
    """Each score is for one day of the same load."""

    full_speed: Score
    days: tuple[Score, ...]
    learned: tuple[LearnedState, ...]


def run_governing(progress: Callable[[float], object]) -> Governed:
    """`progress` gets the seconds that have passed since its last call."""
    site = SimulatedSite(NODES, Random())
    service = {"target_ms": OBJECTIVE.target_ms, "interval_s": INTERVAL_S}
    with (
        open_rig(NODES) as rig,
        contextlib.closing(FakeHaproxy(site, rig.stats_socket, rig.log_port)) as balancer,
    ):
        with rig.controller({**service, "policy": "performance"}):
            full_speed = _run_day(rig, site, balancer, progress)
        with rig.controller({**service, "policy": "isit-tql"}):
            days = tuple(_run_day(rig, site, balancer, progress) for _ in range(LEARNING_DAYS))
            return Governed(full_speed, days, rig.status().services[0].learned)


def _run_day(
    rig: Rig, site: SimulatedSite, balancer: FakeHaproxy, progress: Callable[[float], object]
) -> Score:
    clusters = [big_cluster(state_dir) for state_dir in rig.state_dirs]
    scorecard = Scorecard(OBJECTIVE, INTERVAL_S)
    start = rig.energy()
    started_s, site_started_s = time.monotonic(), site.now_s
    time_s = 0.0
    while time_s < DAY.duration_s:
        time.sleep(STEP_S)
        before_s, time_s = time_s, min(time.monotonic() - started_s, DAY.duration_s)
        freqs_khz = [cluster.current_khz() for cluster in clusters]
        for latency_s in site.advance(
            site_started_s + time_s * SPEED, DAY.users(before_s), freqs_khz
        ):
            balancer.log(latency_s)
            scorecard.add(max(0.0, site.now_s - latency_s - site_started_s) / SPEED, latency_s)
        for cluster, server in zip(clusters, site.servers, strict=True):
            cluster.add_work(server.take_busy_core_s() / SPEED)
        progress(time_s - before_s)
    return scorecard.score(0, DAY.duration_s, start, rig.energy())
