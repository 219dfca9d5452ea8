"""Simulates whole fleets, for the tables in docs/fleet.md and docs/budgets.md.

    python benchmarks/fleet/simulated.py PART [TRACES] [--seeds 5] [--first-seed 3000]

The parts are `crowds`, `nasa`, `makes`, `shared` and `budget`. `nasa` needs TRACES, a folder with
the trace that simulation.md credits. All have open arrivals and a target on p99. Seeds below 1000
were used for tuning. The exit status is 1 if a goal is missed.
"""

import argparse
import dataclasses
import functools
import itertools
import sys
from pathlib import Path
from random import Random
from statistics import fmean

import numpy as np
from offline_optimum import optimal_energy_j, power_curves

import joulepace
from joulepace.controller.governor.policies import POLICIES
from joulepace.controller.governor.traffic import LatencyTarget
from joulepace.sim.service.boards import load_board, parse_fleet
from joulepace.sim.service.drivers import Driver
from joulepace.sim.service.policy_driver import PolicyDriver
from joulepace.sim.service.scenario import INTERVAL_S, Neighbour, Scenario
from joulepace.sim.service.workloads import WORKLOADS
from joulepace.sim.trace import Trace, read_trace

HOUR = round(3600 / INTERVAL_S)
BLOG, MODEL = WORKLOADS["wordpress"], WORKLOADS["mobilenet"]
EIGHT_XU4S = Scenario(
    BLOG,
    LatencyTarget(80, "p99"),
    "crowds",
    24 * HOUR,
    nodes=8,
    open_loop=True,
    parking="power-off",
    boards=(load_board("odroid-xu4"),),
)
FLEETS = (
    "odroid-xu4=4,raspberry-pi-4=2,raspberry-pi-5=2",
    "raspberry-pi-5=2,raspberry-pi-4=2,odroid-xu4=4",
    "odroid-xu4=3,raspberry-pi-4=3,generic-x86=2",
)
MIN_QSR = 0.99


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells):
    row(*cells)
    print("|---" * len(cells) + "|")


def spread(values, form):
    """Show the mean of the seeds, and their range."""
    return f"{fmean(values):{form}} ({min(values):{form}} to {max(values):{form}})"


@dataclasses.dataclass
class Run:
    """This is what one policy did on one seed. Every interval with requests counts in a QSR."""

    energy_j: float
    qsrs: list
    # This is the first service's request rate in each interval.
    rates_rps: list
    idle_share_taken: float
    cycles_per_day: float
    powers_w: list


def run(scenario, seed, policy="model"):
    plant = scenario.plant(seed, "schedutil")
    if policy == "schedutil":
        driver = Driver(plant, scenario.target)
    else:
        driver = PolicyDriver(plant, scenario, POLICIES[policy], Random(f"policy {seed}"))
    targets = [scenario.target, *(other.target for other in scenario.neighbours)]
    met = [[] for _ in targets]
    energy_j = idle_core_s = batch_core_s = cycles = 0
    up = [True] * scenario.nodes
    for _ in range(scenario.intervals):
        totals = driver.run_interval()
        energy_j += totals.energy_j
        idle_core_s += totals.idle_core_s
        batch_core_s += totals.batch_core_s
        for own, target, traffic in zip(met, targets, totals.traffics, strict=True):
            if traffic.requests:
                own.append(target.latency_ms(traffic) <= target.target_ms)
        before, up = up, [plant.is_up(node) for node in plant.nodes]
        cycles += sum(was and not now for was, now in zip(before, up, strict=True))
    load = plant.loads[0]
    steps = np.arange(scenario.intervals + 1) * INTERVAL_S / load.step_s
    requests = np.interp(steps, range(len(load.rates_rps) + 1), np.cumsum([0, *load.rates_rps]))
    return Run(
        energy_j,
        [fmean(own) for own in met],
        list(np.diff(requests) * load.step_s / INTERVAL_S),
        batch_core_s / idle_core_s,
        cycles / scenario.nodes / (scenario.intervals / HOUR / 24),
        getattr(driver, "powers_w", []),
    )


