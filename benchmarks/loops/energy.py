"""This benchmark compares the objectives with an exhaustive search, on four simulated XU3s."""

import argparse
import itertools
from random import Random
from statistics import fmean
from typing import NamedTuple

import numpy as np
from simulated import COSTS

import joulepace
from joulepace.cli.display import say, table
from joulepace.pool.energy.objective import Objective
from joulepace.pool.scheduling.techniques import TECHNIQUES
from joulepace.sim.loops.cluster import SimulatedCluster
from joulepace.sim.loops.energy_rack import FixedFrequencies, LoopWorkload, SimulatedRack

STEPS = 2000
N = 1024
# The deadline is this many times the fastest step, and this share of the steps must meet it.
DEADLINE_FACTOR = 1.5
MIN_ON_TIME_SHARE = 0.98
MAX_LATE_STEPS = (1 - MIN_ON_TIME_SHARE) * STEPS
OBJECTIVES = ("energy", "edp", "deadline")
# Each loop has the shape of its costs, and the share of them that is spent waiting for memory.
LOOPS = {
    "compute-bound": (np.ones(N), 0.0),
    "memory-bound": (np.ones(N), 0.7),
    "uneven": (np.arange(1.0, N + 1) ** 2, 0.2),
}
BIG_KHZ = range(200_000, 2_000_001, 100_000)
LITTLE_KHZ = (None, *range(200_000, 1_400_001, 100_000))
FULL_SPEED = FixedFrequencies(BIG_KHZ[-1], LITTLE_KHZ[-1])
# The search first runs every choice briefly, and then this many of the best in full.
FINALISTS = 8

# A choice is a schedule with its frequencies, or with None to let the pool steer them.
Choice = tuple[str, FixedFrequencies | None]


class Case(NamedTuple):
    """Names one of `LOOPS`, with the mean time of its iterations."""

    loop: str
    iteration_s: float


class RunMeans(NamedTuple):
    """Holds the mean time and energy of a run's steps, and the share that was on time."""

    seconds: float
    energy_j: float
    on_time: float

    def cost(self, objective_name: str) -> float:
        return self.energy_j * (self.seconds if objective_name == "edp" else 1)


def cluster() -> SimulatedCluster:
    """Return the 32 workers of the four boards."""
    rng = Random("rack")
    speeds = [rng.uniform(0.95, 1.05) for _ in range(32)]
    return SimulatedCluster(speeds, COSTS, speed_noise=0.05, delay_noise=0.3, disturbed_share=0.1)


def simulate(
    case: Case,
    objective: Objective,
    choice: Choice,
    seed: int,
    steps: int = STEPS,
    skip: int = 0,
    max_late: float = STEPS,
) -> RunMeans:
    """Run steps until too many are late, and return the means without the first `skip`."""
    shape, memory_share = LOOPS[case.loop]
    workload = LoopWorkload(shape * case.iteration_s / shape.mean(), memory_share)
    rack = SimulatedRack(cluster(), seed, objective, *choice)
    step_costs = []
    late = 0
    while len(step_costs) < steps and late <= max_late:
        step_costs.append(rack.step(workload))
        if step_costs[-1].seconds > (objective.deadline_s or np.inf):
            late += 1
    seconds, energy_j = np.mean(step_costs[skip:], axis=0).tolist()
    return RunMeans(seconds, energy_j, 1 - late / len(step_costs))


def estimate(case: Case, choice: Choice) -> tuple[float, float, float]:
    """Return a step's seconds and joules once the technique has settled, and the idle watts."""
    steps, skip = (40, 25) if choice[0] == "auto" else (6, 3)
    result = simulate(case, Objective(), choice, 1, steps, skip)
    return (
        result.seconds,
        result.energy_j,
        SimulatedRack(cluster(), 1, Objective(), *choice).idle(1.0),
    )


def search(pool: joulepace.Pool, case: Case) -> dict[str, tuple[Objective, Choice, RunMeans]]:
    """Return, for each objective, the best of all techniques at all frequencies."""
    settings = itertools.starmap(FixedFrequencies, itertools.product(BIG_KHZ, LITTLE_KHZ))
    choices = list(itertools.product([*TECHNIQUES, "auto"], settings))
    seconds, energy_j, idle_w = np.array(pool.map(lambda choice: estimate(case, choice), choices)).T

    def finalists(objective: Objective, scores: np.ndarray) -> list[tuple[Choice, RunMeans]]:
        found: list[tuple[Choice, RunMeans]] = []
        ranked = (choices[index] for index in scores.argsort())
        while len(found) < FINALISTS and (batch := list(itertools.islice(ranked, FINALISTS))):
            results = pool.map(
                lambda choice: simulate(case, objective, choice, 1, max_late=MAX_LATE_STEPS), batch
            )
            found += [
                (choice, result)
                for choice, result in zip(batch, results, strict=True)
                if result.on_time >= MIN_ON_TIME_SHARE
            ]
        return found

    deadline_s = DEADLINE_FACTOR * min(
        result.seconds for _, result in finalists(Objective(), seconds)
    )
    period_j = np.where(seconds < deadline_s, energy_j + idle_w * (deadline_s - seconds), np.inf)
    best = {}
    for name, scores in zip(OBJECTIVES, (energy_j, energy_j * seconds, period_j), strict=True):
        objective = Objective.checked(name, deadline_s if name == "deadline" else None)
        choice, result = min(finalists(objective, scores), key=lambda pair: pair[1].cost(name))
        best[name] = (objective, choice, result)
    return best


def row(
    pool: joulepace.Pool, case: Case, objective: Objective, best: Choice, seeds: range
) -> list[str]:
    """Return a row that compares steering with the best choice and the baselines, seed by seed."""
    choices = [("auto", None), best, ("static", FULL_SPEED), ("auto", FULL_SPEED)]
    results = pool.map(
        lambda pair: simulate(case, objective, *pair), itertools.product(choices, seeds)
    )
    costs = np.array([result.cost(objective.name) for result in results]).reshape(len(choices), -1)
    learned = results[: len(seeds)]
    technique, fixed = best
    assert fixed
    excess = costs[0] / costs[1] - 1
    on_time = [result.on_time for result in learned]
    little = f"{fixed.little_khz // 1000}" if fixed.little_khz else "off"
    return [
        case.loop,
        objective.name,
        f"{1000 * fmean(result.seconds for result in learned):.0f}",
        f"{technique} {fixed.big_khz // 1000}/{little}",
        f"{excess.mean():+.1%} ({excess.max():+.1%})",
        f"{fmean(on_time):.1%} ({min(on_time):.1%})" if objective.deadline_s else "",
        *(f"{1 - costs[0].sum() / baseline.sum():.1%}" for baseline in costs[2:]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iteration-ms", type=float, nargs="+", default=[1.0])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=2000, help="tuning used those up to 1000")
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    headings = [
        "Loop",
        "Objective",
        "Step, ms",
        "Best by search, MHz",
        "Over the best (worst seed)",
        "On time (worst seed)",
        "Saved on static",
        "Saved on auto",
    ]
    with joulepace.Pool() as pool:
        for iteration_ms in arguments.iteration_ms:
            rows = []
            for case in (Case(loop, iteration_ms / 1000) for loop in LOOPS):
                for objective, best, _ in search(pool, case).values():
                    rows.append(row(pool, case, objective, best, seeds))
            say(f"Simulated: {N} iterations of {iteration_ms:g} ms, {STEPS} steps")
            table(headings, rows)


if __name__ == "__main__":
    main()
