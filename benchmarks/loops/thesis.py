"""This benchmark repeats the sweeps of Dhandayuthapani's thesis (2004), on simulated QTM runs.

The cost is P x T, in processor seconds for 500 steps, as a mean over the seeds.
"""

from collections import Counter
from statistics import fmean

from loads import LOADS
from simulated import QTM_ITERATION_S, rack, seconds_of, simulate
from table import ADAPTIVE, NON_ADAPTIVE, gain

import joulepace
from joulepace.pool.scheduling.techniques import THESIS_TECHNIQUES

SEEDS = range(2000, 2003)
LEARNERS = ("q-learning", "sarsa")
ALPHAS = (0.001, 0.01, 0.1, 0.3, 0.5, 0.7, 0.9)
GAMMAS = (0.1, 0.3, 0.5, 0.7, 0.9)
WORKERS = (2, 4, 8, 16, 32)
PARTICLES = (501, 1001, 1501)
# The sweeps of alpha and gamma use this size.
SWEEP_PARTICLES = 1001
SWEEP_WORKERS = 8


def run(
    case: tuple[int, int, tuple[str, ...]],
) -> tuple[dict[str, float], dict[str, list[Counter[str]]]]:
    """Return, by schedule, the cost and how often each loop used each technique."""
    particles, workers, schedules = case
    steps = LOADS["qtm"](particles, 0)
    loops_by_seed = [
        simulate(steps, QTM_ITERATION_S, rack(workers, seed), schedules, seed) for seed in SEEDS
    ]
    costs = {
        name: workers * fmean(seconds_of(loops)[name] for loops in loops_by_seed)
        for name in schedules
    }
    used = {name: [Counter[str]() for _ in steps[0]] for name in schedules}
    for loops in loops_by_seed:
        for name in schedules:
            for counts, loop in zip(used[name], loops[name], strict=True):
                counts.update(loop.stats.techniques)
    return costs, used


def table(headings: list[object], rows: list[list[object]]) -> None:
    """Print a table in Markdown."""
    for cells in [headings, ["---"] * len(headings), *rows]:
        print("|", " | ".join(map(str, cells)), "|")
    print()


def main() -> None:
    sweeps = {"alpha": ALPHAS, "gamma": GAMMAS}
    swept = [
        f"{name} {key}={value}" for key in sweeps for value in sweeps[key] for name in LEARNERS
    ]
    sizes = [(particles, workers) for particles in PARTICLES for workers in WORKERS]
    schedules = (*THESIS_TECHNIQUES, *LEARNERS, "auto")
    with joulepace.Pool() as pool:
        (by_parameter, _), *results = pool.map(
            run,
            [
                (SWEEP_PARTICLES, SWEEP_WORKERS, tuple(swept)),
                *((*size, schedules) for size in sizes),
            ],
        )
    for key, values in sweeps.items():
        costs = [
            [f"{by_parameter[f'{name} {key}={value}']:.0f}" for value in values]
            for name in LEARNERS
        ]
        table([key, *values], [[name, *row] for name, row in zip(LEARNERS, costs, strict=True)])
    table(
        ["Particles", "P", *schedules, "q-learning's gain: non-adaptive", "adaptive"],
        [
            [
                *size,
                *(f"{cost[name]:.0f}" for name in schedules),
                *(f"{gain(cost, 'q-learning', group):.0%}" for group in (NON_ADAPTIVE, ADAPTIVE)),
            ]
            for size, (cost, _) in zip(sizes, results, strict=True)
        ],
    )
    loops = [call.body.__name__ for call in LOADS["qtm"](SWEEP_PARTICLES, 0)[0]]
    table(
        ["Particles", "P", "Selector", "Loop", *THESIS_TECHNIQUES],
        [
            [
                *size,
                name,
                loop,
                *(f"{used[technique] / used.total():.0%}" for technique in THESIS_TECHNIQUES),
            ]
            for size, (_, counts) in zip(sizes, results, strict=True)
            for name in LEARNERS
            for loop, used in zip(loops, counts[name], strict=True)
        ],
    )


if __name__ == "__main__":
    main()
