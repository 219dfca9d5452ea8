"""This benchmark runs every schedule on the six loads, on simulated racks of boards."""

import argparse
from random import Random
from statistics import fmean

from loads import LOADS, Steps
from table import SCHEDULES, show

import joulepace
from joulepace.sim.loops.cluster import (
    ClusterState,
    SimulatedCluster,
    SimulatedLoop,
    TransportCosts,
)

# These costs are assumed, for Python on boards with Ethernet between them.
COSTS = TransportCosts(
    call_s=100e-6,
    receive_s=20e-6,
    send_s=20e-6,
    delay_s=150e-6,
    setup_s=100e-6,
    chunk_s=50e-6,
    piece_s=10e-6,
)
# A loop has this many iterations, which take this long on average on a big core.
ITERATIONS = 4096
ITERATION_S = 1e-3
QTM_ITERATIONS = 1501
QTM_ITERATION_S = 1e-4


def rack(workers: int, seed: int) -> SimulatedCluster:
    """Return boards of four little and four big cores, each of which is disturbed at times."""
    rng = Random(f"rack {seed}")
    little = min(4, workers // 2)
    speeds = [
        (0.4 if rank % (2 * little) < little else 1) * rng.uniform(0.9, 1.1)
        for rank in range(workers)
    ]
    return SimulatedCluster(speeds, COSTS, speed_noise=0.05, delay_noise=0.3, disturbed_share=0.1)


def simulate(
    steps: Steps,
    iteration_s: float,
    cluster: SimulatedCluster,
    schedules: tuple[str, ...],
    seed: int,
) -> dict[str, list[SimulatedLoop]]:
    """Run the steps under each schedule with the same noise, and return each one's loops."""
    unit_s = iteration_s / fmean(call.work.mean() for calls in steps for call in calls)
    loops = {
        name: [SimulatedLoop(cluster, name, 3 * seed + index) for index in range(len(steps[0]))]
        for name in schedules
    }
    for step, calls in enumerate(steps):
        state = ClusterState(cluster, seed, step)
        for schedule_loops in loops.values():
            for loop, call in zip(schedule_loops, calls, strict=True):
                loop.run(state, call.work * unit_s)
    return loops


def seconds_of(loops: dict[str, list[SimulatedLoop]]) -> dict[str, float]:
    """Return the total time of each schedule's loops."""
    return {name: sum(loop.stats.seconds for loop in loops[name]) for name in loops}


def totals(case: tuple[str, int, int], schedules: tuple[str, ...] = SCHEDULES) -> dict[str, float]:
    """Return the total time of each schedule, for a load, a number of workers and a seed."""
    load, workers, seed = case
    n = QTM_ITERATIONS if load == "qtm" else ITERATIONS
    iteration_s = QTM_ITERATION_S if load == "qtm" else ITERATION_S
    return seconds_of(
        simulate(LOADS[load](n, seed), iteration_s, rack(workers, seed), schedules, seed)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[8, 32, 256])
    parser.add_argument("--seed", type=int, default=2000, help="tuning used seeds up to 1000")
    arguments = parser.parse_args()
    with joulepace.Pool() as pool:
        for workers in arguments.workers:
            results = pool.map(totals, [(load, workers, arguments.seed) for load in LOADS])
            show(f"{workers} simulated workers", dict(zip(LOADS, results, strict=True)))


if __name__ == "__main__":
    main()
