"""`joulepace testbed`."""

from pathlib import Path
from random import Random
from typing import Annotated, Any

import click

from joulepace.cli import options
from joulepace.cli.display import figure, progress_bar, say, scores_table
from joulepace.controller.config import IntervalS, Mhz, PolicyName, TargetMs
from joulepace.controller.governor.traffic import Objective, Statistic
from joulepace.sim.load import SHAPES, Load
from joulepace.sim.server import capacity_rps
from joulepace.sim.testbed import Outcome, Plan, run_testbed
from joulepace.sim.trace import read_trace
from joulepace.wire.errors import InputError
from joulepace.wire.schema import between, suggest, whole


def _number(hint: Any) -> options.Checked:
    return options.Checked(hint, click.FLOAT)


@click.command("testbed", context_settings={"show_default": True})
@click.option("--load", default="gradual", help="gradual, sudden, or a trace file.")
@click.option("--from", "start", metavar="TIME", help="Replay the trace from this time on.")
@click.option("--to", "end", metavar="TIME", help="Replay the trace up to this time.")
@click.option(
    "--seconds",
    type=_number(Annotated[float, between(1, 604_800)]),
    default=90,
    help="Compress the load into this long, for each policy.",
)
@click.option(
    "--peak",
    type=_number(Annotated[float, between(0.01, 2)]),
    default=0.8,
    help="The highest load, as a share of what the nodes can serve at full speed.",
)
@click.option(
    "--arrivals",
    type=click.Choice(["closed", "open"], case_sensitive=False),
    default="closed",
    help="Users who wait for each answer, or requests that come regardless.",
)
@click.option(
    "--policy",
    "policies",
    type=options.Checked(PolicyName, listed=True),
    metavar="A,B",
    default="performance,isit-tql",
    help="Each runs in turn, on the same load.",
)
@click.option("--target-ms", type=_number(TargetMs), default=80)
@click.option("--statistic", type=options.Checked(Statistic), default="mean", help="Or p50 to p99.")
@click.option("--interval", "interval_s", type=_number(IntervalS), default=0.5, help="In seconds.")
@click.option(
    "--freqs-mhz",
    type=options.Checked(Mhz, click.FLOAT, listed=True),
    metavar="A,B",
    help="The frequencies to choose from.",
)
@click.option(
    "--source",
    type=click.Choice(["log", "stats"], case_sensitive=False),
    default="log",
    help="Where the controller gets its latency.",
)
@click.option("--nodes", type=options.Checked(Annotated[int, whole(1, 16)], click.INT), default=4)
@click.option("--seed", default=0, help="For the load and the sizes of requests.")
@options.as_json
def command(
    load: str,
    start: str | None,
    end: str | None,
    seconds: float,
    peak: float,
    arrivals: str,
    policies: list[str],
    target_ms: float,
    statistic: Statistic,
    interval_s: float,
    freqs_mhz: list[float] | None,
    source: str,
    nodes: int,
    seed: int,
    as_json: bool,
) -> None:
    """Govern mock boards behind a real HAProxy, all on this machine."""
    if source == "stats" and statistic != "mean":
        raise InputError(f"--statistic {statistic} needs --source log")
    if seconds < 3 * interval_s:
        raise InputError(f"--seconds must be at least three times --interval ({interval_s:g})")
    plan = Plan(
        load=Load.scaled(_shape(load, start, end, seed), peak * capacity_rps(nodes), seconds),
        objective=Objective(target_ms, statistic),
        interval_s=interval_s,
        nodes=nodes,
        open_loop=arrivals == "open",
        use_log=source == "log",
        freqs_mhz=freqs_mhz,
        seed=seed,
    )
    outcomes = [_run(plan, policy) for policy in policies]
    if as_json:
        results = [
            {
                "policy": each.policy,
                **vars(each.whole),
                "last_third": each.last_third,
                "peak_latency_ms": each.peak_latency_ms,
                "learned": each.learned,
            }
            for each in outcomes
        ]
        options.print_json({"basis": "modelled", "target_ms": target_ms, "results": results})
    else:
        _show(plan, outcomes)


def _shape(load: str, start: str | None, end: str | None, seed: int) -> list[float]:
    if load.lower() in SHAPES:
        if start or end:
            raise InputError("--from and --to go with a trace file")
        return SHAPES[load.lower()](Random(seed))
    if not Path(load).exists():
        raise InputError(
            f"--load {load}{suggest(load, SHAPES)}: no such file; "
            f"it must be {', '.join(SHAPES)} or a trace file"
        )
    return read_trace(Path(load), start, end)


def _run(plan: Plan, policy: str) -> Outcome:
    click.echo(f"Running {policy} for {plan.load.duration_s:g} s", err=True)
    with progress_bar() as bar:
        task = bar.add_task(policy, total=plan.load.duration_s)
        return run_testbed(plan, policy, lambda time_s: bar.update(task, completed=time_s))


def _show(plan: Plan, outcomes: list[Outcome]) -> None:
    objective = plan.objective
    full = next((each for each in outcomes if each.policy == "performance"), None)
    say(f"Target: {objective.statistic} latency up to {objective.target_ms:g} ms, at the clients.")
    say("Energy is modelled, not measured. Percentages are against `performance`.")
    for title, part in (("Whole run", "whole"), ("Last third", "last_third")):
        say(f"\n{title}")
        scores_table(
            (
                (
                    each.policy,
                    getattr(each, part),
                    getattr(full, part, None) if each is not full else None,
                )
                for each in outcomes
            ),
            objective.statistic,
        )
    peaks = (f"{each.policy} {figure(each.peak_latency_ms, unit=' ms')}" for each in outcomes)
    say(f"At the peak of the load: {', '.join(peaks)}")
