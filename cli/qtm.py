"""`joulepace qtm`."""

import os
from pathlib import Path

import click

from joulepace.cli import options
from joulepace.cli.display import loops_table, progress_bar, say
from joulepace.controller.loops.pool import Pool, Schedule, WorkerCount
from joulepace.qtm import run
from joulepace.qtm.case import Particles, Steps
from joulepace.qtm.result import Result
from joulepace.wire.errors import InputError


@click.command("qtm")
@click.argument("case", metavar="[CASE.toml]", required=False, type=click.Path(path_type=Path))
@click.option("--particles", type=options.Checked(Particles, click.INT), help="Overrides the case.")
@click.option("--steps", type=options.Checked(Steps, click.INT), help="Overrides the case.")
@click.option(
    "--workers",
    type=options.Checked(WorkerCount, click.INT),
    default=1,
    help="Processes that compute. The default, 1, is serial.",
)
@click.option(
    "--schedule",
    type=options.Checked(Schedule),
    default="auto",
    show_default=True,
    help="A technique, or a selector that learns one for each loop.",
)
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE.npz",
    help="Save the final x, velocity, density and phase.",
)
@options.as_json
def command(
    case: Path | None,
    particles: int | None,
    steps: int | None,
    workers: int,
    schedule: str,
    out: Path | None,
    as_json: bool,
) -> None:
    """Propagate a wave packet by the quantum trajectory method.

    Without a case file, a Gaussian packet meets an Eckart barrier.
    """
    # Before the run, so that its result is not lost.
    if out and not (out.parent.is_dir() and os.access(out.parent, os.W_OK)):
        raise InputError(f"--out: {out.parent} is not a folder that you can write to")
    if out and case and out.resolve() == case.resolve():
        raise InputError(f"--out: {out} is the case file; choose another name")
    result = run_with_progress(case, workers, schedule, particles, steps)
    if out:
        result.save(out)
    if as_json:
        options.print_json(summary(result))
    else:
        show(result)


def run_with_progress(
    case: Path | None, workers: int, schedule: str, particles: int | None, steps: int | None
) -> Result:
    with Pool(workers) as pool, progress_bar() as bar:
        task = bar.add_task("Stepping", total=None)
        return run(
            case,
            pool=pool,
            schedule=schedule,
            particles=particles,
            steps=steps,
            progress=lambda done, total: bar.update(task, completed=done, total=total),
        )


def summary(result: Result) -> dict[str, object]:
    names = ("steps", "time", "mean_x", "width", "transmission", "seconds", "loops")
    figures = {name: getattr(result, name) for name in names}
    # A pool has no power readings, and a missing reading is never a number.
    return {"particles": len(result.x), **figures, "energy_j": None}


def show(result: Result) -> None:
    steps = f"{result.steps} steps to t = {result.time:g}"
    say(f"{len(result.x)} particles, {steps}, in {result.seconds:.2f} s")
    beyond = "" if result.transmission is None else f", transmission {result.transmission:.6f}"
    say(f"mean x {result.mean_x:.6f}, width {result.width:.6f}{beyond}")
    say()
    loops_table(result.loops)
