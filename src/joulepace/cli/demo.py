"""`joulepace demo` governs a simulated site, and then schedules a QTM run."""

import dataclasses
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import click

from joulepace import qtm
from joulepace.cli import options, report
from joulepace.cli.display import learned_table, progress_bar, say, scores_table
from joulepace.cli.qtm.summary import show, summary
from joulepace.pool.energy.objective import Objective
from joulepace.pool.pool import Pool
from joulepace.reports.formats import heading
from joulepace.reports.inputs import from_json
from joulepace.reports.writer import check_output, write_report
from joulepace.sim.testbed import demo

QTM_WORKERS = 2
QTM_PARTICLES = 1501
QTM_STEPS = 2500
DEFAULT_REPORT = "joulepace-demo.html"


@click.command("demo")
@click.option(
    "-o",
    "--out",
    type=report.OUTPUT,
    metavar="FILE.html",
    help=f"The report. Default: {DEFAULT_REPORT}.",
)
@options.as_json
def command(out: Path | None, as_json: bool) -> None:
    """Show both jobs on mock boards, in about a minute."""
    if out is None:
        folder = "." if os.access(".", os.W_OK) else tempfile.mkdtemp()
        out = Path(folder, DEFAULT_REPORT)
    check_output(out)
    click.echo(f"Starting a controller and {demo.NODES} agents on mock Odroid XU3s.", err=True)
    with progress_bar() as bar:
        task = bar.add_task("Governing", total=demo.DURATION_S)
        governed = demo.run_governing(lambda seconds: bar.advance(task, seconds))
    if not as_json:
        _show_governing(governed)
    scheduled = _run_qtm(QTM_WORKERS)
    output = {
        **heading("demo"),
        "govern": {
            "basis": "modelled",
            "target_ms": demo.TARGET.target_ms,
            "baseline": demo.BASELINE,
            "results": governed,
        },
        "qtm": scheduled,
        "qtm_serial": _run_qtm(1),
        "report": str(out.absolute()),
    }
    if not as_json:
        say(f"2. Schedule: a wave packet on {QTM_WORKERS} workers, with a learner for each loop.\n")
        show(scheduled)
    write_report([from_json(json.dumps(output, default=dataclasses.asdict), "the demo")], out)
    if as_json:
        options.print_json(output)
    else:
        say(f"Plots of all this are in {output['report']}")


def _run_qtm(workers: int) -> dict[str, Any]:
    """Run the built-in case, and return what `qtm --json` would print."""
    with Pool.threads(workers) as pool:
        result = qtm.run(
            pool=pool, particles=QTM_PARTICLES, steps=QTM_STEPS, trajectory_every=QTM_STEPS // 50
        )
    return summary(result, Objective(), pool)


def _show_governing(governed: list[demo.DemoResult]) -> None:
    say(f"\n1. Govern: hold a simulated site's mean latency under {demo.TARGET.target_ms:g} ms.")
    say(f'   A "day" of load takes {demo.DAY_S:g} s. Energy is modelled, not measured.')
    say(f"   The baseline is the kernel's own governor, `{demo.BASELINE}`.\n")
    kernel, *learners = governed
    [baseline] = kernel.days
    days = [
        (f"{result.policy}, day {number}", day, baseline)
        for result in learners
        for number, day in enumerate(result.days, 1)
    ]
    scores_table([(kernel.policy, baseline, None), *days], demo.TARGET.statistic)
    for result in learners:
        say(f"What {result.policy} learned:")
        learned_table(state for state in result.learned if state.freq_khz)
