"""Simulates the policies, and prints the tables of policies.md.

    python benchmarks/governors.py TRACES [--seeds 20] [--first-seed 1000] [--only WORD]

TRACES is a folder with the NASA and Azure traces that the page credits. Seeds below 1000 were used
for tuning. The exit status is 1 if `model` misses one of its goals.
"""

import argparse
import dataclasses
import functools
import math
import sys
from pathlib import Path
from typing import NamedTuple

import joulepace
from joulepace.controller.governor.traffic import LatencyTarget
from joulepace.sim.service.scenario import INTERVAL_S, Scenario
from joulepace.sim.service.simulation import run_seed, summarise
from joulepace.sim.service.workloads import WORKLOADS
from joulepace.sim.trace import read_trace

INTERVALS = 180
RIVALS = ["pid", "pegasus", "isit-tql"]
# After an event, the scoring starts with the tenth interval.
SETTLED = INTERVALS // 2 + 9
PAPER_INTERVALS = {"wordpress": 228, "mobilenet": 300}
PAPER_POLICIES = ["isit-tql", "islt", "itlt", "aes", "ce", "ondemand"]


class Goal(NamedTuple):
    """A goal gives the limits that the `model` policy should keep in one case."""

    captured: float = -math.inf
    qsr: float = 0.0


STEADY, HARD = Goal(0.95, 0.995), Goal(0.9, 0.98)


def scenario(workload, shape, statistic="mean", **changes):
    objective = LatencyTarget(WORKLOADS[workload].target_ms, statistic)
    intervals = INTERVALS
    if not isinstance(shape, str):
        intervals = int(len(shape.counts) * shape.step_s / INTERVAL_S)
    return dataclasses.replace(
        Scenario(WORKLOADS[workload], objective, shape, intervals), **changes
    )


def cases(folder):
    """Yield each case's name, scenario, goal or None, and the first interval that is scored."""
    nasa = read_trace(folder / "nasa_1995-07-10_7d_20s.csv", "1995-07-13T06:00", "1995-07-13T12:00")
    azure = {
        name: read_trace(folder / f"azure_llm_{name}_2023_1s.csv") for name in ("conv", "code")
    }
    for workload in WORKLOADS:
        for shape in ("gradual", "sudden"):
            yield f"{workload}, {shape}", scenario(workload, shape), STEADY, 0
    for statistic in ("p95", "p99"):
        for workload, shape in (("wordpress", "gradual"), ("mobilenet", "sudden")):
            yield f"{workload}, {shape}, {statistic}", scenario(workload, shape, statistic), HARD, 0
    yield "wordpress, NASA", scenario("wordpress", nasa), HARD, 0
    for name, trace in azure.items():
        yield f"mobilenet, Azure {name}", scenario("mobilenet", trace), HARD, 0
    yield "wordpress, 3,600 users", scenario("wordpress", "gradual", users=3600), HARD, 0
    for event in ("deploy", "node-loss", "target-cut"):
        yield f"wordpress, {event}", scenario("wordpress", "gradual", event=event), HARD, SETTLED
    yield "wordpress, unlike nodes", scenario("wordpress", "gradual", slowness=(1, 1.5)), None, 0
    for shape in ("gradual", "sudden"):
        yield f"wordpress, {shape}, open", scenario("wordpress", shape, open_loop=True), None, 0
    for name, trace in azure.items():
        yield (
            f"mobilenet, Azure {name}, open",
            scenario("mobilenet", trace, open_loop=True),
            None,
            0,
        )


def measure(pool, case, policies, seeds, first_scored=0):
    job = functools.partial(run_seed, case, policies, first_scored=first_scored)
    runs = pool.map(job, seeds)
    return {policy: summarise([run[policy] for run in runs]) for policy in policies}


def percent(result, name, doubt=False):
    text = f"{100 * result[name]:.1f}"
    return f"{text} ±{100 * (result['ci95'][name] or 0):.1f}" if doubt else text


def row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def heading(*cells):
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def goals(pool, folder, seeds, only, rivals):
    heading("Case", "Captured", "QSR", "Goal", *(f"`{name}`" for name in rivals))
    missed = False
    for name, case, goal, first in cases(folder):
        if only not in name:
            continue
        results = measure(pool, case, ["model", "oracle", *rivals], seeds, first)
        model = results["model"]
        met = goal is None or (
            model["saving_captured"] >= goal.captured and model["qsr"] >= goal.qsr
        )
        missed |= not met
        row(
            name,
            percent(model, "saving_captured", True),
            percent(model, "qsr", True),
            "none" if goal is None else "met" if met else "**missed**",
            *(
                f"{percent(results[p], 'saving_captured')} / {percent(results[p], 'qsr')}"
                for p in rivals
            ),
        )
    return missed


def paper(pool, seeds):
    policies = [
        *PAPER_POLICIES,
        "conservative",
        "schedutil",
        "performance",
        "pid",
        "pegasus",
        "model",
        "oracle",
    ]
    for workload, shape in (("wordpress", "gradual"), ("mobilenet", "sudden")):
        case = scenario(workload, shape, intervals=PAPER_INTERVALS[workload])
        results = measure(pool, case, policies, seeds)
        guarded = measure(pool, dataclasses.replace(case, guard=True), ["isit-tql"], seeds)
        results["isit-tql, guarded"] = guarded["isit-tql"]
        heading(
            f"{workload}, {shape}",
            "Rails, kJ",
            "Boards, kJ",
            "QSR",
            "PNQ",
            "PNR x 1e4",
            "Reward",
            "Switches",
        )
        for policy, each in results.items():
            doubt_j = each["ci95"]["rail_energy_j"] or 0
            row(
                policy,
                f"{each['rail_energy_j'] / 1000:.1f} ±{doubt_j / 1000:.1f}",
                f"{each['energy_j'] / 1000:.1f}",
                percent(each, "qsr", True),
                f"{each['pnq']:.4f}",
                f"{each['pnr'] * 1e4:.1f}",
                f"{each['reward']:.0f}",
                f"{each['switches'] / case.intervals:.1f}",
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("traces", type=Path)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--only", default="", help='cases with this in their name, or "paper"')
    parser.add_argument("--no-rivals", action="store_true")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    with joulepace.Pool() as pool:
        missed = goals(
            pool, options.traces, seeds, options.only, [] if options.no_rivals else RIVALS
        )
        if options.only in ("", "paper"):
            paper(pool, seeds)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