def run_all(pool, cases):
    """Run each (scenario, seed) or (scenario, seed, policy)."""
    return pool.map(lambda case: run(*case), cases)


def against_optimum(pool, name, scenario, seeds):
    # A trace is the same on every seed, and schedutil learns nothing, so one run of it will do.
    kernel_seeds = seeds[:1] if isinstance(scenario.shape, Trace) else seeds
    cases = [(scenario, seed, "schedutil") for seed in kernel_seeds]
    runs = run_all(pool, [(scenario, seed) for seed in seeds] + cases)
    ours, kernel = runs[: len(seeds)], runs[len(seeds) :]
    curves = power_curves(pool, scenario)
    of_kernel = [own.energy_j / other.energy_j for own, other in zip(ours, itertools.cycle(kernel))]
    of_optimum = [own.energy_j / optimal_energy_j(scenario, curves, own.rates_rps) for own in ours]
    qsrs = [own.qsrs[0] for own in ours]
    heading("Load", "Over schedutil", "Over the optimum", "QSR", "schedutil's", "Cycles a day")
    row(
        name,
        spread(of_kernel, ".3f"),
        spread(of_optimum, ".3f"),
        spread(qsrs, ".2%"),
        f"{fmean(other.qsrs[0] for other in kernel):.2%}",
        f"{fmean(own.cycles_per_day for own in ours):.0f}",
    )
    return max(of_kernel) <= 0.5 and max(of_optimum) <= 1.15 and min(qsrs) >= MIN_QSR


def crowds(pool, folder, seeds):
    return against_optimum(pool, "A day with flash crowds", EIGHT_XU4S, seeds)


def nasa(pool, folder, seeds):
    week = read_trace(folder / "nasa_1995-07-10_7d_20s.csv")
    scenario = dataclasses.replace(EIGHT_XU4S, shape=week, intervals=len(week.counts))
    return against_optimum(pool, "The NASA week", scenario, seeds)


def makes(pool, folder, seeds):
    """Compare with the same controller when it takes all makes for one."""
    heading("Fleet", "Load", "Saving", "QSR", "QSR as one make")
    is_met = True
    for fleet, shape in itertools.product(FLEETS, ("daily", "crowds")):
        ours = dataclasses.replace(
            EIGHT_XU4S, shape=shape, intervals=3 * HOUR, boards=parse_fleet(fleet)
        )
        blind = dataclasses.replace(ours, sees_makes=False)
        runs = run_all(pool, list(itertools.product((ours, blind), seeds)))
        pairs = list(zip(runs[: len(seeds)], runs[len(seeds) :], strict=True))
        savings = [1 - own.energy_j / other.energy_j for own, other in pairs]
        qsrs = [f"{fmean(each.qsrs[0] for each in side):.2%}" for side in zip(*pairs, strict=True)]
        row(f"`{fleet}`", shape, spread(savings, ".1%"), *qsrs)
        is_met = is_met and fmean(savings) >= 0.15
    return is_met


def shared(pool, folder, seeds):
    """Run a blog, a model and a shop on the same nodes. Their peaks add up to 0.8."""
    neighbours = (
        Neighbour(MODEL, LatencyTarget(300, "p99"), "daily", 0.25),
        Neighbour(BLOG, LatencyTarget(120, "p99"), "bursty", 0.2),
    )
    base = dataclasses.replace(
        EIGHT_XU4S,
        shape="sudden",
        intervals=2 * HOUR,
        peak=0.35,
        neighbours=neighbours,
        has_loop=True,
    )
    heading("Parking", "Cgroups", "Blog", "Model", "Shop", "The loop's share of idle time")
    is_met = True
    for parking, has_cgroups in ((None, True), ("power-off", True), ("power-off", False)):
        scenario = dataclasses.replace(base, parking=parking, has_cgroups=has_cgroups)
        runs = run_all(pool, [(scenario, seed) for seed in seeds])
        qsrs = list(zip(*(each.qsrs for each in runs), strict=True))
        taken = [each.idle_share_taken for each in runs]
        cells = [spread(own, ".1%") for own in [*qsrs, taken]]
        row(parking or "none", "yes" if has_cgroups else "no", *cells)
        is_met = is_met and min(map(fmean, qsrs)) >= MIN_QSR and min(taken) >= 0.7
    return is_met


