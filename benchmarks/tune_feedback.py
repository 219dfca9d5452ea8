"""Searches the settings of `pid` and `pegasus` on tuning seeds, and prints the best.

The cases are the four on which `model` has its strictest goals. The best setting captures the most
saving among those that keep the QSR at 99.5% in every case.
"""

import functools
import itertools
from statistics import fmean

import joulepace
from joulepace.controller.governor.policies.feedback import Bands, Gains, Pegasus, Pid
from joulepace.controller.governor.traffic import LatencyTarget
from joulepace.sim.service.scenario import Scenario
from joulepace.sim.service.simulation import run_policy, score
from joulepace.sim.service.workloads import WORKLOADS

SEEDS = range(2)
CASES = [
    Scenario(workload, LatencyTarget(workload.target_ms), shape, intervals=180)
    for workload in WORKLOADS.values()
    for shape in ("gradual", "sudden")
]
GRIDS = {
    Pid: [
        Gains(*each) for each in itertools.product((0.8, 0.85, 0.9), (0, 1), (2, 4, 6), (0, 0.5))
    ],
    Pegasus: [
        Bands(*each)
        for each in itertools.product(
            (1.35, 2, 4), (1,), (0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85), (0.34, 1)
        )
    ],
}


def references(run):
    return [run_policy(run[0], policy, run[1]) for policy in ("performance", "oracle")]


def rate(policy, known, setting):
    scores = [
        score(
            case,
            run_policy(case, lambda config, rng: policy(config, rng, setting), seed),
            *reference,
        )
        for (case, seed), reference in known
    ]
    by_case = [scores[at : at + len(SEEDS)] for at in range(0, len(scores), len(SEEDS))]
    worst_qsr = min(fmean(each["qsr"] for each in runs) for runs in by_case)
    return min(worst_qsr, 0.995), fmean(each["saving_captured"] for each in scores)


if __name__ == "__main__":
    runs = list(itertools.product(CASES, SEEDS))
    with joulepace.Pool() as pool:
        known = list(zip(runs, pool.map(references, runs), strict=True))
        for policy, grid in GRIDS.items():
            ratings = pool.map(functools.partial(rate, policy, known), grid)
            for (qsr, captured), setting in sorted(zip(ratings, map(str, grid), strict=True))[-3:]:
                print(f"{setting}: QSR at least {qsr:.1%}, {captured:.1%} captured", flush=True)
