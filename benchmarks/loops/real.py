"""This benchmark runs every schedule on two real workers, and finds the simulator's error."""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable
from random import Random
from statistics import fmean, median
from typing import Any

import numpy as np
from loads import LOADS, Steps
from simulated import seconds_of, simulate
from table import SCHEDULES, show

import joulepace
from joulepace.pool.scheduling.techniques import TECHNIQUES
from joulepace.sim.loops.cluster import SimulatedCluster, TransportCosts

SIZES = defaultdict(lambda: 1024, qtm=1501, mandelbrot=400, triangles=512)
# The schedules alternate in blocks of this many steps, so that all meet the same background load.
BLOCK_STEPS = 10
DIRECT = "direct"


def _direct(body: Callable[..., Any]) -> Callable[..., Any]:
    return lambda n, *args: body(0, n, *args)


def measure(pool: joulepace.Pool, steps: Steps, rng: Random) -> dict[str, float]:
    """Return the total seconds of the steps under each schedule, and without a pool."""
    bodies = [call.body for call in steps[0]]
    loops: dict[str, list[Any]] = {
        name: [pool.loop(body, schedule=name) for body in bodies] for name in SCHEDULES
    }
    loops[DIRECT] = list(map(_direct, bodies))
    constants = {id(arg): pool.constant(arg) for arg in steps[0][0].args if isinstance(arg, list)}
    calls = [
        [(len(call.work), *(constants.get(id(arg), arg) for arg in call.args)) for call in step]
        for step in steps
    ]
    seconds = dict.fromkeys(loops, 0.0)
    for first in range(0, len(steps), BLOCK_STEPS):
        for name in rng.sample(list(loops), len(loops)):
            started_s = time.perf_counter()
            for step in calls[first : first + BLOCK_STEPS]:
                for loop, args in zip(loops[name], step, strict=True):
                    loop(*args)
            seconds[name] += time.perf_counter() - started_s
    return seconds


def _median_s(run: Callable[[], object], times: int) -> float:
    def once() -> float:
        started_s = time.perf_counter()
        run()
        return time.perf_counter() - started_s

    return median(once() for _ in range(times))


def _empty(start: int, stop: int, x: Any) -> Any:
    return x[start:stop]


def calibrate(pool: joulepace.Pool, steps: Steps) -> TransportCosts:
    """Estimate the costs from an empty loop in 2 and in 1,000 chunks, and from an empty range."""
    x = np.zeros(1000)
    call = steps[0][0]
    static = pool.loop(_empty, schedule="static")
    ss = pool.loop(_empty, schedule="ss")
    call_s = _median_s(lambda: static(1000, x), 500)
    ss_s = _median_s(lambda: ss(1000, x), 30)
    # Under `ss` the caller sends and receives two chunks for each of its own: five parts in three.
    part_s = ss_s / 1000 * 3 / 5
    piece_s = _median_s(lambda: call.body(0, 0, *call.args), 200)
    return TransportCosts(
        call_s=call_s - 4 * part_s,
        receive_s=part_s,
        send_s=part_s,
        delay_s=0.0,
        setup_s=part_s,
        chunk_s=part_s,
        piece_s=piece_s,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2000, help="tuning used seeds up to 1000")
    seed = parser.parse_args().seed
    totals = {}
    errors = {}
    with joulepace.Pool(workers=2) as pool:
        for load, steps_of in LOADS.items():
            steps = steps_of(SIZES[load], seed)
            real = measure(pool, steps, Random(seed))
            totals[load] = real
            cluster = SimulatedCluster([1.0, 1.0], calibrate(pool, steps), with_caller=True)
            iterations = sum(len(call.work) for calls in steps for call in calls)
            loops = simulate(steps, real[DIRECT] / iterations, cluster, tuple(TECHNIQUES), seed)
            errors[load] = {
                name: seconds / real[name] - 1 for name, seconds in seconds_of(loops).items()
            }
    show("2 real workers", totals)
    print("\n| Simulated against real | Mean error | Median size | Worst |\n|---|---|---|---|")
    for load, by_name in errors.items():
        worst = max(by_name, key=lambda name: abs(by_name[name]))
        figures = f"{fmean(by_name.values()):+.1%} | {median(map(abs, by_name.values())):.1%}"
        print(f"| {load} | {figures} | {by_name[worst]:+.1%} (`{worst}`) |")


if __name__ == "__main__":
    main()