def moving_budget(seed, seconds, least_w, most_w):
    """Return a budget for each second, which jumps every one to five minutes."""
    rng = Random(f"budget {seed}")
    budget_w = []
    while len(budget_w) < seconds:
        budget_w += [rng.uniform(least_w, most_w)] * rng.randint(60, 300)
    return budget_w[:seconds]


def judge_budget(scenario, least_w, most_w, seed):
    """Return the share of the time within the budget, each cut's seconds, and the share used."""
    budget_w = np.array(
        moving_budget(seed, round(scenario.intervals * INTERVAL_S), least_w, most_w)
    )
    power_w = np.array(run(dataclasses.replace(scenario, budget_w=list(budget_w)), seed).powers_w)
    wanted_w = run(dataclasses.replace(scenario, budget_w=[1e6]), seed).powers_w

    def mean_of_10_s(values):
        return np.convolve(values, np.full(10, 0.1), "valid")

    # A cut may take 5 s, so the budget that is in force is the highest of the last five.
    padded_w = np.concatenate([np.full(5, np.inf), budget_w])
    in_force_w = np.lib.stride_tricks.sliding_window_view(padded_w, 6).max(axis=1)
    within = np.mean(mean_of_10_s(power_w) <= 1.02 * mean_of_10_s(in_force_w))
    is_in_time = power_w <= 1.02 * budget_w
    cuts = [at for at in np.flatnonzero(np.diff(budget_w) < 0) + 1 if is_in_time[at:].any()]
    cuts_s = [int(np.argmax(is_in_time[at:])) + 1 for at in cuts]
    # There is work for a budget when the same run would draw more without one.
    has_work = mean_of_10_s(wanted_w) > mean_of_10_s(budget_w)
    used = mean_of_10_s(power_w)[has_work].sum() / mean_of_10_s(budget_w)[has_work].sum()
    return within, cuts_s, used


def budget(pool, folder, seeds):
    base = dataclasses.replace(EIGHT_XU4S, shape="sudden", intervals=HOUR, parking=None)
    mixed = dataclasses.replace(base, boards=parse_fleet(FLEETS[0]), has_loop=True)
    cases = {
        "A service": (base, 60, 80),
        "A service in bursts": (dataclasses.replace(base, shape="bursty"), 58, 70),
        "A service and a loop": (dataclasses.replace(base, has_loop=True), 60, 85),
        "The same on three makes": (mixed, 50, 70),
        "A service, with cuts that take nodes": (
            dataclasses.replace(base, parking="power-off"),
            30,
            80,
        ),
    }
    heading("Work", "Budget, W", "Time within 2%", "Cuts met in 5 s", "Slowest cut, s", "Used")
    is_met = True
    for name, (scenario, least_w, most_w) in cases.items():
        results = pool.map(functools.partial(judge_budget, scenario, least_w, most_w), seeds)
        within, cuts_s, used = zip(*results, strict=True)
        cuts_s = list(itertools.chain(*cuts_s))
        in_time = f"{sum(seconds <= 5 for seconds in cuts_s)} of {len(cuts_s)}"
        row(
            name,
            f"{least_w} to {most_w}",
            f"{fmean(within):.2%}",
            in_time,
            max(cuts_s),
            spread(used, ".1%"),
        )
        is_met = is_met and fmean(within) >= 0.999 and max(cuts_s) <= 5 and fmean(used) >= 0.92
    return is_met


def main():
    parts = {part.__name__: part for part in (crowds, nasa, makes, shared, budget)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("traces", type=Path, nargs="?")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=3000)
    options = parser.parse_args()
    if options.part == "nasa" and options.traces is None:
        parser.error("nasa needs the folder of traces")
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    with joulepace.Pool() as pool:
        is_met = parts[options.part](pool, options.traces, seeds)
    print("\nAll goals are met." if is_met else "\nA goal is missed.")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
