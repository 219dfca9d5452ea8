"""Simulates the default policy beside the kernel's governors, for the table in policies.md.

    python benchmarks/against_kernel.py TRACES [--seeds 5] [--first-seed 2000] [PART]

The parts are `cases`, `readings` and `floor`.
TRACES is a folder with the NASA and Azure traces that simulation.md credits. Seeds below 1000 were
used for tuning. The exit status is 1 if the policy misses one of its goals.
"""

import argparse
import dataclasses
import functools
import itertools
import sys
from pathlib import Path
from random import Random
from statistics import fmean, geometric_mean
from typing import NamedTuple

import joulepace
from joulepace.controller.governor.policies.model.policy import ModelPolicy
from joulepace.controller.governor.traffic import LatencyTarget
from joulepace.hal.governors import GOVERNORS
from joulepace.sim.service.boards import DEFAULT_BOARD
from joulepace.sim.service.drivers import Driver
from joulepace.sim.service.scenario import Scenario
from joulepace.sim.service.simulation import run_policy
from joulepace.sim.service.workloads import WORKLOADS
from joulepace.sim.trace import read_trace

INTERVALS = 90
STATISTICS = ("mean", "p95", "p99")
PEAKS = (0.15, 0.5, 0.8)
MIN_QSR, MIN_MEAN_QSR = 0.99, 0.998


class Tally(NamedTuple):
    """What one policy did in one case, over all seeds."""

    rail_energy_j: float
    qsr: float


def loads(folder):
    """Return each load by its name. The NASA trace is the half hour around its highest peak."""
    nasa = read_trace(folder / "nasa_1995-07-10_7d_20s.csv", "1995-07-13T09:30", "1995-07-13T10:00")
    named = {name: name for name in ("daily", "sudden", "bursty")} | {"NASA": nasa}
    for name in ("conv", "code"):
        trace = read_trace(folder / f"azure_llm_{name}_2023_1s.csv")
        # It is cut to the run's length, so that the peak is one that the run meets.
        named[f"Azure {name}"] = dataclasses.replace(trace, counts=trace.counts[: INTERVALS * 20])
    return named


def scenario(workload, statistic, peak, load, **changes):
    target = LatencyTarget(WORKLOADS[workload].target_ms, statistic)
    plain = Scenario(WORKLOADS[workload], target, load, INTERVALS, open_loop=True, peak=peak)
    return dataclasses.replace(plain, **changes)


def tally(runs, full_speed_runs):
    """Sum up the runs of all seeds. An interval is feasible if full speed meets the target."""
    pairs = zip(itertools.chain(*runs), itertools.chain(*full_speed_runs), strict=True)
    met = [own.met for own, full in pairs if full.met and own.latency_ms is not None]
    return Tally(sum(result.rail_energy_j for result in itertools.chain(*runs)), fmean(met))


def measure_case(seeds, case):
    policies = ("performance", "model", "oracle", *GOVERNORS)
    runs = {name: [run_policy(case, name, seed) for seed in seeds] for name in policies}
    return {name: tally(runs[name], runs["performance"]) for name in policies}


def cheapest_safe_governor(tallies):
    safe = [name for name in GOVERNORS if tallies[name].qsr >= MIN_QSR]
    return min(safe, key=lambda name: tallies[name].rail_energy_j, default="performance")


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells):
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def cases(pool, folder, seeds):
    """Print every case, and then the summary by workload, statistic and peak."""
    shapes = loads(folder)
    keys = list(itertools.product(WORKLOADS, STATISTICS, PEAKS, shapes))
    scenarios = [scenario(*key[:3], shapes[key[3]]) for key in keys]
    measured = pool.map(functools.partial(measure_case, seeds), scenarios)
    figures = {}
    heading(
        "Case", "QSR", "schedutil's", "Over schedutil", "Best governor", "Over it", "Over oracle"
    )
    for key, tallies in zip(keys, measured, strict=True):
        best, ours = cheapest_safe_governor(tallies), tallies["model"]
        ratios = [
            ours.rail_energy_j / tallies[name].rail_energy_j
            for name in ("schedutil", best, "oracle")
        ]
        figures[key] = (ours.qsr, *ratios)
        qsrs = f"{ours.qsr:.2%}", f"{tallies['schedutil'].qsr:.2%}"
        row(
            ", ".join(map(str, key)),
            *qsrs,
            f"{ratios[0]:.3f}",
            best,
            *(f"{r:.3f}" for r in ratios[1:]),
        )
    heading("Cases", "QSR, mean", "Lowest", "Over schedutil", "Highest", "Over best", "Over oracle")
    groups = {", ".join(map(str, key[:3])): key[:3] for key in keys} | {"all": ()}
    for name, start in groups.items():
        qsr, *ratios = zip(
            *(figures[key] for key in keys if key[: len(start)] == start), strict=True
        )
        means = [geometric_mean(column) for column in ratios]
        shown = [means[0], max(ratios[0]), *means[1:]]
        row(name, f"{fmean(qsr):.2%}", f"{min(qsr):.2%}", *(f"{ratio:.2f}" for ratio in shown))
    is_safe = min(qsr) >= MIN_QSR and fmean(qsr) >= MIN_MEAN_QSR
    return is_safe and max(ratios[0]) <= 1 and means[1] <= 0.75 and means[2] <= 1


