"""The energy objectives on four simulated XU3s, against an exhaustive search."""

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
from joulepace.sim.loops.energy_rack import Fixed, Program, Rack

STEPS, N = 2000, 1024
# The deadline over the fastest step, and the share of the steps that must meet it.
SLACK, ON_TIME = 1.5, 0.98
MOST_LATE = (1 - ON_TIME) * STEPS
OBJECTIVES = ("energy", "edp", "deadline")
# Of each loop: the shape of its costs, and the share of them that waits for memory.
LOOPS = {
    "compute-bound": (np.ones(N), 0.0),
    "memory-bound": (np.ones(N), 0.7),
    "uneven": (np.arange(1.0, N + 1) ** 2, 0.2),
}
BIG_KHZ = range(200_000, 2_000_001, 100_000)
LITTLE_KHZ = (None, *range(200_000, 1_400_001, 100_000))
FULL_SPEED = Fixed(BIG_KHZ[-1], LITTLE_KHZ[-1])
# The search first runs every choice briefly, and then this many of the best in full.
FINALISTS = 8

Choice = tuple[str, Fixed | None]


class Case(NamedTuple):
    loop: str
    iteration_s: float


class Result(NamedTuple):
    """For a mean step."""

    seconds: float
    energy_j: float
    on_time: float

    def cost(self, objective: str) -> float:
        return self.energy_j * (self.seconds if objective == "edp" else 1)


def cluster() -> SimulatedCluster:
    rng = Random("rack")
    speeds = [rng.uniform(0.95, 1.05) for _ in range(32)]
    return SimulatedCluster(speeds, COSTS, speed_noise=0.05, delay_noise=0.3, disturbed_share=0.1)


def play(
    case: Case,
    goal: Objective,
    choice: Choice,
    seed: int,
    steps: int = STEPS,
    skip: int = 0,
    most_late: float = STEPS,
) -> Result:
    shape, memory_share = LOOPS[case.loop]
    program = Program(shape * case.iteration_s / shape.mean(), memory_share)
    rack = Rack(cluster(), seed, goal, *choice)
    outcomes, late = [], 0
    while len(outcomes) < steps and late <= most_late:
        outcomes.append(rack.step(program))
        late += outcomes[-1].seconds > (goal.deadline_s or np.inf)
    seconds, energy_j = np.mean(outcomes[skip:], axis=0).tolist()
    return Result(seconds, energy_j, 1 - late / len(outcomes))


def glance(case: Case, choice: Choice) -> tuple[float, float, float]:
    """The seconds and joules of a step once the technique has settled, and the idle power."""
    steps, skip = (40, 25) if choice[0] == "auto" else (6, 3)
    result = play(case, Objective(), choice, 1, steps, skip)
    return result.seconds, result.energy_j, Rack(cluster(), 1, Objective(), *choice).idle(1.0)


def search(pool: joulepace.Pool, case: Case) -> dict[str, tuple[Objective, Choice, Result]]:
    """For each objective, the best of all techniques at all frequencies."""
    settings = itertools.starmap(Fixed, itertools.product(BIG_KHZ, LITTLE_KHZ))
    choices = list(itertools.product([*TECHNIQUES, "auto"], settings))
    seconds, energy_j, idle_w = np.array(pool.map(lambda each: glance(case, each), choices)).T

    def finalists(goal: Objective, scores: np.ndarray) -> list[tuple[Choice, Result]]:
        found: list[tuple[Choice, Result]] = []
        ranked = (choices[at] for at in scores.argsort())
        while len(found) < FINALISTS and (batch := list(itertools.islice(ranked, FINALISTS))):
            results = pool.map(lambda each: play(case, goal, each, 1, most_late=MOST_LATE), batch)
            found += [
                each for each in zip(batch, results, strict=True) if each[1].on_time >= ON_TIME
            ]
        return found

    deadline_s = SLACK * min(result.seconds for _, result in finalists(Objective(), seconds))
    period_j = np.where(seconds < deadline_s, energy_j + idle_w * (deadline_s - seconds), np.inf)
    best = {}
    for objective, scores in zip(OBJECTIVES, (energy_j, energy_j * seconds, period_j), strict=True):
        goal = Objective.checked(objective, deadline_s if objective == "deadline" else None)
        best[objective] = (
            goal,
            *min(finalists(goal, scores), key=lambda each: each[1].cost(objective)),
        )
    return best


def row(pool: joulepace.Pool, case: Case, goal: Objective, best: Choice, seeds: range) -> list[str]:
    """Under each seed, the learner, the best choice and the baselines meet the same noise."""
    choices = [("auto", None), best, ("static", FULL_SPEED), ("auto", FULL_SPEED)]
    results = pool.map(lambda each: play(case, goal, *each), itertools.product(choices, seeds))
    costs = np.array([each.cost(goal.objective) for each in results]).reshape(len(choices), -1)
    learned, (technique, fixed) = results[: len(seeds)], best
    assert fixed
    excess, on_time = costs[0] / costs[1] - 1, [each.on_time for each in learned]
    little = f"{fixed.little_khz // 1000}" if fixed.little_khz else "off"
    return [
        case.loop,
        goal.objective,
        f"{1000 * fmean(each.seconds for each in learned):.0f}",
        f"{technique} {fixed.big_khz // 1000}/{little}",
        f"{excess.mean():+.1%} ({excess.max():+.1%})",
        f"{fmean(on_time):.1%} ({min(on_time):.1%})" if goal.deadline_s else "",
        *(f"{1 - costs[0].sum() / each.sum():.1%}" for each in costs[2:]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iteration-ms", type=float, nargs="+", default=[1.0])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=2000, help="tuning used those up to 1000")
    given = parser.parse_args()
    seeds = range(given.first_seed, given.first_seed + given.seeds)
    headings = [
        "Loop",
        "Objective",
        "Step, ms",
        "Best by search, MHz",
        "Over the best (worst seed)",
    ]
    headings += ["On time (worst seed)", "Saved on static", "Saved on auto"]
    with joulepace.Pool() as pool:
        for iteration_ms in given.iteration_ms:
            rows = []
            for case in (Case(loop, iteration_ms / 1000) for loop in LOOPS):
                for goal, best, _ in search(pool, case).values():
                    rows.append(row(pool, case, goal, best, seeds))
            say(f"Simulated: {N} iterations of {iteration_ms:g} ms, {STEPS} steps")
            table(headings, rows)


if __name__ == "__main__":
    main()
