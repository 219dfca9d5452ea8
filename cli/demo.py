"""`joulepace demo`."""

import click

from joulepace import qtm
from joulepace.cli import options
from joulepace.cli.display import learned_table, progress_bar, say, scores_table
from joulepace.cli.qtm_summary import show, summary
from joulepace.controller.loops.energy.goal import Goal
from joulepace.controller.loops.pool import Pool
from joulepace.sim import demo

QTM_WORKERS = 2
QTM_STEPS = 1500


@click.command("demo")
@options.as_json
def command(as_json: bool) -> None:
    """Show both jobs on mock boards, in about a minute."""
    click.echo(f"Starting a controller and {demo.NODES} agents on mock Odroid XU3s.", err=True)
    with progress_bar() as bar:
        task = bar.add_task("Governing", total=demo.DURATION_S)
        governed = demo.run_governing(lambda seconds: bar.advance(task, seconds))
    if not as_json:
        _show(governed)
    with Pool(QTM_WORKERS) as pool:
        told = summary(qtm.run(pool=pool, steps=QTM_STEPS), Goal())
    if as_json:
        governing = {
            "basis": "modelled",
            "target_ms": demo.OBJECTIVE.target_ms,
            "results": governed,
        }
        options.print_json({"govern": governing, "qtm": told})
    else:
        say(f"2. Schedule: a wave packet on {QTM_WORKERS} workers, with a learner for each loop.\n")
        show(told)


def _show(governed: list[demo.Governed]) -> None:
    say(f"\n1. Govern: hold a simulated site's mean latency under {demo.OBJECTIVE.target_ms:g} ms.")
    say(f'   A "day" of load takes {demo.DAY_S:g} s. Energy is modelled, not measured.\n')
    full_speed, *learners = governed
    [full] = full_speed.days
    days = [
        (f"{each.policy}, day {number}", day, full)
        for each in learners
        for number, day in enumerate(each.days, 1)
    ]
    scores_table([("full speed", full, None), *days], demo.OBJECTIVE.statistic)
    for each in learners:
        say(f"What {each.policy} learned:")
        learned_table(state for state in each.learned if state.freq_khz)