def with_wrong_readings(factor_of):
    """Return a policy whose power readings are each multiplied by `factor_of(sample, node)`."""

    class Misled(ModelPolicy):
        samples = 0

        def observe(self, observation):
            nodes = [
                dataclasses.replace(node, power_w=node.power_w * factor_of(self.samples, index))
                for index, node in enumerate(observation.nodes)
            ]
            self.samples += 1
            super().observe(dataclasses.replace(observation, nodes=nodes))

    return Misled


def saving_kept(nodes, seed):
    """Return, for each kind of wrong reading, the share of the saving in intervals 30 to 40."""
    case = scenario("wordpress", "mean", 0.5, "sudden", nodes=nodes, intervals=40)
    rng = Random(seed)

    def late_energy_j(policy):
        return sum(result.rail_energy_j for result in run_policy(case, policy, seed)[30:])

    def one_wrong(wrong, factor):
        return lambda sample, node: factor if (sample, node) == (wrong, 0) else 1

    kinds = {
        "one": [one_wrong(*pair) for pair in itertools.product((0, 1, 5), (0.01, 0.7, 1.5, 100))],
        "5%": [lambda *_: 10 ** rng.uniform(-2, 2) if rng.random() < 0.05 else 1] * 3,
    }
    kernel_j, clean_j = late_energy_j("schedutil"), late_energy_j("model")
    return {
        kind: [
            (kernel_j - late_energy_j(with_wrong_readings(f))) / (kernel_j - clean_j)
            for f in factors
        ]
        for kind, factors in kinds.items()
    }


def readings(pool, folder, seeds):
    """Print how much of the saving over schedutil is back 30 intervals after wrong readings."""
    heading("Nodes", "Wrong readings", "Runs", "Saving kept, mean", "Lowest")
    lowest = 1.0
    for nodes in (1, 4):
        by_seed = pool.map(functools.partial(saving_kept, nodes), seeds)
        for kind in by_seed[0]:
            shares = [share for kept in by_seed for share in kept[kind]]
            lowest = min(lowest, *shares)
            row(nodes, kind, len(shares), f"{fmean(shares):.1%}", f"{min(shares):.1%}")
    return lowest >= 0.95


def over_best_floor(seed, case):
    """Return our rail energy over that of the cheapest governor and floor that miss no more."""
    ours = run_policy(case, "model", seed)
    misses = sum(result.latency_ms is not None and not result.met for result in ours)
    energies_j = []
    for governor, floor_khz in itertools.product(
        ("schedutil", "ondemand"), (DEFAULT_BOARD.freqs_khz[0], *DEFAULT_BOARD.actions_khz)
    ):
        plant = case.plant(seed, governor)
        plant.raise_governor_floor(floor_khz)
        driver = Driver(plant, case.target)
        totals = [driver.run_interval() for _ in ours]
        late = [(case.target.latency_ms(t.traffic) or 0) > case.target.target_ms for t in totals]
        if sum(late) <= misses or floor_khz == DEFAULT_BOARD.actions_khz[-1]:
            energies_j.append(sum(total.rail_energy_j for total in totals))
    return sum(result.rail_energy_j for result in ours) / min(energies_j)


def floor(pool, folder, seeds):
    """Print the rule beside the other design: the kernel's governor above a floor, by hindsight."""
    keys = list(itertools.product(WORKLOADS, ("mean", "p99"), (0.15, 0.8), ("sudden", "bursty")))
    scenarios = [scenario(*key, intervals=45) for key in keys]
    ratios = pool.map(functools.partial(over_best_floor, seeds[0]), scenarios)
    heading("Case", "Rail energy over the best governor and floor")
    for key, ratio in zip(keys, ratios, strict=True):
        row(", ".join(map(str, key)), f"{ratio:.2f}")
    row("geometric mean", f"{geometric_mean(ratios):.2f}")
    return geometric_mean(ratios) <= 1


def main():
    parts = {part.__name__: part for part in (cases, readings, floor)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("traces", type=Path)
    parser.add_argument("part", nargs="?", choices=parts)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=2000)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    chosen = [parts[options.part]] if options.part else parts.values()
    with joulepace.Pool() as pool:
        met = [part(pool, options.traces, seeds) for part in chosen]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
