"""Every schedule on the six loads on two real workers, and the simulator's error on the same."""

import argparse
import time
from collections import defaultdict
from collections.abc import Callable
from random import Random
from statistics import fmean, median
from typing import Any

import numpy as np
from loads import LOADS, Steps
from simulated import play, seconds_of
from table import SCHEDULES, show

import joulepace
from joulepace.pool.scheduling.techniques import TECHNIQUES
from joulepace.sim.loops.cluster import Costs, SimulatedCluster

SIZES = defaultdict(lambda: 1024, qtm=1501, mandelbrot=400, triangles=512)
# The schedules take turns of this many steps, so that all meet the same moods of the machine.
TURN_STEPS = 10
DIRECT = "direct"


def _direct(body: Callable[..., Any]) -> Callable[..., Any]:
    return lambda n, *args: body(0, n, *args)


def measure(pool: joulepace.Pool, steps: Steps, rng: Random) -> dict[str, float]:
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
    for first in range(0, len(steps), TURN_STEPS):
        for name in rng.sample(list(loops), len(loops)):
            started_s = time.perf_counter()
            for step in calls[first : first + TURN_STEPS]:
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


def calibrate(pool: joulepace.Pool, steps: Steps) -> Costs:
    """From an empty loop in two chunks and in a thousand, and from the body on an empty range."""
    x, call = np.zeros(1000), steps[0][0]
    static, ss = (pool.loop(_empty, schedule=name) for name in ("static", "ss"))
    call_s, ss_s = _median_s(lambda: static(1000, x), 500), _median_s(lambda: ss(1000, x), 30)
    # Under `ss` the caller sends and receives two chunks for each of its own: five parts in three.
    part_s = ss_s / 1000 * 3 / 5
    piece_s = _median_s(lambda: call.body(0, 0, *call.args), 200)
    return Costs(call_s - 4 * part_s, part_s, part_s, 0.0, part_s, part_s, piece_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=2000, help="tuning used seeds up to 1000")
    seed = parser.parse_args().seed
    totals, errors = {}, {}
    with joulepace.Pool(workers=2) as pool:
        for load, make in LOADS.items():
            steps = make(SIZES[load], seed)
            totals[load] = real = measure(pool, steps, Random(seed))
            cluster = SimulatedCluster([1.0, 1.0], calibrate(pool, steps), with_caller=True)
            iterations = sum(len(call.work) for calls in steps for call in calls)
            played = play(steps, real[DIRECT] / iterations, cluster, tuple(TECHNIQUES), seed)
            errors[load] = {
                name: each / real[name] - 1 for name, each in seconds_of(played).items()
            }
    show("2 real workers", totals)
    print("\n| Simulated against real | Mean error | Median size | Worst |\n|---|---|---|---|")
    for load, found in errors.items():
        worst = max(found, key=lambda name: abs(found[name]))
        figures = f"{fmean(found.values()):+.1%} | {median(map(abs, found.values())):.1%}"
        print(f"| {load} | {figures} | {found[worst]:+.1%} (`{worst}`) |")


if __name__ == "__main__":
    main()
