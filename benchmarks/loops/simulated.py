"""Every schedule on the six loads, on simulated racks of boards."""

import argparse
from random import Random
from statistics import fmean

from loads import LOADS, Steps
from table import SCHEDULES, show

import joulepace
from joulepace.sim.loops.cluster import ClusterState, Costs, SimulatedCluster, SimulatedLoop

# Assumed, for Python on boards with Ethernet between them.
COSTS = Costs(
    call_s=100e-6,
    receive_s=20e-6,
    send_s=20e-6,
    delay_s=150e-6,
    briefing_s=100e-6,
    chunk_s=50e-6,
    piece_s=10e-6,
)
# Iterations, and the mean seconds of one on a big core.
SIZE, QTM_SIZE = (4096, 1e-3), (1501, 1e-4)


def rack(workers: int, seed: int) -> SimulatedCluster:
    """Boards of four little and four big cores, each of them disturbed now and then."""
    rng = Random(f"rack {seed}")
    little = min(4, workers // 2)
    speeds = [
        (0.4 if at % (2 * little) < little else 1) * rng.uniform(0.9, 1.1) for at in range(workers)
    ]
    return SimulatedCluster(speeds, COSTS, speed_noise=0.05, delay_noise=0.3, disturbed_share=0.1)


def play(
    steps: Steps,
    iteration_s: float,
    cluster: SimulatedCluster,
    schedules: tuple[str, ...],
    seed: int,
) -> dict[str, list[SimulatedLoop]]:
    unit_s = iteration_s / fmean(call.work.mean() for calls in steps for call in calls)
    loops = {
        name: [SimulatedLoop(cluster, name, 3 * seed + at) for at in range(len(steps[0]))]
        for name in schedules
    }
    for number, calls in enumerate(steps):
        step = ClusterState(cluster, seed, number)
        for each in loops.values():
            for loop, call in zip(each, calls, strict=True):
                loop.run(step, call.work * unit_s)
    return loops


def seconds_of(loops: dict[str, list[SimulatedLoop]]) -> dict[str, float]:
    return {name: sum(loop.stats.seconds for loop in each) for name, each in loops.items()}


def totals(case: tuple[str, int, int], schedules: tuple[str, ...] = SCHEDULES) -> dict[str, float]:
    load, workers, seed = case
    n, iteration_s = QTM_SIZE if load == "qtm" else SIZE
    return seconds_of(play(LOADS[load](n, seed), iteration_s, rack(workers, seed), schedules, seed))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[8, 32, 256])
    parser.add_argument("--seed", type=int, default=2000, help="tuning used seeds up to 1000")
    given = parser.parse_args()
    with joulepace.Pool() as pool:
        for workers in given.workers:
            found = pool.map(totals, [(load, workers, given.seed) for load in LOADS])
            show(f"{workers} simulated workers", dict(zip(LOADS, found, strict=True)))


if __name__ == "__main__":
    main()
